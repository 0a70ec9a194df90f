"""Turns a model, the arguments and a memory budget into a plan. It reads no file, clock or global state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from treadle.cache_layout import CacheLayout
from treadle.config import CacheConfig, DistConfig, WeightFormat
from treadle.executor.budget import MemoryBudget, Resources
from treadle.executor.cache_sizes import CacheSizer, cache_bytes
from treadle.executor.capabilities import capabilities_of
from treadle.executor.demand import Demand
from treadle.executor.footprint import RankFootprint
from treadle.executor.memory import CachePlanner
from treadle.models.model import Stage
from treadle.quant.choice import Formats, choose_cache_format, choose_formats

# Without a cache, the texts of so many steps are admitted at once.
_ADMITTED_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What was asked for. Only the back end has been settled."""

    dist: DistConfig
    cache: CacheConfig
    # None keeps the weights as they are stored.
    weight_format: WeightFormat | None
    demand: Demand


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    """What a load puts into memory. Nothing in it is left to choose."""

    # The whole model as one stage, and each rank's part of it.
    whole: Stage
    ranks: tuple[RankFootprint, ...]
    formats: Formats
    cache: CacheLayout
    # Of all ranks together.
    cache_bytes: int
    max_model_len: int
    # The options, with the number of threads and the cache's sizes filled in.
    dist_config: DistConfig
    cache_config: CacheConfig

    def cache_bytes_of(self, rank: RankFootprint) -> int:
        return cache_bytes([rank.stage], self.cache, capabilities_of(self.dist_config))

    def ram_by_host(self, with_weights: bool = True, with_cache: bool = True) -> dict[str, int]:
        """What the model takes once its cache is full. The interpreter and its libraries are not part of that."""
        totals: Counter[str] = Counter()
        for rank in self.ranks:
            if rank.resources.uses_ram:
                totals[rank.resources.host] += rank.weight_bytes + rank.activation_bytes if with_weights else 0
                totals[rank.resources.host] += self.cache_bytes_of(rank) if with_cache else 0
        return dict(totals)


def plan_load(
    whole: Stage, stages: Sequence[Stage], stored_types: Mapping[str, str], options: LoadOptions, budget: MemoryBudget
) -> LoadPlan:
    """Raises `ConfigError` if the model cannot be loaded like this.

    `stages` has each rank's part of `whole`. `stored_types` has the types of the checkpoint's matrices, by name.
    """
    backend = capabilities_of(options.dist)
    backend.check(options.weight_format, options.cache)
    own_weights = whole.without_predictor.weights
    formats = choose_formats(whole.weights, stored_types, options.weight_format, backend.has_quantised_weights)
    if whole.model.predictor:
        # A predictor must not change an answer, so it has no say in the formats of anything else.
        own_names = {source.name for weight in own_weights for source in weight.sources}
        own_types = {name: each for name, each in stored_types.items() if name in own_names}
        own_formats = choose_formats(own_weights, own_types, options.weight_format, backend.has_quantised_weights)
        formats = replace(formats, default=own_formats.default)
    kv_format = options.cache.kv_format or choose_cache_format(own_weights, formats, whole.has_cache)
    if not whole.has_cache:
        options = _for_whole_texts(options, whole)
    sizer = CacheSizer(stages, replace(options.cache, kv_format=kv_format), options.demand, backend)

    tokens_per_step = options.demand.tokens_per_step(sizer.tokens_per_sequence)
    threads = _share_threads(stages, budget.resources, options.dist.num_threads)
    ranks = tuple(
        RankFootprint(
            stage=stage,
            resources=resources,
            num_threads=num_threads,
            weight_bytes=backend.weight_bytes(stage.weights, formats),
            activation_bytes=backend.activation_bytes(stage, tokens_per_step, num_threads),
        )
        for stage, resources, num_threads in zip(stages, budget.resources, threads, strict=True)
    )

    cache = CachePlanner(
        ranks=ranks,
        formats=formats,
        sizer=sizer,
        demand=options.demand,
        backend=backend,
        other_engines_bytes=budget.other_engines_bytes,
    ).choose_cache()
    sizer.check_window_blocks(cache)
    cache = replace(cache, holds_values=whole.has_cache)

    # With eviction a sequence may be longer than the cache.
    max_model_len = sizer.context if cache.eviction else min(sizer.context, cache.num_blocks * cache.block_size)
    return LoadPlan(
        whole=whole,
        ranks=ranks,
        formats=formats,
        cache=cache,
        cache_bytes=cache_bytes(stages, cache, backend),
        max_model_len=max_model_len,
        dist_config=replace(options.dist, num_threads=options.dist.num_threads or budget.resources[0].cores),
        cache_config=replace(
            options.cache,
            kv_format=cache.kv_format,
            num_blocks=cache.num_blocks,
            num_window_blocks=cache.num_window_blocks or None,
            num_state_slots=cache.num_state_slots or None,
        ),
    )


def _for_whole_texts(options: LoadOptions, whole: Stage) -> LoadOptions:
    """A model without a cache has no use for a cache's settings, and cannot take a text in chunks."""
    demand = options.demand
    context = min(demand.max_model_len or whole.model.max_positions, whole.model.max_positions)
    num_admitted = max(context, _ADMITTED_STEPS * demand.scheduler.max_num_batched_tokens)
    cache = CacheConfig(
        num_blocks=ceil(num_admitted / CacheConfig.block_size),
        memory_utilization=options.cache.memory_utilization,
        enable_prefix_caching=False,
    )
    scheduler = replace(demand.scheduler, enable_chunked_prefill=False)
    return replace(options, cache=cache, demand=replace(demand, scheduler=scheduler))


def _share_threads(stages: Sequence[Stage], resources: Sequence[Resources], threads_per_host: int | None) -> list[int]:
    """Each rank's number. Pipeline stages take turns, so only the ranks of one stage compete for a host."""
    placements = list(zip(stages, resources, strict=True))
    competing = Counter((stage.indices, place.host) for stage, place in placements)
    return [
        max(1, (threads_per_host or place.cores) // competing[stage.indices, place.host]) for stage, place in placements
    ]
