"""The pools of one model."""

from collections.abc import Sequence, Set

from treadle.cache.blocks import BlockTable
from treadle.cache.disk import DiskAccounts, DiskTable
from treadle.cache.evicting import EvictingTable
from treadle.cache.full import FullTable, PrefixIds
from treadle.cache.keys import CacheScope
from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix
from treadle.cache.recurrent import DraftLog, Snapshots, StateTable
from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.static import StaticBuffer, StaticTable
from treadle.cache.table import UNLIMITED
from treadle.cache.token_ids import SequenceIds
from treadle.cache.uncached import UncachedTable
from treadle.cache.windowed import WindowTable
from treadle.cache_layout import CacheKind, CacheLayout
from treadle.images.spans import PromptImages
from treadle.ops import DRAFT_PLACES


class CacheManager:
    """Owns a pool for each kind of cache in the layout, and gives each sequence its tables."""

    def __init__(self, layout: CacheLayout, turn_ends: Set[int] = frozenset(), model_key: bytes | None = None) -> None:
        """`turn_ends` are the token ids that end a turn of a conversation. A `model_key` adds a cache on disk."""
        self.layout = layout
        # A recurrent state cannot be wound back to any token, so such a model is paged even for one sequence at a time.
        is_static = layout.cache_type == "static" and not layout.num_state_slots
        keep_released = layout.enable_prefix_caching

        self._full_pool = Pool(layout.num_blocks, keep_released)
        self._window_pool = Pool(layout.num_window_blocks, keep_released) if layout.window and not is_static else None
        self._state_pool = Pool(layout.num_state_slots, keep_released) if layout.num_state_slots else None
        # In the order of `SequenceCache.tables`.
        kinds: dict[CacheKind, Pool | None] = {
            "full": self._full_pool,
            "window": self._window_pool,
            "state": self._state_pool,
        }
        pools_by_kind = {kind: pool for kind, pool in kinds.items() if pool}
        self.pools = list(pools_by_kind.values())

        self._prefix_ids = PrefixIds(self._full_pool)
        self._static_buffer = StaticBuffer() if is_static else None
        self._snapshots = Snapshots(turn_ends, ends_every_prompt=model_key is not None)
        self._draft_log = DraftLog()
        self.disk: DiskAccounts | None = None
        if model_key is not None:
            self.disk = DiskAccounts(model_key, pools_by_kind, self._prefix_ids, self._snapshots, self._draft_log)

    @property
    def usage(self) -> float:
        """The share that sequences hold of the fullest pool."""
        return max(1 - pool.num_free / pool.size for pool in self.pools)

    @property
    def max_drafts(self) -> int:
        """For one step, however much is free."""
        return DRAFT_PLACES if self._state_pool else UNLIMITED

    def new_sequence(
        self, token_ids: SequenceIds, scope: CacheScope, evicts: bool = False, images: PromptImages | None = None
    ) -> SequenceCache:
        """Empty tables for the sequence that owns this array of tokens."""
        prefix = Prefix(
            token_ids, scope, self.layout.block_size, image_keys=images.keys_by_position if images else None
        )
        window = WindowTable(self._window_pool, prefix, self.layout.window) if self._window_pool else None
        state = StateTable(self._state_pool, prefix, self._snapshots, self._draft_log) if self._state_pool else None
        full = self._full_table(prefix, evicts)
        is_shared = isinstance(full, FullTable) and scope.private_to is None
        if images and is_shared:
            prefix.images_end = images.end
        if self.disk and is_shared:
            return SequenceCache(full, window, state, DiskTable(self.disk, full, window, state))
        return SequenceCache(full, window, state)

    def can_hold(self, wanted: Sequence[tuple[SequenceCache, int]], takeable: Sequence[SequenceCache]) -> bool:
        """Whether the sequences could all grow to the lengths given, with what is free and what `takeable` hold.

        It is an estimate on the hopeful side: a block that `takeable` share with others counts as theirs.
        """
        for kind, pool in enumerate(self.pools):
            shortfall = sum(cache.tables[kind].num_lacking(length) for cache, length in wanted) - pool.num_free
            if shortfall > 0 and shortfall > sum(cache.tables[kind].num_held for cache in takeable):
                return False
        return True

    def _full_table(self, prefix: Prefix, evicts: bool) -> BlockTable:
        if not self.layout.holds_values:
            return UncachedTable(self._full_pool, prefix)
        if self._static_buffer:
            return StaticTable(self._full_pool, prefix, self._static_buffer)
        if evicts and self.layout.eviction:
            return EvictingTable(self._full_pool, prefix, self.layout.eviction)
        return FullTable(self._full_pool, prefix, self._prefix_ids)
