"""The paged cache with a cap on each sequence. Past it, the block that has had the least attention goes."""

from collections.abc import Hashable, Iterable, Sequence

from treadle.cache.paged import PagedCache
from treadle.cache.scores import Scores
from treadle.cache.table import BlockCopy, BlockTable
from treadle.config import CacheEvictionConfig
from treadle.ops import TokenIds

# The scope of a request that can outgrow the cap. It needs the scores of every token, so it takes none from the prefix
# cache, and it leaves none there, since they depend on what was evicted.
EVICTING: Hashable = object()


class EvictingCache(PagedCache):
    def __init__(self, num_blocks: int, block_size: int, keep_released: bool, config: CacheEvictionConfig) -> None:
        super().__init__(num_blocks, block_size, keep_released)
        self._config, self._limit = config, config.max_cache_size + block_size

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        if scope is not EVICTING:
            super().reuse_prefix(table, token_ids, limit, scope)

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        return super().can_hold([(table, min(length, self._limit)) for table, length in wanted], takeable)

    def shorter_chunk(self, table: BlockTable, count: int) -> int:
        """Chunks end where a block is to go, so that the result does not depend on the step's budget."""
        return min(count, self._limit + table.num_evicted - table.num_tokens)

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        if scope is not EVICTING:
            return super().extend(table, token_ids, count, scope)
        table.scores = table.scores or Scores(self._config, self.block_size)
        resident = table.num_tokens - table.num_evicted + count
        copies = self._grow(self._pool, table.blocks, resident, self._writes_own_tail(table))
        table.num_tokens += count
        return copies

    def settle(self, table: BlockTable) -> None:
        if table.scores and table.num_tokens - table.num_evicted == self._limit:
            self._pool.release(table.blocks.pop(table.scores.drop_lowest_block()))
            table.num_evicted += self.block_size

    def fork(self, table: BlockTable) -> BlockTable:
        child = super().fork(table)
        child.scores, child.num_evicted = table.scores and table.scores.fork(), table.num_evicted
        return child

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """Scores cannot be wound back, so a sequence that has them gives up everything."""
        super().truncate(table, 0 if table.scores else num_blocks)
        table.scores, table.num_evicted = None, 0
