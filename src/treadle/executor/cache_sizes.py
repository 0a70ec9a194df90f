"""Keeps the three kinds of cache in proportion, so that one number sizes them all.

That number is `num_blocks`: the blocks of each layer that attends to the whole sequence. Layers with a sliding window
need fewer blocks, and recurrent layers need state slots. `CacheSizer.layout` derives both from `num_blocks`.
Neither falls as it grows, so memory.py can search for the largest `num_blocks` that fits.
"""

from collections.abc import Sequence

from treadle.cache_layout import CacheLayout
from treadle.config import CacheConfig, CacheFormat
from treadle.errors import ConfigError
from treadle.executor.capabilities import Capabilities
from treadle.executor.demand import Demand
from treadle.models.model import Stage

# A cache is never larger than its sequences could fill. It counts at least this many, so that it can keep some prefixes
# even if few run at once.
_MIN_SEQUENCES = 16
# A window may begin in the middle of a block, and a last block that two sequences share has to be copied.
_EXTRA_BLOCKS_PER_WINDOW = 2
# Per sequence: its current state, the next one during a step, and snapshots after its prompt and its answer.
# Further snapshots get a slot only if one is free, so none is planned for them.
STATES_PER_SEQUENCE = 4
# An image whose tokens all see each other takes one step, whatever the budget. Gemma's have at most so many by default.
_WHOLE_IMAGE_TOKENS = 280


def cache_bytes(stages: Sequence[Stage], layout: CacheLayout, backend: Capabilities) -> int:
    """What the ranks that run these stages allocate together. Every rank has the same numbers of blocks and slots."""
    full_bytes = _bytes_per_token(stages, layout.kv_format, backend, windowed=False)
    window_bytes = _bytes_per_token(stages, layout.kv_format, backend, windowed=True)
    return (
        layout.num_blocks * layout.block_size * full_bytes
        + layout.num_window_blocks * layout.block_size * window_bytes
        + layout.num_state_slots * _bytes_per_slot(stages, layout.kv_format, backend)
    )


def _bytes_per_token(stages: Sequence[Stage], kv_format: CacheFormat, backend: Capabilities, *, windowed: bool) -> int:
    """In the layers that have a sliding window, or in those that do not."""
    specs = [spec for stage in stages for spec in stage.attention_specs if bool(spec.window) == windowed]
    return backend.cache_bytes_per_token(specs, kv_format)


def _bytes_per_slot(stages: Sequence[Stage], kv_format: CacheFormat, backend: Capabilities) -> int:
    return sum(backend.state_slot_bytes(stage.state_specs, kv_format) for stage in stages)


