"""The paged cache: sequences share blocks, and find them again by their content."""

import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from treadle.cache.pool import BlockPool
from treadle.cache.table import BlockCopy, BlockTable, Cache
from treadle.ops import TokenIds

BlockIds: TypeAlias = "array[int]"


def block_key(parent: Hashable, tokens: bytes) -> Hashable:
    """A dictionary compares whole keys, so colliding hashes cost time but cannot give a wrong block."""
    return parent, tokens


class PagedCache(Cache):
    """A full block is known by its tokens and by the id of the prefix before it. Ids are never reused.

    A block can be found as soon as it is scheduled. A step writes all its keys and values before it
    attends, so requests that arrive together compute a common prefix once.
    """

    def __init__(self, num_blocks: int, block_size: int, keep_released: bool) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._pool = BlockPool(num_blocks, keep_released)
        self._prefix_ids = [0] * num_blocks
        self._new_prefix_ids = itertools.count()

    @property
    def usage(self) -> float:
        return 1 - self._pool.num_free / self.num_blocks

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        for index in range(max(table.num_tokens // self.block_size, table.num_found), limit // self.block_size):
            block = self._pool.find(self._key(table, token_ids, index, scope))
            if block is None:
                break
            self._pool.share(block)
            if index < len(table.blocks):
                self._pool.release(table.blocks.pop())
            table.blocks.append(block)
            table.num_found = index + 1
        if table.num_found * self.block_size > table.num_tokens:
            self._skip_found(table)

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        lacking = sum(self._blocks_for(length) - len(table.blocks) for table, length in wanted) - self._pool.num_free
        return lacking <= 0 or lacking <= sum(len(table.blocks) for table in takeable)

    def room_for(self, table: BlockTable) -> int:
        return self._room(self._pool, table.blocks, table.num_tokens - table.num_evicted, self._writes_own_tail(table))

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool:
        return self._pool.num_free >= self._blocks_for_a_token_each([(each.blocks, each.num_tokens) for each in tables])

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        start = table.num_tokens
        copies = self._grow(self._pool, table.blocks, start + count, self._writes_own_tail(table))
        table.num_tokens += count
        for index in range(max(start // self.block_size, table.num_found), table.num_tokens // self.block_size):
            block = table.blocks[index]
            first = self._pool.register(block, self._key(table, token_ids, index, scope))
            # A block that repeats another takes its id, so that what follows either is found from both.
            self._prefix_ids[block] = next(self._new_prefix_ids) if first == block else self._prefix_ids[first]
        return copies

    def hold_drafts(self, table: BlockTable, count: int) -> int:
        count = min(count, self.room_for(table))
        self._grow(self._pool, table.blocks, table.num_tokens + count, writes_tail=False)
        return count

    def keep_drafts(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> None:
        self.extend(table, token_ids, count, scope)
        self.truncate(table, self._blocks_for(table.num_tokens))
        self.settle(table)

    def fork(self, table: BlockTable) -> BlockTable:
        child = BlockTable()
        child.blocks, child.num_tokens = table.blocks[:], table.num_tokens
        for block in table.blocks:
            self._pool.share(block)
        return child

    def owns_tail(self, table: BlockTable) -> bool:
        return not self._pool.is_shared(table.blocks[-1])

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        # From the tail, so that a block is reclaimed before the prefix that it hangs on.
        while len(table.blocks) > num_blocks:
            self._pool.release(table.blocks.pop())
        table.num_tokens = min(table.num_tokens, num_blocks * self.block_size)
        table.num_found = min(table.num_found, num_blocks)

    def _skip_found(self, table: BlockTable) -> None:
        table.num_tokens = table.num_found * self.block_size

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _writes_own_tail(self, table: BlockTable) -> bool:
        """Whether the next token goes into a block that is partly filled, and would change it."""
        return self._ends_in_own_block(table, table.num_tokens)

    def _ends_in_own_block(self, table: BlockTable, position: int) -> bool:
        return position % self.block_size != 0 and position > table.num_found * self.block_size

    def _room(self, pool: BlockPool, blocks: BlockIds, num_tokens: int, writes_tail: bool) -> int:
        reach = len(blocks) + pool.num_free - (writes_tail and pool.is_shared(blocks[-1]))
        return max(0, reach * self.block_size - num_tokens)

    def _grow(self, pool: BlockPool, blocks: BlockIds, num_tokens: int, writes_tail: bool) -> list[BlockCopy]:
        copies = []
        if writes_tail and pool.is_shared(blocks[-1]):
            shared, blocks[-1] = blocks[-1], pool.allocate()
            pool.release(shared)
            copies.append((shared, blocks[-1]))
        while len(blocks) * self.block_size < num_tokens:
            blocks.append(pool.allocate())
        return copies

    def _blocks_for_a_token_each(self, tables: list[tuple[BlockIds, int]]) -> int:
        """Each needs a new block or a copy of a shared one, except the last holder of a block with room."""
        return len(tables) - len({blocks[-1] for blocks, num_tokens in tables if num_tokens % self.block_size})

    def _key(
        self, table: BlockTable, token_ids: TokenIds, index: int, scope: Hashable, end: int | None = None
    ) -> Hashable:
        parent = self._prefix_ids[table.blocks[index - 1]] if index else (scope,)
        return block_key(parent, token_ids[index * self.block_size : end or (index + 1) * self.block_size].tobytes())
