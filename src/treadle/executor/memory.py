"""Decides, before any weight is read, whether a model fits and how large its cache is. Start at `choose_cache`.

A cache's size is one number, `num_blocks`, from which cache_sizes.py derives the rest. Two things limit it:

- Memory. Ranks on one host share its RAM, and ranks on one GPU share that GPU's memory.
- Address space, if `ulimit -v` is set. Ranks in one process share it.

Every rank gets the same `num_blocks`, so the tightest memory or process decides for all.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from treadle.cache_layout import CacheLayout
from treadle.errors import ConfigError
from treadle.executor.budget import AddressSpace
from treadle.executor.cache_sizes import CacheSizer, cache_bytes
from treadle.executor.capabilities import Capabilities
from treadle.executor.demand import Demand
from treadle.executor.footprint import RankFootprint, new_stack_bytes, total_weight_bytes
from treadle.quant.choice import Formats

# The interpreter, the tokenizer, requests, and a slice of a tensor on its way in.
PROCESS_BYTES = 400 << 20
# What a default cache takes of the spare memory. Other programs need RAM too, but a GPU has no other use.
_DEFAULT_RAM_SHARE = 0.5
_DEFAULT_GPU_SHARE = 0.9
# A model is refused if it has no room for a cache of this many tokens, unless the user asks for a smaller one.
MIN_USEFUL_TOKENS = 512
# No cache holds more, so that the numbers of its slots fit in 32 bits.
_MAX_TOKENS = 1 << 30
# glibc's malloc maps an arena for each thread that uses it, up to a number for each CPU.
_ARENA_BYTES = 64 << 20
_MAX_ARENAS_PER_CPU = 8
# Threads of the engine and of a server, beside those that compute and the tokenizer's.
_OTHER_THREADS = 4

Ranks = Sequence[RankFootprint]


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


@dataclass(frozen=True, kw_only=True)
class CachePlanner:
    """Chooses the cache of one model, whose ranks and formats are settled."""

    ranks: Ranks
    formats: Formats
    sizer: CacheSizer
    demand: Demand
    backend: Capabilities
    # By host, the RAM that the other engines of this process have planned for.
    other_engines_bytes: Mapping[str, int]

    def choose_cache(self) -> CacheLayout:
        # 1. A size that the user gave is taken as it is, if the model fits with it.
        if explicit_blocks := self._explicit_blocks():
            self._check_limits(explicit_blocks)
            return self.sizer.layout(explicit_blocks)

        # 2. Otherwise the model must fit with the smallest useful cache.
        self._check_limits(self._min_blocks)

        # 3. The cache grows into a share of the memory that is then spare, as if the engine were alone.
        num_blocks = self._blocks_in_memory(other_engines_bytes={})
        context_blocks = min(num_blocks, self.sizer.blocks_for(self.sizer.context))

        # 4. Other engines leave less RAM spare. That shrinks the cache, but never the context that step 3 gave.
        #    With `gpu_memory_utilization` the user has chosen this engine's share, so this step is left out.
        if not self.sizer.config.memory_utilization:
            num_blocks = max(context_blocks, self._blocks_in_memory(self.other_engines_bytes))

        # 5. A mapping past `ulimit -v` fails at once, so that limit may shorten even the context.
        for ranks, space in self._ranks_by_limited_process():
            num_blocks = min(num_blocks, self._blocks_in_address_space(ranks, space, context_blocks))
        return self.sizer.layout(num_blocks)

    # Sizes that do not depend on the budget.

    def _explicit_blocks(self) -> int | None:
        """From `num_kv_blocks` or `kv_cache_memory_bytes`, if either was given.

        `CacheConfig` has them as `num_blocks` and `memory_bytes`. The bytes are those of all ranks together.
        """
        config = self.sizer.config
        if config.num_blocks:
            num_blocks = config.num_blocks
        elif config.memory_bytes:
            num_blocks = self._most_blocks(self.ranks, config.memory_bytes)
            if not self.sizer.has_full_attention:
                # Blocks then cost no bytes of their own, so no number of bytes would bound them.
                num_blocks = min(num_blocks, self.sizer.max_useful_blocks)
        else:
            return None
        if num_blocks == 0:
            needed = self._cache_bytes(self.ranks, 1)
            raise ConfigError(f"kv_cache_memory_bytes must be at least {needed} for this model")
        capacity = num_blocks * config.block_size
        if capacity < self.sizer.required_tokens:
            is_capped = config.eviction and self.sizer.required_tokens > config.eviction.max_cache_size
            asked = "cache_eviction's max_cache_size plus a block" if is_capped else "max_model_len"
            raise ConfigError(f"{asked} is {self.sizer.required_tokens}, but the cache holds {capacity} tokens")
        return num_blocks

    @property
    def _min_blocks(self) -> int:
        """The smallest useful cache."""
        return self.sizer.blocks_for(self.sizer.required_tokens or min(self.sizer.context, MIN_USEFUL_TOKENS))

    # Memory. Here `ranks` are those that share one.

    def _ranks_by_memory(self) -> list[Ranks]:
        by_memory = defaultdict(list)
        for rank in self.ranks:
            by_memory[rank.resources.host, rank.resources.device].append(rank)
        return list(by_memory.values())

    def _blocks_in_memory(self, other_engines_bytes: Mapping[str, int]) -> int:
        limits = []
        for ranks in self._ranks_by_memory():
            needed = self._fixed_bytes(ranks) + total_weight_bytes(ranks) + self._cache_bytes(ranks, self._min_blocks)
            spare_bytes = self._memory_bytes(ranks) - needed
            # A GPU reports only the memory that is free, so there the other engines are counted already.
            if ranks[0].resources.uses_ram:
                spare_bytes -= other_engines_bytes.get(ranks[0].resources.host, 0)
            limits.append(self._most_blocks(ranks, self._allowance(ranks, spare_bytes)))
        return min(self.sizer.max_useful_blocks, *limits)

    def _memory_bytes(self, ranks: Ranks) -> int:
        """`gpu_memory_utilization` makes the whole memory look smaller, be it a GPU's or RAM."""
        return int(ranks[0].resources.memory_bytes * (self.sizer.config.memory_utilization or 1))

    def _fixed_bytes(self, ranks: Ranks) -> int:
        """All that the engine takes but this model's weights and cache."""
        working_bytes = _activation_bytes(ranks) + len(ranks) * self.backend.overhead_bytes
        return PROCESS_BYTES + working_bytes + self.demand.draft_bytes + self.demand.target_bytes

    # Address space. Here `ranks` are those of one process. `free_bytes` already allows for other engines.

    def _ranks_by_limited_process(self) -> list[tuple[Ranks, AddressSpace]]:
        by_process = defaultdict(list)
        for rank in self.ranks:
            if rank.resources.uses_ram:
                by_process[rank.resources.host, rank.resources.process_id].append(rank)
        return [(ranks, space) for ranks in by_process.values() if (space := ranks[0].resources.address_space)]

    def _blocks_in_address_space(self, ranks: Ranks, space: AddressSpace, context_blocks: int) -> int:
        """As with memory, the cache gets its smallest size and a share of what is spare."""
        min_cache_bytes = self._cache_bytes(ranks, self._min_blocks)
        spare_bytes = self._spare_address_space(ranks, space)
        allowance = self._allowance(ranks, spare_bytes)
        # It takes more than its share if that saves the whole context.
        context_bytes = self._cache_bytes(ranks, context_blocks)
        if context_bytes <= min_cache_bytes + spare_bytes:
            allowance = max(allowance, context_bytes)
        # Or if the cache that it replaces was larger, since that much is known to fit.
        return self._most_blocks(ranks, max(allowance, space.old_cache_bytes))

    def _spare_address_space(self, ranks: Ranks, space: AddressSpace) -> int:
        """What is left beside the engine with its smallest cache, and a reserve for what the process maps later."""
        # Unlike an explicit size, a default one must leave room for the largest step.
        stacks_and_activations = new_stack_bytes(ranks, space) + _activation_bytes(ranks)
        self._check_fit(
            ranks, self._min_blocks, stacks_and_activations, space.free_bytes, _name_address_space(ranks, space)
        )
        model_bytes = total_weight_bytes(ranks) + self._cache_bytes(ranks, self._min_blocks) + self.demand.draft_bytes
        unmapped_bytes = max(0, space.free_bytes - stacks_and_activations - model_bytes)
        # The estimate of later mappings is a worst case, so the reserve is never more than half of what is left.
        reserve_bytes = min(_later_mappings_bytes(ranks, space), unmapped_bytes // 2)
        return unmapped_bytes - reserve_bytes

    # From bytes to blocks, and back.

    def _allowance(self, ranks: Ranks, spare_bytes: int) -> int:
        """The bytes that the cache of these ranks may take: its smallest size, and a share of what is spare."""
        if self.sizer.config.memory_utilization:
            share = 1.0
        elif ranks[0].resources.uses_ram:
            share = _DEFAULT_RAM_SHARE
        else:
            share = _DEFAULT_GPU_SHARE
        return self._cache_bytes(ranks, self._min_blocks) + int(max(0, spare_bytes) * share)

    def _most_blocks(self, ranks: Ranks, allowance: int) -> int:
        """The largest `num_blocks` with which these ranks take no more than `allowance`, or 0 if there is none."""
        # The bytes rise with the blocks but not in proportion, since windows and states level off. Hence a search.
        candidates = range(1, _MAX_TOKENS // self.sizer.config.block_size + 1)
        return bisect_right(candidates, allowance, key=partial(self._cache_bytes, ranks))

    def _cache_bytes(self, ranks: Ranks, num_blocks: int) -> int:
        return cache_bytes([rank.stage for rank in ranks], self.sizer.layout(num_blocks), self.backend)

    # Refusing a model.

    def _check_limits(self, num_blocks: int) -> None:
        """Refuses only what this engine could not do alone.

        Other engines are no reason to: their caches may never fill, and the system can swap out an idle one's weights.
        """
        for ranks in self._ranks_by_memory():
            fixed_bytes, memory_bytes = self._fixed_bytes(ranks), self._memory_bytes(ranks)
            self._check_fit(ranks, num_blocks, fixed_bytes, memory_bytes, "memory", _activation_bytes(ranks))
        for ranks, space in self._ranks_by_limited_process():
            limit = _name_address_space(ranks, space)
            self._check_fit(ranks, num_blocks, new_stack_bytes(ranks, space), space.free_bytes, limit)

    def _check_fit(
        self, ranks: Ranks, num_blocks: int, other_bytes: int, available: int, limit: str, step_bytes: int = 0
    ) -> None:
        """Refuses the model if its weights, this cache and `other_bytes` together exceed `available`.

        `step_bytes` is the part of `other_bytes` that shorter steps would reduce.
        """
        weight_bytes = total_weight_bytes(ranks)
        kv_bytes = self._cache_bytes(ranks, num_blocks)
        needed = weight_bytes + kv_bytes + other_bytes
        if needed <= available:
            return
        room = available - other_bytes
        if not ranks[0].stage.has_cache and (longest := self._longest_text(ranks, room + step_bytes - weight_bytes)):
            advice = (
                f"it computes a text of {self.sizer.context} tokens in one step,"
                f" so ask for a max_model_len of at most {longest}"
            )
        elif weight_bytes < room and num_blocks > self.sizer.blocks_for(MIN_USEFUL_TOKENS):
            advice = "ask for a smaller cache or max_model_len"
        elif not ranks[0].resources.uses_ram:
            advice = "spread it over more devices with tensor_parallel_size"
        elif not self.backend.has_quantised_weights:
            advice = "only the native back end can quantise it"
        else:
            advice = self._advice_on_quantising(ranks, room - kv_bytes)
        raise ConfigError(
            f"the model needs {format_size(needed)} ({format_size(weight_bytes)} of weights,"
            f" {format_size(kv_bytes)} of cache) but may use {format_size(available)} of {limit}; {advice}"
        )

    def _longest_text(self, ranks: Ranks, room_for_step: int) -> int:
        """The most tokens that a model without a cache could take at once, or 0 if it has no room for any."""

        def step_bytes(context: int) -> int:
            num_tokens = self.demand.tokens_per_step(context)
            return sum(self.backend.activation_bytes(rank.stage, num_tokens, rank.num_threads) for rank in ranks)

        return bisect_right(range(1, self.sizer.context), room_for_step, key=step_bytes)

    def _advice_on_quantising(self, ranks: Ranks, room_for_weights: int) -> str:
        weights = [weight for rank in ranks for weight in rank.stage.weights]
        for name in ("q8", "q6", "q5", "q4"):
            if self.backend.weight_bytes(weights, self.formats.if_asked_for(name, weights)) <= room_for_weights:
                return f"it would fit with -q {name}"
        return "it would not fit with -q q4 either"


def _activation_bytes(ranks: Ranks) -> int:
    return sum(rank.activation_bytes for rank in ranks)


def _name_address_space(ranks: Ranks, space: AddressSpace) -> str:
    return f"address space under ulimit -v, of which its threads take {format_size(new_stack_bytes(ranks, space))}"


def _later_mappings_bytes(ranks: Ranks, space: AddressSpace) -> int:
    """What a process may map after the load: its heap grows, more threads start, and threads get malloc arenas."""
    # The tokenizer starts a thread for each CPU.
    later_threads = space.num_cpus + _OTHER_THREADS
    all_threads = later_threads + sum(rank.num_threads for rank in ranks)
    num_arenas = min(all_threads, _MAX_ARENAS_PER_CPU * space.num_cpus)
    return PROCESS_BYTES + later_threads * space.stack_bytes + num_arenas * _ARENA_BYTES
