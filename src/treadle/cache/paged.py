"""The paged cache: blocks shared by reference count, and found again by their content."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

from treadle.cache.table import BlockCopy, BlockTable, TokenIds


def block_key(parent: Hashable, tokens: bytes) -> Hashable:
    """A dictionary compares whole keys, so colliding hashes cost time but cannot give a wrong block."""
    return parent, tokens


class PagedCache:
    """A full block is known by its tokens and by the id of the prefix before it. Ids are never reused.

    A block can be found as soon as it is scheduled. A step writes all its keys and values before it
    attends, so requests that arrive together compute a common prefix once.
    """

    def __init__(self, num_blocks: int, block_size: int, keep_released: bool) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._keep_released = keep_released
        self._references = [0] * num_blocks
        self._prefix_ids = [0] * num_blocks
        self._new_prefix_ids = itertools.count()
        self._keys: dict[int, Hashable] = {}
        self._blocks_by_key: dict[Hashable, int] = {}
        # A stack, so that pages that were touched are used again before new ones.
        self._blank = list(reversed(range(num_blocks)))
        # Free but still findable, least recently used first.
        self._reclaimable: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._reclaimable)

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        for index in range(table.num_tokens // self.block_size, limit // self.block_size):
            block = self._blocks_by_key.get(self._key(table, token_ids, index, scope))
            if block is None:
                return
            self.truncate(table, index)
            self._reclaimable.pop(block, None)
            self._references[block] += 1
            table.blocks.append(block)
            table.num_tokens += self.block_size

    def room_for(self, table: BlockTable) -> int:
        blocks = len(table.blocks) + self.num_free - self._must_copy_tail(table)
        return max(0, blocks * self.block_size - table.num_tokens)

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> BlockCopy | None:
        copy = None
        if self._must_copy_tail(table):
            shared, table.blocks[-1] = table.blocks[-1], self._allocate()
            self._references[shared] -= 1
            copy = shared, table.blocks[-1]
        start = table.num_tokens
        table.num_tokens += count
        while len(table.blocks) * self.block_size < table.num_tokens:
            table.blocks.append(self._allocate())
        for index in range(start // self.block_size, table.num_tokens // self.block_size):
            self._register(table.blocks[index], self._key(table, token_ids, index, scope))
        return copy

    def fork(self, table: BlockTable) -> BlockTable:
        child = BlockTable()
        child.blocks, child.num_tokens = table.blocks[:], table.num_tokens
        for block in table.blocks:
            self._references[block] += 1
        return child

    def owns_tail(self, table: BlockTable) -> bool:
        return self._references[table.blocks[-1]] == 1

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        # From the tail, so that a block is reclaimed before the prefix that it hangs on.
        while len(table.blocks) > num_blocks:
            self._release(table.blocks.pop())
        table.num_tokens = min(table.num_tokens, num_blocks * self.block_size)

    def _must_copy_tail(self, table: BlockTable) -> bool:
        return table.num_tokens % self.block_size != 0 and self._references[table.blocks[-1]] > 1

    def _key(self, table: BlockTable, token_ids: TokenIds, index: int, scope: Hashable) -> Hashable:
        parent = self._prefix_ids[table.blocks[index - 1]] if index else (scope,)
        return block_key(parent, token_ids[index * self.block_size : (index + 1) * self.block_size].tobytes())

    def _register(self, block: int, key: Hashable) -> None:
        first = self._blocks_by_key.setdefault(key, block)
        if first == block:
            self._keys[block] = key
        # A block that repeats another takes its id, so that what follows either is found from both.
        self._prefix_ids[block] = next(self._new_prefix_ids) if first == block else self._prefix_ids[first]

    def _forget(self, block: int) -> None:
        if block in self._keys:
            del self._blocks_by_key[self._keys.pop(block)]

    def _allocate(self) -> int:
        block = self._blank.pop() if self._blank else self._reclaimable.popitem(last=False)[0]
        self._forget(block)
        self._references[block] = 1
        return block

    def _release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        if self._keep_released and block in self._keys:
            self._reclaimable[block] = None
        else:
            self._forget(block)
            self._blank.append(block)
