"""Accounts for the blocks of the KV cache. The values live in the back end."""

from collections.abc import Set

from treadle.cache.evicting import EvictingCache
from treadle.cache.paged import PagedCache
from treadle.cache.recurrent import RecurrentCache
from treadle.cache.static import StaticCache
from treadle.cache.table import Cache
from treadle.cache.windowed import WindowedCache
from treadle.config import CacheConfig


def make_cache(config: CacheConfig, window: int | None, turn_ends: Set[int] = frozenset()) -> Cache:
    """`config` has its sizes settled. `turn_ends` are the ids that end a turn of a conversation."""
    shape, keep_released = (config.num_blocks or 0, config.block_size), config.enable_prefix_caching
    # A state cannot be wound back to any token, so such a model needs snapshots even for one sequence at a time.
    if config.num_state_slots:
        return RecurrentCache(*shape, keep_released, config.num_state_slots, turn_ends)
    if config.cache_type == "static":
        return StaticCache(*shape)
    if window and config.num_window_blocks:
        return WindowedCache(*shape, keep_released, window, config.num_window_blocks)
    if config.eviction:
        return EvictingCache(*shape, keep_released, config.eviction)
    return PagedCache(*shape, keep_released)
