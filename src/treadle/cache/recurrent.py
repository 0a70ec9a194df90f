"""The paged cache of a model with recurrent layers.

Their state is one slot for each sequence, and holds only the latest position. So a sequence can go on only from a
snapshot: a slot that is left as it is, and is found by the tokens before it. One is left where a conversation's history
ends, where a prompt parts from an earlier one, and where a sequence ends or is preempted. A step reads a state from
one slot and writes it to another, so a snapshot costs no copy.
"""

from collections.abc import Hashable, Iterable, Sequence, Set

from treadle.cache.paged import PagedCache
from treadle.cache.pool import BlockPool
from treadle.cache.table import NO_SLOT, BlockCopy, BlockTable, StateHold
from treadle.ops import TokenIds

# The end of a history is looked for among this many of a prompt's last tokens.
_LONGEST_GENERATION_PROMPT = 64


class RecurrentCache(PagedCache):
    def __init__(
        self, num_blocks: int, block_size: int, keep_released: bool, num_slots: int, turn_ends: Set[int]
    ) -> None:
        super().__init__(num_blocks, block_size, keep_released)
        self._slots, self._num_slots, self._turn_ends = BlockPool(num_slots, keep_released), num_slots, turn_ends
        # Where each slot's latest snapshot was taken. These are the only positions worth looking up.
        self._positions: dict[int, int] = {}
        # The tables of this step that are on their way to a parting.
        self._pathfinders: set[BlockTable] = set()

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self._slots.num_free / self._num_slots)

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        state = table.state = table.state or StateHold()
        super().reuse_prefix(table, token_ids, limit, scope)
        reach = min(limit, (max(table.num_found, table.num_tokens // self.block_size) + 1) * self.block_size - 1)
        for position in sorted(
            {each for each in self._positions.values() if table.num_tokens < each <= reach}, reverse=True
        ):
            if self._resume(table, state, position, self._key_at(table, token_ids, position, scope)):
                break
        if (table.num_found - 1) * self.block_size >= table.num_tokens:
            state.parting = table.num_found * self.block_size
        ending = range(max(table.num_tokens, limit - _LONGEST_GENERATION_PROMPT), limit)
        state.history_end = next((at + 1 for at in reversed(ending) if token_ids[at] in self._turn_ends), 0)

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        takeable = list(takeable)
        owed = sum(self._needs_a_slot(table) for table, _ in wanted)
        return owed <= self._slots.num_free + sum(each.num_tokens > 0 for each in takeable) and super().can_hold(
            wanted, takeable
        )

    def room_for(self, table: BlockTable) -> int:
        return super().room_for(table) if self._slots.num_free or not self._needs_a_slot(table) else 0

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool:
        return sum(map(self._needs_a_slot, tables)) <= self._slots.num_free and super().has_room_for_a_token_each(
            tables
        )

    def shorter_chunk(self, table: BlockTable, count: int) -> int:
        """A chunk ends where a snapshot is due. A table waits for one that another is about to leave on its way."""
        if any(self._leads(other, table) for other in self._pathfinders):
            return 0
        stops = (table.state.parting, table.state.history_end) if table.state else ()
        return min([count, *(stop - table.num_tokens for stop in stops if stop > table.num_tokens)])

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        state = table.state = table.state or StateHold()
        state.past = state.slot
        if self._needs_a_slot(table) or (state.is_snapshot and self._slots.num_free):
            state.slot = self._slots.allocate()
        else:
            self._slots.forget(state.slot)
        if state.parting > table.num_tokens:
            self._pathfinders.add(table)
        copies = self._leave_tail_to_its_snapshot(table) + super().extend(table, token_ids, count, scope)
        state.key, state.is_snapshot = self._key_at(table, token_ids, table.num_tokens, scope), False
        return copies

    def hold_drafts(self, table: BlockTable, count: int) -> int:
        assert table.state
        if self._slots.num_free and (count := super().hold_drafts(table, count)):
            table.state.after_drafts, table.state.num_drafts = self._slots.allocate(), count
        return table.state.num_drafts

    def settle(self, table: BlockTable) -> None:
        assert table.state
        self._end_step(table, table.state)
        if table.num_tokens in (table.state.parting, table.state.history_end):
            table.state.is_snapshot = True
        # Short of a parting, the state can be found until it moves on, so that a waiting table can take over.
        if table.state.is_snapshot or table.num_tokens < table.state.parting:
            self._register(table, table.state)

    def keep_drafts(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> None:
        """There is a state only for all of them. Otherwise the right ones are computed again in the next step."""
        state = table.state
        assert state
        if count == state.num_drafts:
            super().extend(table, token_ids, count, scope)
            state.slot, state.past, state.after_drafts = state.after_drafts, state.after_drafts, state.slot
            state.key = self._key_at(table, token_ids, table.num_tokens, scope)
        self._release(state.after_drafts)
        state.after_drafts, state.num_drafts = NO_SLOT, 0
        super().truncate(table, self._blocks_for(table.num_tokens))

    def fork(self, table: BlockTable) -> BlockTable:
        child, slot = super().fork(table), table.state.slot if table.state else NO_SLOT
        child.state = StateHold(slot, past=slot, is_fork=True)
        if slot != NO_SLOT:
            self._slots.share(slot)
        return child

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """A state cannot be wound back, so the table gives up everything, and leaves a snapshot."""
        if state := table.state:
            self._end_step(table, state)
            # Beams and guesses end all the time, and would push the useful snapshots out.
            if state.key and not state.is_fork and not self._slots.is_shared(state.slot):
                self._register(table, state)
            self._release(state.after_drafts)
            self._release(state.slot)
        table.state = None
        super().truncate(table, 0)

    def _skip_found(self, table: BlockTable) -> None:
        """Blocks are not enough to go on from. Those that were found are rewritten with what they hold already."""

    def _key_at(self, table: BlockTable, token_ids: TokenIds, position: int, scope: Hashable) -> Hashable:
        return self._key(table, token_ids, (position - 1) // self.block_size, scope, position)

    def _register(self, table: BlockTable, state: StateHold) -> None:
        self._slots.register(state.slot, state.key)
        self._positions[state.slot] = table.num_tokens
        if self._ends_in_own_block(table, table.num_tokens):
            self._pool.register(table.blocks[table.num_tokens // self.block_size], state.key)

    def _resume(self, table: BlockTable, state: StateHold, position: int, key: Hashable) -> bool:
        if (slot := self._slots.find(key)) is None:
            return False
        if self._ends_in_own_block(table, position):
            if (tail := self._pool.find(key)) is None:
                return False
            self._pool.share(tail)
            super().truncate(table, position // self.block_size)
            table.blocks.append(tail)
        self._slots.share(slot)
        self._release(state.slot)
        state.slot = state.past = slot
        table.num_tokens, state.key, state.is_snapshot = position, key, True
        return True

    def _leave_tail_to_its_snapshot(self, table: BlockTable) -> list[BlockCopy]:
        """If no other block is free, this gets the same one back, and the snapshot is lost."""
        if (
            not self._writes_own_tail(table)
            or self._pool.is_shared(tail := table.blocks[-1])
            or not self._pool.has_key(tail)
        ):
            return []
        self._pool.release(tail)
        table.blocks[-1] = self._pool.allocate()
        return [(tail, table.blocks[-1])]

    def _leads(self, other: BlockTable, table: BlockTable) -> bool:
        assert other.state
        last = other.state.parting // self.block_size - 1
        return (
            table.num_tokens < other.num_tokens
            and table.num_tokens // self.block_size <= last < table.num_found
            and table.blocks[last] == other.blocks[last]
        )

    def _needs_a_slot(self, table: BlockTable) -> bool:
        return not table.state or table.state.slot == NO_SLOT or self._slots.is_shared(table.state.slot)

    def _end_step(self, table: BlockTable, state: StateHold) -> None:
        self._pathfinders.discard(table)
        if state.past != state.slot:
            self._release(state.past)
        state.past = state.slot

    def _release(self, slot: int) -> None:
        if slot != NO_SLOT:
            self._slots.release(slot)
