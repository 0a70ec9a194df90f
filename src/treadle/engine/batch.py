"""Flattens sequences into the arrays of one step.

It uses lists rather than NumPy's arithmetic: streaming the weights empties the CPU's caches, so every
further routine that a step calls costs tens of microseconds.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import sub
from typing import cast

import numpy as np

from treadle.cache.evicting import EvictingTable
from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.table import BlockCopy
from treadle.config import LogprobsMode
from treadle.decoding.rows import RowRequests, RowResult, row_results
from treadle.engine.image_rows import ImageRows
from treadle.executor.infer_engine import InferEngine
from treadle.ops import AttentionScores, Ints, ModelInputs, SampledTokens, SamplingInputs
from treadle.request import Request
from treadle.sequence import Sequence as TokenSequence


class Batch:
    """The rows of one step, one for each token, and what is asked of their logits."""

    def __init__(self, vocab_size: int, logprobs_mode: LogprobsMode = "raw_logprobs") -> None:
        self.logit_rows = RowRequests(vocab_size, logprobs_mode)
        # For each row.
        self._token_ids: list[int] = []
        self._positions: list[int] = []
        self._kv_slots: list[int] = []
        self._state_slots: list[int] = []
        self._draft_places: list[int] = []
        # For each sequence. Lengths count only the tokens that are in the cache, so not those that were evicted.
        self._caches: list[SequenceCache] = []
        self._past_lengths: list[int] = []
        self._total_lengths: list[int] = []
        self._images = ImageRows()

    @property
    def num_rows(self) -> int:
        return len(self._token_ids)

    def add(self, cache: SequenceCache, start: int, drafts: Sequence[int] = ()) -> None:
        """Adds a sequence's tokens from the position `start` to where its cache has been extended, then its drafts."""
        token_ids = [*cache.prefix.token_ids[start : cache.num_tokens], *drafts]
        past_length = start - cache.full.num_evicted
        total_length = past_length + len(token_ids)
        size = cache.prefix.block_size
        blocks = cache.full.blocks

        self._token_ids += token_ids
        self._positions += range(start, start + len(token_ids))
        self._kv_slots += [blocks[place // size] * size + place % size for place in range(past_length, total_length)]
        if cache.state:
            first_place = cache.state.first_draft_place
            self._state_slots += [cache.state.slot] * len(token_ids)
            self._draft_places += [-1] * (cache.num_tokens - start)
            self._draft_places += range(first_place, first_place + len(drafts))
        self._caches.append(cache)
        self._past_lengths.append(past_length)
        self._total_lengths.append(total_length)

    def add_sequence(self, request: Request, sequence: TokenSequence, start: int) -> None:
        first_row = self.num_rows
        self.add(sequence.cache, start, sequence.drafts)
        if sequence.images:
            self._images.add(sequence.images, range(start, start + self.num_rows - first_row), first_row)

    def build(self) -> ModelInputs:
        """The step then has to be run. The arrays are copies, so the sequences may change meanwhile."""
        inputs = self._build_rows()
        inputs.logit_rows, inputs.sampling = self.logit_rows.build()
        return inputs

    def run(self, executor: InferEngine, copies: list[BlockCopy], inputs: ModelInputs) -> list[RowResult]:
        return run_model(executor, copies, inputs)

    def _build_rows(self) -> ModelInputs:
        block_tables = padded_tables([cache.full.blocks.tobytes() for cache in self._caches])
        inputs = ModelInputs(
            input_ids=np.array(self._token_ids, np.int32),
            position_ids=np.array(self._positions, np.int32),
            past_kv_lengths=np.array(self._past_lengths, np.int32),
            total_kv_lengths=np.array(self._total_lengths, np.int32),
            input_offsets=np.array([0, *accumulate(map(sub, self._total_lengths, self._past_lengths))], np.int32),
            cu_seqlens=np.array([0, *accumulate(self._total_lengths)], np.int32),
            block_tables=block_tables,
            slot_mapping=np.array(self._kv_slots, np.int32),
            tally_attention=any(isinstance(cache.full, EvictingTable) for cache in self._caches),
        )
        if window_tables := [cache.window.blocks.tobytes() for cache in self._caches if cache.window]:
            inputs.window_block_tables = padded_tables(window_tables, block_tables[0].nbytes)
        if states := [cache.state for cache in self._caches if cache.state]:
            inputs.past_state_slots = np.array([state.past_slot for state in states], np.int32)
            inputs.state_slots = np.array(self._state_slots, np.int32)
            if max(self._draft_places) >= 0:
                inputs.draft_places = np.array(self._draft_places, np.int32)
            if kept := states[0].draft_log.start_step():
                inputs.kept_drafts = np.array(kept, np.int32)
        if self._images:
            self._images.complete(inputs)
        return inputs

    def add_attention(self, received: AttentionScores) -> None:
        """After a step with `tally_attention`, gives each sequence that evicts the scores of its tokens."""
        bounds = pairwise(accumulate(self._total_lengths, initial=0))
        for cache, (start, end) in zip(self._caches, bounds, strict=True):
            if isinstance(cache.full, EvictingTable):
                cache.full.add_attention(received[start:end])


def copy_blocks(executor: InferEngine, copies: list[BlockCopy]) -> None:
    for windowed in {copy.windowed for copy in copies}:
        pairs = [(copy.source, copy.target) for copy in copies if copy.windowed == windowed]
        executor.copy_blocks(pairs, windowed=windowed)


def run_model(executor: InferEngine, copies: list[BlockCopy], inputs: ModelInputs) -> list[RowResult]:
    """Makes the copies, runs the step, and returns a result for each logit row."""
    copy_blocks(executor, copies)
    sampled = executor.forward(inputs)
    return row_results(cast(SamplingInputs, inputs.sampling), cast(SampledTokens, sampled))


def padded_tables(tables: list[bytes], width: int | None = None) -> Ints:
    """`width` is in bytes, and by default that of the longest."""
    width = width or max(map(len, tables))
    # Bytes of all ones read as -1.
    joined = b"".join([table.ljust(width, b"\xff") for table in tables])
    return np.frombuffer(joined, np.int32).reshape(len(tables), -1)
