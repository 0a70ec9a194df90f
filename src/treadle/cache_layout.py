"""The caches of a loaded model. `CacheConfig` says what was asked for, and this says what there is."""

from dataclasses import dataclass
from typing import Literal

from treadle.config import CacheEvictionConfig, CacheFormat, CacheType

# The pools: blocks of the layers with full attention, blocks of those with a sliding window, and recurrent states.
CacheKind = Literal["full", "window", "state"]


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """Every size is settled. A kind of cache that the model has no layers for has the size 0."""

    block_size: int
    # For the layers that attend to the whole sequence. Prefixes are looked up in these, so every model has some.
    num_blocks: int
    # The positions that a layer with a sliding window sees, and the blocks of those layers.
    window: int = 0
    num_window_blocks: int = 0
    # For recurrent layers. A slot holds the state of one sequence at one position.
    num_state_slots: int = 0
    cache_type: CacheType = "paged"
    kv_format: CacheFormat = "f16"
    enable_prefix_caching: bool = True
    eviction: CacheEvictionConfig | None = None
    # If not, the model has no cache, and `num_blocks` only bounds how much text is admitted at once.
    holds_values: bool = True
