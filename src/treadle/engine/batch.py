"""Flattens a schedule into the arrays of one step.

It uses lists rather than NumPy's arithmetic: streaming the weights empties the CPU's caches, so every
further routine that a step calls costs tens of microseconds.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub

import numpy as np

from treadle.cache.table import BlockTable
from treadle.decoding.decoder import request_rows
from treadle.decoding.rows import RowRequests
from treadle.engine.scheduler import SchedulerOutput
from treadle.ops import Ints, ModelInputs


def _padded(tables: list[bytes], width: int) -> Ints:
    # Bytes of all ones read as -1.
    return np.frombuffer(b"".join([table.ljust(width, b"\xff") for table in tables]), np.int32).reshape(len(tables), -1)


class Batch:
    def __init__(self, block_size: int, vocab_size: int) -> None:
        self.logit_rows = RowRequests(vocab_size)
        self._block_size = block_size
        self._token_ids: list[int] = []
        self._positions: list[int] = []
        self._slots: list[int] = []
        self._past: list[int] = []
        self._total: list[int] = []
        self._tables: list[BlockTable] = []
        self._past_states: list[int] = []
        self._states: list[int] = []

    @property
    def num_rows(self) -> int:
        return len(self._token_ids)

    def add(self, table: BlockTable, start: int, token_ids: Sequence[int]) -> None:
        """A sequence's tokens from the position `start` on. Lengths and slots count only what is resident."""
        size, blocks, past = self._block_size, table.blocks, start - table.num_evicted
        self._token_ids += token_ids
        self._positions += range(start, start + len(token_ids))
        self._slots += [blocks[place // size] * size + place % size for place in range(past, past + len(token_ids))]
        self._past.append(past)
        self._total.append(past + len(token_ids))
        self._tables.append(table)
        if state := table.state:
            self._past_states.append(state.past)
            self._states += [state.slot] * (table.num_tokens - start) + [state.after_drafts] * state.num_drafts

    def build(self) -> ModelInputs:
        past, total, tables = self._past, self._total, [table.blocks.tobytes() for table in self._tables]
        width = max(map(len, tables))
        logit_rows, sampling = self.logit_rows.build()
        inputs = ModelInputs(
            input_ids=np.array(self._token_ids, np.int32),
            position_ids=np.array(self._positions, np.int32),
            past_kv_lengths=np.array(past, np.int32),
            total_kv_lengths=np.array(total, np.int32),
            input_offsets=np.array([0, *accumulate(map(sub, total, past))], np.int32),
            cu_seqlens=np.array([0, *accumulate(total)], np.int32),
            block_tables=_padded(tables, width),
            slot_mapping=np.array(self._slots, np.int32),
            sampling=sampling,
            logit_rows=logit_rows,
            tally_attention=any(table.scores for table in self._tables),
        )
        if self._tables[0].window_blocks:
            inputs.window_block_tables = _padded([table.window_blocks.tobytes() for table in self._tables], width)
        if self._states:
            inputs.past_state_slots, inputs.state_slots = (
                np.array(self._past_states, np.int32),
                np.array(self._states, np.int32),
            )
        return inputs


def build_model_inputs(schedule: SchedulerOutput, vocab_size: int) -> ModelInputs:
    if not schedule.groups:
        raise ValueError("a batch needs at least one token")
    batch = Batch(schedule.block_size, vocab_size)
    for group, sequences, starts in schedule.groups:
        rows_before = len(batch.logit_rows)
        for sequence, start in zip(sequences, starts, strict=True):
            end = sequence.table.num_tokens
            request_rows(group, sequence, start, end, batch.num_rows, batch.logit_rows)
            batch.add(sequence.table, start, [*sequence.token_ids[start:end], *sequence.drafts])
        schedule.num_logit_rows.append(len(batch.logit_rows) - rows_before)
    return batch.build()
