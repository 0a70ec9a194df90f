"""Works out what a load would take, from the headers of a model's files. It fetches them, but reads no weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from treadle.checkpoint.hub import Repository
from treadle.checkpoint.quantised.model import with_quantisation
from treadle.checkpoint.versions import FileVersion
from treadle.config import DistConfig
from treadle.executor.budget import ENDLESS_MEMORY, MemoryBudget
from treadle.executor.cache_sizes import CacheSizer, cache_bytes
from treadle.executor.capabilities import capabilities_of
from treadle.executor.loader import LoadRequest
from treadle.executor.plan import LoadOptions, LoadPlan, plan_load
from treadle.executor.rank_worker import RankWorker
from treadle.executor.sharding import split_model
from treadle.executor.stored_types import least_types
from treadle.models import build_model
from treadle.models.model import Stage


@dataclass(frozen=True)
class Survey:
    """The plan of a load that has not been made, from which plans with other caches can be derived."""

    request: LoadRequest
    # With the cache that was asked for or, by default, with the largest that could be of use.
    plan: LoadPlan
    files: list[FileVersion]
    # The types of the checkpoint's matrices, by name.
    stored_types: Mapping[str, str]

    @property
    def bytes_without_cache(self) -> int:
        overhead_bytes = capabilities_of(self.plan.dist_config).overhead_bytes
        return sum(rank.weight_bytes + rank.activation_bytes + overhead_bytes for rank in self.plan.ranks)

    @property
    def has_fixed_cache(self) -> bool:
        """The user has given its size, or there is none."""
        config = self.request.options.cache
        return bool(config.num_blocks or config.memory_bytes) or not self.plan.cache.holds_values

    def cache_bytes_for(self, num_tokens: int) -> int:
        """Of the smallest cache that holds a context of so many tokens, or the model's own if that is shorter."""
        if self.has_fixed_cache:
            return self.plan.cache_bytes
        options = self.request.options
        stages = [rank.stage for rank in self.plan.ranks]
        backend = capabilities_of(options.dist)
        sizer = CacheSizer(stages, replace(options.cache, kv_format=self.plan.cache.kv_format), options.demand, backend)
        num_blocks = sizer.blocks_for(sizer.required_tokens or min(num_tokens, sizer.context))
        return cache_bytes(stages, sizer.layout(num_blocks), backend)

    def plan_with(self, num_cache_bytes: int) -> LoadPlan:
        """The plan that results from this `kv_cache_memory_bytes`."""
        if self.has_fixed_cache:
            return self.plan
        options = self.request.options
        return self._plan_for(replace(options, cache=replace(options.cache, memory_bytes=num_cache_bytes)))

    def cache_bytes_beside(self, target: LoadPlan) -> int:
        """For a draft model, whose cache holds as many tokens as its target's, whatever their contexts are."""
        options = self.request.options
        demand = replace(options.demand, target_cache_tokens=target.cache.num_blocks * target.cache.block_size)
        cache = replace(options.cache, memory_utilization=None)
        return self._plan_for(replace(options, demand=demand, cache=cache)).cache_bytes

    def _plan_for(self, options: LoadOptions) -> LoadPlan:
        plan = self.plan
        budget = MemoryBudget(tuple(rank.resources for rank in plan.ranks))
        stages = [rank.stage for rank in plan.ranks]
        return plan_load(plan.whole, stages, self.stored_types, options, budget)


def survey(request: LoadRequest, ram_bytes: int | None = None) -> Survey:
    """A model that cannot fit in `ram_bytes` is refused, and before its download if that can be told."""
    options = request.options
    demand = options.demand
    model = build_model(request.hf_config, demand.max_model_len, demand.with_predictor, demand.pooling)
    whole = Stage(model, range(len(model.layers)))
    stages = split_model(model, options.dist)

    reader = RankWorker(whole, 0, DistConfig(backend="native"), "cpu")
    resources = replace(reader.survey(), address_space=None)

    def plan_within(memory_bytes: int, types: Mapping[str, str]) -> LoadPlan:
        budget = MemoryBudget((replace(resources, memory_bytes=memory_bytes),) * len(stages))
        # `gpu_memory_utilization` is a share of the machine's memory, and `memory_bytes` is not that memory.
        cache = replace(options.cache, memory_utilization=None)
        return plan_load(whole, stages, types, replace(options, cache=cache), budget)

    assert request.checkpoint is not None
    if isinstance(request.checkpoint, Repository) and ram_bytes and request.device == "cpu":
        plan_within(ram_bytes, least_types(whole, request.hf_config))
    stored_types = reader.open_checkpoint(with_quantisation(request.checkpoint, request.hf_config))
    plan = plan_within(ENDLESS_MEMORY, stored_types)
    return Survey(request, plan, reader.loaded_files(), stored_types)
