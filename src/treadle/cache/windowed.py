"""The paged cache of a model with sliding windows.

Those layers have a pool of their own, and give a block back once it has left the window. The other layers'
blocks, even if there are no such layers, stay for the whole sequence and say which prefix each window block is of.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence

from treadle.cache.paged import PagedCache
from treadle.cache.pool import BlockPool
from treadle.cache.table import BlockCopy, BlockTable
from treadle.ops import TokenIds

_GONE = -1


class WindowedCache(PagedCache):
    """In a copy, the blocks of the second pool are numbered after those of the first."""

    def __init__(
        self, num_blocks: int, block_size: int, keep_released: bool, window: int, num_window_blocks: int
    ) -> None:
        super().__init__(num_blocks, block_size, keep_released)
        self._window, self._num_window_blocks = window, num_window_blocks
        self._window_pool = BlockPool(num_window_blocks, keep_released)

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self._window_pool.num_free / self._num_window_blocks)

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        takeable, most = list(takeable), self._blocks_for(self._window) + 1
        owed = sum(max(0, min(most, self._blocks_for(length)) - _num_held(table)) for table, length in wanted)
        return owed <= self._window_pool.num_free + sum(map(_num_held, takeable)) and super().can_hold(wanted, takeable)

    def room_for(self, table: BlockTable) -> int:
        return min(super().room_for(table), self._window_room(table))

    def shorter_chunk(self, table: BlockTable, count: int) -> int:
        """A chunk needs its window blocks only for a step, while a victim would lose all that it has."""
        return min(count, max(self.block_size, self._window_room(table) // 2))

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool:
        needed = self._blocks_for_a_token_each([(each.window_blocks, each.num_tokens) for each in tables])
        return needed <= self._window_pool.num_free and super().has_room_for_a_token_each(tables)

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        start, offset = table.num_tokens, self.num_blocks
        own = self._grow(self._window_pool, table.window_blocks, start + count, start % self.block_size != 0)
        copies = super().extend(table, token_ids, count, scope)
        for index in range(start // self.block_size, table.num_tokens // self.block_size):
            self._window_pool.register(table.window_blocks[index], self._prefix_ids[table.blocks[index]])
        return copies + [(offset + source, offset + target) for source, target in own]

    def hold_drafts(self, table: BlockTable, count: int) -> int:
        count = super().hold_drafts(table, count)
        self._grow(self._window_pool, table.window_blocks, table.num_tokens + count, writes_tail=False)
        return count

    def settle(self, table: BlockTable) -> None:
        while table.num_gone < self._first_needed(table.num_tokens):
            self._window_pool.release(table.window_blocks[table.num_gone])
            table.window_blocks[table.num_gone] = _GONE
            table.num_gone += 1

    def fork(self, table: BlockTable) -> BlockTable:
        child = super().fork(table)
        child.window_blocks, child.num_gone = table.window_blocks[:], table.num_gone
        for block in table.window_blocks[table.num_gone :]:
            self._window_pool.share(block)
        return child

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """A sequence cannot go on from a place whose window is gone, so it then gives up everything."""
        if self._first_needed(num_blocks * self.block_size) < table.num_gone:
            num_blocks = 0
        self._drop_window_blocks(table, num_blocks)
        super().truncate(table, num_blocks)

    def _skip_found(self, table: BlockTable) -> None:
        """Goes to the furthest place whose whole window is cached.

        From there on the tokens are computed again. That rewrites the found blocks with what they hold already.
        """
        end = table.num_found
        found: list[int] = []
        while end * self.block_size > table.num_tokens:
            index = end - 1 - len(found)
            if index < self._first_needed(end * self.block_size):
                for block in found:
                    self._window_pool.share(block)
                self._drop_window_blocks(table, 0)
                table.num_tokens, table.num_gone = end * self.block_size, index + 1
                table.window_blocks = array("i", [_GONE] * table.num_gone + found[::-1])
            elif index < table.num_tokens // self.block_size:
                found.append(table.window_blocks[index])
            elif (cached := self._window_pool.find(self._prefix_ids[table.blocks[index]])) is not None:
                found.append(cached)
            else:
                end, found = index, []

    def _window_room(self, table: BlockTable) -> int:
        is_within_block = table.num_tokens % self.block_size != 0
        return self._room(self._window_pool, table.window_blocks, table.num_tokens, is_within_block)

    def _first_needed(self, num_tokens: int) -> int:
        """The first block that the next token sees."""
        return max(0, num_tokens + 1 - self._window) // self.block_size

    def _drop_window_blocks(self, table: BlockTable, num_kept: int) -> None:
        for block in reversed(table.window_blocks[max(num_kept, table.num_gone) :]):
            self._window_pool.release(block)
        del table.window_blocks[num_kept:]
        table.num_gone = min(table.num_gone, num_kept)


def _num_held(table: BlockTable) -> int:
    return len(table.window_blocks) - table.num_gone
