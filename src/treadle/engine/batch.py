"""Flattens a schedule into the arrays of one step."""

from array import array

import numpy as np

from treadle.decoding.decoder import request_rows
from treadle.decoding.rows import RowRequests
from treadle.engine.scheduler import SchedulerOutput
from treadle.ops import Ints, ModelInputs


def _running_sums(lengths: Ints) -> Ints:
    sums = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=sums[1:])
    return sums


def build_model_inputs(schedule: SchedulerOutput, vocab_size: int) -> ModelInputs:
    if not schedule.groups:
        raise ValueError("a batch needs at least one token")
    token_ids, rows = array("i"), RowRequests(vocab_size)
    past, total, tables = [], [], []
    for group, sequences, starts in schedule.groups:
        rows_before = len(rows)
        for sequence, start in zip(sequences, starts, strict=True):
            end = sequence.table.num_tokens
            request_rows(group, sequence, start, end, len(token_ids), rows)
            token_ids.extend(sequence.token_ids[start:end])
            past.append(start)
            total.append(end)
            tables.append(sequence.table.blocks.tobytes())
        schedule.num_logit_rows.append(len(rows) - rows_before)

    # Bytes of all ones read as -1.
    width = max(map(len, tables))
    padded = b"".join([table.ljust(width, b"\xff") for table in tables])
    block_tables = np.frombuffer(padded, np.int32).reshape(len(tables), -1)
    past_lengths, total_lengths = np.array(past, np.int32), np.array(total, np.int32)
    new_lengths = total_lengths - past_lengths
    offsets = _running_sums(new_lengths)
    owners = np.repeat(np.arange(len(tables)), new_lengths)
    positions = np.arange(len(token_ids), dtype=np.int32) + (past_lengths - offsets[:-1])[owners]
    blocks, within = np.divmod(positions, schedule.block_size)
    logit_rows, sampling = rows.build()
    return ModelInputs(
        input_ids=np.array(token_ids, np.int32),
        position_ids=positions,
        past_kv_lengths=past_lengths,
        total_kv_lengths=total_lengths,
        input_offsets=offsets,
        cu_seqlens=_running_sums(total_lengths),
        block_tables=block_tables,
        slot_mapping=block_tables[owners, blocks] * schedule.block_size + within,
        sampling=sampling,
        logit_rows=logit_rows,
    )
