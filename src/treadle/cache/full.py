"""The cache of the layers that attend to the whole sequence.

Every model has one, even a model without such layers, because its blocks carry the prefix ids from which the keys of
all kinds of cache are made.

A block can be found as soon as the step that completes it is scheduled. A step writes all its keys and values before it
attends, so requests that arrive together compute a common prefix once.
"""

import itertools

from treadle.cache.blocks import BlockTable
from treadle.cache.keys import BlockKey
from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix
from treadle.cache.table import BlockCopy


class PrefixIds:
    """The id of the prefix that ends with each complete block. An id is never given to a second prefix."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._by_block = [0] * pool.size
        self._unused = itertools.count()

    def of(self, block: int) -> int:
        return self._by_block[block]

    def register(self, block: int, key: BlockKey) -> int:
        """Makes a complete block findable, and returns its id."""
        # A block that repeats another takes its id, so that what follows either is found from both.
        twin = self._pool.find(key)
        self._by_block[block] = next(self._unused) if twin is None else self._by_block[twin]
        self._pool.register(block, key)
        return self._by_block[block]


class FullTable(BlockTable):
    """The blocks of full attention.

    It keeps every block of its sequence, and shares them with any sequence that has the same prefix.
    """

    def __init__(self, pool: Pool, prefix: Prefix, prefix_ids: PrefixIds) -> None:
        super().__init__(pool, prefix)
        self._prefix_ids = prefix_ids

    def claim_prefix(self, limit: int) -> int:
        """It holds on to the blocks that it finds, even if another table then cannot skip to their end."""
        prefix = self.prefix
        for index in range(len(prefix.ids), limit // prefix.block_size):
            block = self.pool.find(prefix.key_of_block(index))
            if block is None:
                break
            self._take(index, block)
            prefix.ids.append(self._prefix_ids.of(block))
        return len(prefix.ids) * prefix.block_size

    def resume_candidate(self, position: int) -> int:
        if self._is_beyond_complete_blocks(position) and self._published_tail(position) is None:
            return position - 1
        return position

    def resume(self, position: int) -> None:
        if self._is_beyond_complete_blocks(position):
            tail = self._published_tail(position)
            assert tail is not None
            self._take(len(self.prefix.ids), tail)

    def extend(self, end: int) -> list[BlockCopy]:
        copies = super().extend(end)
        prefix = self.prefix
        for index in range(len(prefix.ids), end // prefix.block_size):
            prefix.ids.append(self._prefix_ids.register(self.blocks[index], prefix.key_of_block(index)))
        return copies

    def _is_beyond_complete_blocks(self, position: int) -> bool:
        return position > len(self.prefix.ids) * self.prefix.block_size

    def _published_tail(self, position: int) -> int | None:
        return self.pool.find(self.prefix.key_at(position))

    def _take(self, index: int, block: int) -> None:
        """Puts a cached block at the end of the table, in place of a partly filled one if that was there."""
        self.pool.share(block)
        self.truncate(index)
        self.blocks.append(block)
