"""Drafts with the model's own layer for multi-token prediction.

That layer never has to catch up: each step of the model leaves its keys and values in the sequence's own blocks, and
the latest output in the sequence's state. So it is shared, preempted and restored along with them.

Its guesses must leave all that alone. Their keys and values go into the unused end of the sequence's last block and
then into spare blocks, and their outputs into a spare slot.
"""

from array import array
from dataclasses import dataclass
from time import perf_counter
from typing import cast

import numpy as np

from treadle.cache.recurrent import NO_SLOT, StateTable
from treadle.config import SpeculativeConfig
from treadle.decoding.rows import RowRequests
from treadle.engine.batch import padded_tables, run_model
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.chains import Chain, ChainDrafter
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.executor.infer_engine import InferEngine
from treadle.models.predictor import Predictor
from treadle.ops import ModelInputs
from treadle.sequence import Sequence


@dataclass(slots=True)
class _Room:
    """Where one sequence's guesses read and write."""

    blocks: "array[int]"
    # The first guess goes on from the sequence's own slot, and the others from the spare one.
    own_slot: int
    spare_slot: int


class PredictorDrafter(ChainDrafter):
    """Runs the layer on the engine's own executor, between two steps of the model."""

    def __init__(self, executor: InferEngine, vocab_size: int, config: SpeculativeConfig) -> None:
        super().__init__(config)
        self._executor = executor
        self._predictor = cast(Predictor, executor.plan.whole.model.predictor)
        self._vocab_size = vocab_size
        # These three are for the `propose` under way.
        self._rooms: dict[Sequence, _Room] = {}
        self._spare_blocks: list[int] = []
        self._spare_slots: list[int] = []

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        layout = self._executor.plan.cache
        num_spare_blocks = self._predictor.attention.spec.spare_blocks(layout.block_size)
        self._rooms = {}
        # They are taken from the end, so the same few are used again and again.
        self._spare_blocks = [*reversed(range(layout.num_blocks, layout.num_blocks + num_spare_blocks))]
        self._spare_slots = [
            *reversed(range(layout.num_state_slots, layout.num_state_slots + self._predictor.latest.spare_slots))
        ]
        return super().propose(candidates, budget)

    def close(self) -> None:
        self.reset()

    def _catch_up_seconds(self, candidate: Candidate) -> float | None:
        """It also finds the sequence its room."""
        cache = candidate.sequence.cache
        position = len(candidate.sequence.token_ids) - 1
        # Another thread may end the sequence at any time. Copies stay safe, since only a step hands its cache on.
        blocks = cache.full.blocks[:]
        slot = cast(StateTable, cache.state).slot
        if slot == NO_SLOT or len(blocks) != cache.prefix.blocks_for(position) or not self._spare_slots:
            return None
        if position % cache.prefix.block_size and cache.full.pool.is_shared(blocks[-1]):
            return None
        self._rooms[candidate.sequence] = _Room(blocks, slot, self._spare_slots.pop())
        return 0.0

    def _guess(self, chains: list[Chain], budget: DraftBudget) -> list[Chain]:
        start_clock = perf_counter()
        chains = [chain for chain in chains if self._make_room(chain)]
        if not chains:
            return []
        guessed = self._append_guesses(chains, run_model(self._executor, [], self._inputs(chains)))
        self._cost.observe(len(chains), perf_counter() - start_clock)
        budget.add_drafting_time(self._cost.seconds(len(chains)))
        return guessed

    def _make_room(self, chain: Chain) -> bool:
        """For the chain's latest token. Returns False if the spare blocks have run out."""
        blocks = self._rooms[chain.candidate.sequence].blocks
        if len(blocks) * self._executor.plan.cache.block_size < len(chain.lookahead.token_ids):
            if not self._spare_blocks:
                return False
            blocks.append(self._spare_blocks.pop())
        return True

    def _inputs(self, chains: list[Chain]) -> ModelInputs:
        """A row for each chain's latest token."""
        requests = RowRequests(self._vocab_size)
        size = self._executor.plan.cache.block_size
        rooms = [self._rooms[chain.candidate.sequence] for chain in chains]
        columns = []
        for row, (chain, room) in enumerate(zip(chains, rooms, strict=True)):
            lookahead = chain.lookahead
            requests.draw(row, chain.candidate.request, lookahead, lookahead.index)
            position = len(lookahead.token_ids) - 1
            kv_slot = room.blocks[-1] * size + position % size
            past_slot = room.spare_slot if chain.num_guesses else room.own_slot
            rope_position = (
                position - lookahead.images.prompt.positions_saved(position) if lookahead.images else position
            )
            columns.append((lookahead.token_ids[-1], position, rope_position, kv_slot, past_slot, room.spare_slot))
        token_ids, positions, rope_positions, kv_slots, past_slots, slots = np.array(
            [*zip(*columns, strict=True)], np.int32
        )
        logit_rows, sampling = requests.build()
        # The model's next step takes these in too. This state is just the latest row, so twice is the same as once.
        kept = cast(StateTable, chains[0].lookahead.cache.state).draft_log.kept
        return ModelInputs(
            input_ids=token_ids,
            position_ids=rope_positions,
            past_kv_lengths=positions,
            total_kv_lengths=positions + 1,
            input_offsets=np.arange(len(chains) + 1, dtype=np.int32),
            cu_seqlens=np.cumsum([0, *positions + 1], dtype=np.int32),
            block_tables=padded_tables([room.blocks.tobytes() for room in rooms]),
            slot_mapping=kv_slots,
            sampling=sampling,
            logit_rows=logit_rows,
            past_state_slots=past_slots,
            state_slots=slots,
            kept_drafts=np.array(kept, np.int32) if kept else None,
            for_predictor=True,
        )
