"""Flattens a schedule into the arrays of one step.

It uses lists rather than NumPy's arithmetic: streaming the weights empties the CPU's caches, so every
further routine that a step calls costs tens of microseconds.
"""

from itertools import accumulate
from operator import sub

import numpy as np

from treadle.decoding.decoder import request_rows
from treadle.decoding.rows import RowRequests
from treadle.engine.scheduler import SchedulerOutput
from treadle.ops import Ints, ModelInputs


def _padded(tables: list[bytes], width: int) -> Ints:
    # Bytes of all ones read as -1.
    return np.frombuffer(b"".join([table.ljust(width, b"\xff") for table in tables]), np.int32).reshape(len(tables), -1)


def build_model_inputs(schedule: SchedulerOutput, vocab_size: int) -> ModelInputs:
    if not schedule.groups:
        raise ValueError("a batch needs at least one token")
    rows, size = RowRequests(vocab_size), schedule.block_size
    token_ids: list[int] = []
    positions, slots, past, total, tables, window_tables = [], [], [], [], [], []
    for group, sequences, starts in schedule.groups:
        rows_before = len(rows)
        for sequence, start in zip(sequences, starts, strict=True):
            end, blocks = sequence.table.num_tokens, sequence.table.blocks
            request_rows(group, sequence, start, end, len(token_ids), rows)
            token_ids += sequence.token_ids[start:end]
            for position in range(start, end):
                positions.append(position)
                slots.append(blocks[position // size] * size + position % size)
            past.append(start)
            total.append(end)
            tables.append(blocks.tobytes())
            window_tables.append(sequence.table.window_blocks.tobytes())
        schedule.num_logit_rows.append(len(rows) - rows_before)

    width = max(map(len, tables))
    logit_rows, sampling = rows.build()
    return ModelInputs(
        input_ids=np.array(token_ids, np.int32),
        position_ids=np.array(positions, np.int32),
        past_kv_lengths=np.array(past, np.int32),
        total_kv_lengths=np.array(total, np.int32),
        input_offsets=np.array([0, *accumulate(map(sub, total, past))], np.int32),
        cu_seqlens=np.array([0, *accumulate(total)], np.int32),
        block_tables=_padded(tables, width),
        slot_mapping=np.array(slots, np.int32),
        sampling=sampling,
        logit_rows=logit_rows,
        window_block_tables=_padded(window_tables, width) if window_tables[0] else None,
    )