class CacheSizer:
    """Gives the layouts that one model's cache may have, one for each `num_blocks`."""

    def __init__(self, stages: Sequence[Stage], config: CacheConfig, demand: Demand, backend: Capabilities) -> None:
        self.config = config
        self._demand = demand
        self._kv_format = config.kv_format or "f16"
        self._window = max(stage.window or 0 for stage in stages)
        self._least_step = _WHOLE_IMAGE_TOKENS if any(stage.sees_whole_images for stage in stages) else 0
        self._slot_bytes = _bytes_per_slot(stages, self._kv_format, backend)
        self._num_sequences = max(demand.scheduler.max_num_seqs, _MIN_SEQUENCES)

        # The longest sequence that the model may be given.
        max_positions = stages[0].model.max_positions
        self.context = demand.max_model_len or max_positions
        if self.context > max_positions:
            raise ConfigError(f"max_model_len is {self.context}, but the model's context is {max_positions} tokens")
        if config.eviction and (self._window or self._slot_bytes):
            raise ConfigError("cache_eviction cannot go with a model that has sliding windows or recurrent layers")
        # The most that one sequence keeps in the cache. It is the context, unless eviction caps it.
        self.tokens_per_sequence = config.resident_tokens(self.context)
        # What the cache has to hold. With no context asked for and no eviction, the context shrinks instead.
        self.required_tokens = self.tokens_per_sequence if demand.max_model_len or config.eviction else 0

        self._token_bytes = sum(
            backend.cache_bytes_per_token(stage.attention_specs, self._kv_format) for stage in stages
        )
        # Only the ratio of these two matters, so one format serves for all.
        self._full_layers_bytes = _bytes_per_token(stages, "f16", backend, windowed=False)
        self._window_layers_bytes = _bytes_per_token(stages, "f16", backend, windowed=True)

    def blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.config.block_size - 1) // self.config.block_size

    @property
    def has_full_attention(self) -> bool:
        return self._full_layers_bytes > 0

    @property
    def max_useful_blocks(self) -> int:
        """Enough for every sequence to be as long as it can be."""
        num_sequences = 1 if self.config.cache_type == "static" else self._num_sequences
        num_blocks = num_sequences * self.blocks_for(self.tokens_per_sequence)
        if self._demand.target_cache_tokens:
            return min(num_blocks, self.blocks_for(self._demand.target_cache_tokens))
        return num_blocks

    def layout(self, num_blocks: int) -> CacheLayout:
        return CacheLayout(
            block_size=self.config.block_size,
            num_blocks=num_blocks,
            window=self._window,
            num_window_blocks=self._num_window_blocks(num_blocks),
            num_state_slots=self._num_state_slots(num_blocks),
            cache_type=self.config.cache_type,
            kv_format=self._kv_format,
            enable_prefix_caching=self.config.enable_prefix_caching,
            eviction=self.config.eviction,
        )

    def check_window_blocks(self, layout: CacheLayout) -> None:
        """A `num_window_blocks` that the user gave may be too small."""
        minimum = min(layout.num_blocks, self._blocks_per_window + self._blocks_per_step)
        if self._window and layout.num_window_blocks < minimum:
            raise ConfigError(f"num_window_blocks must be at least {minimum}, for one window and one step")

    @property
    def _blocks_per_window(self) -> int:
        return self.blocks_for(self._window) + _EXTRA_BLOCKS_PER_WINDOW

    @property
    def _blocks_per_step(self) -> int:
        return self.blocks_for(self._demand.tokens_per_step(self.context))

    def _num_window_blocks(self, num_blocks: int) -> int:
        """One window and one step to begin with, and then more as `num_blocks` grows."""
        if not self._window:
            return 0
        if self.config.cache_type == "static":
            return num_blocks
        if self.config.num_window_blocks:
            return self.config.num_window_blocks
        step_blocks = max(self._blocks_per_step, self.blocks_for(self._least_step))
        # More would never be used: every sequence has its window, or the windows cover every token in the cache.
        maximum = min(self._num_sequences * self._blocks_per_window + step_blocks, num_blocks)
        if self.config.num_blocks:
            # The user has fixed the number of tokens, so these blocks do not compete with the others for memory.
            # They are never more than `num_blocks`. State slots have no such bound, so they follow a rate even then.
            return maximum

        # Both rates are in window blocks for each full block. Short sequences need as many of one as of the other, and
        # long ones need few, so an even split of the bytes is a compromise. Yet each whole context must get a window.
        rate_for_equal_bytes = self._full_layers_bytes / self._window_layers_bytes
        rate_for_long_sequences = self._blocks_per_window * self.config.block_size / self.context
        rate = max(rate_for_equal_bytes, rate_for_long_sequences)
        minimum = self._blocks_per_window + step_blocks
        return min(maximum, minimum + round(self._blocks_beyond_required_context(num_blocks) * rate))

    def _num_state_slots(self, num_blocks: int) -> int:
        """One sequence's states to begin with, and then more as `num_blocks` grows."""
        if not self._slot_bytes:
            return 0
        if self.config.num_state_slots:
            return self.config.num_state_slots
        maximum = self._num_sequences * STATES_PER_SEQUENCE

        # Both rates are in slots for each token of the cache. The compromise is the same as for window blocks.
        rate_for_equal_bytes = self._token_bytes / self._slot_bytes
        rate_for_long_sequences = STATES_PER_SEQUENCE / self.context
        slots_per_block = self.config.block_size * max(rate_for_equal_bytes, rate_for_long_sequences)
        return min(
            maximum, STATES_PER_SEQUENCE + int(self._blocks_beyond_required_context(num_blocks) * slots_per_block)
        )

    def _blocks_beyond_required_context(self, num_blocks: int) -> int:
        """Windows and states grow only with the blocks that serve further sequences, so one long context stays cheap.

        If the user gave `num_blocks`, nothing has to be saved, and they all count.
        """
        if self.config.num_blocks:
            return num_blocks
        return max(0, num_blocks - self.blocks_for(self.required_tokens))
