"""Starts a model's ranks, gathers what `plan_load` has to know, and carries its plan out."""

import errno
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.quantised.model import with_quantisation
from treadle.config import CacheConfig
from treadle.errors import ConfigError
from treadle.executor import ledger
from treadle.executor.budget import MemoryBudget, Resources
from treadle.executor.calibration import Calibration, CalibrationSource
from treadle.executor.cores import Cores
from treadle.executor.footprint import new_stack_bytes, total_weight_bytes
from treadle.executor.packing import fill_weights
from treadle.executor.plan import LoadOptions, LoadPlan, plan_load
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks import introduce, start_ranks
from treadle.executor.sharding import split_model
from treadle.executor.stored_types import least_types, report_conversions
from treadle.models import build_model
from treadle.models.model import Stage
from treadle.quant.choice import has_calibrated_matrices


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """A model to load, and how."""

    hf_config: Mapping[str, Any]
    # Without one, the weights are zero.
    checkpoint: Checkpoint | None
    options: LoadOptions
    device: str
    calibration: CalibrationSource | None = None
    # The bound of the cache of packed weights on disk.
    weight_cache_bytes: int = 0
    # Stands for the engine in the ledger. A model and its draft model are given the same object.
    engine: object = field(default_factory=object)
    cores: Cores = field(default_factory=Cores)


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """The plan that was carried out, and what the ranks then reported."""

    plan: LoadPlan
    # The instruction set, or torch and its device.
    backend_name: str
    weight_bytes_by_rank: list[int]
    # None unless the weights are calibrated.
    calibration: Calibration | None


class Loader:
    """Owns a model's ranks and its claim on memory, until it is closed."""

    def __init__(self, request: LoadRequest) -> None:
        self._request = request
        demand = request.options.demand
        model = build_model(request.hf_config, demand.max_model_len, demand.with_predictor, demand.pooling)
        self._whole = Stage(model, range(len(model.layers)))
        self._stages = split_model(model, request.options.dist)
        self._stored_types: Mapping[str, str] = {}
        # The checkpoint as the ranks read it.
        self._opened: Checkpoint | None = None
        self._calibration: Calibration | None = None
        self._claim = ledger.Claim(request.engine)
        self.ranks = start_ranks(self._stages, request.options.dist, request.device, request.cores)

    def load(self) -> LoadResult:
        resources = self.ranks.call(RankWorker.survey)
        if self._request.checkpoint is not None:
            self._stored_types = self._open(self._request.checkpoint, resources)
        introduce(self.ranks)
        with self._planned(self._request.options, resources) as plan:
            report_conversions(self._whole.weights, self._stored_types, plan.formats)
            reports = self.ranks.call(RankWorker.load, plan.formats, [rank.num_threads for rank in plan.ranks])
            self._calibration = calibration = self._fill_weights(plan)
            self.ranks.call(RankWorker.allocate_cache, plan.cache_config)
        return LoadResult(
            plan=plan,
            backend_name=reports[0].backend_name,
            weight_bytes_by_rank=[report.weight_bytes for report in reports],
            calibration=calibration,
        )

    def replace_cache(self, current: LoadPlan, config: CacheConfig) -> LoadPlan:
        resources = [rank.resources for rank in current.ranks]
        with self._planned(replace(self._request.options, cache=config), resources, current) as plan:
            self.ranks.call(RankWorker.allocate_cache, plan.cache_config)
        return plan

    def load_again(self, plan: LoadPlan) -> bool:
        """Makes new back ends without a cache. Returns False, and leaves zeros, if the checkpoint's files are gone."""
        self.ranks.call(RankWorker.discard_backend)
        self.ranks.call(RankWorker.load, plan.formats, [rank.num_threads for rank in plan.ranks])
        if self._opened is None:
            return True
        if not all(self.ranks.call(RankWorker.has_its_files)):
            return False
        self.ranks.download(RankWorker.open_checkpoint, self._opened)
        fill_weights(self.ranks, plan, self._request.hf_config, self._calibration, self._request.weight_cache_bytes)
        self.ranks.call(RankWorker.release_cache)
        return True

    def claim(self, plan: LoadPlan, with_weights: bool, with_cache: bool) -> None:
        self._claim.hold(plan.ram_by_host(with_weights, with_cache))

    def close(self) -> None:
        try:
            self.ranks.close()
        finally:
            self._claim.release()

    def _open(self, checkpoint: Checkpoint, resources: list[Resources]) -> dict[str, str]:
        """Fetches the files. Returns the types of their matrices, by name."""
        if isinstance(checkpoint, Repository):
            # A trial with the least that the files could hold refuses a model that cannot fit before its download.
            types = least_types(self._whole, self._request.hf_config)
            plan_load(self._whole, self._stages, types, self._request.options, MemoryBudget(tuple(resources)))
        self._opened = with_quantisation(checkpoint, self._request.hf_config)
        return dict(ChainMap(*self.ranks.download(RankWorker.open_checkpoint, self._opened)))

    def _fill_weights(self, plan: LoadPlan) -> Calibration | None:
        request = self._request
        if request.checkpoint is None:
            return None
        calibration = None
        if request.calibration and has_calibrated_matrices(self._whole.weights, plan.formats):
            calibration = request.calibration(self._whole.model)
        fill_weights(self.ranks, plan, request.hf_config, calibration, request.weight_cache_bytes)
        return calibration

    @contextmanager
    def _planned(
        self, options: LoadOptions, resources: list[Resources], current: LoadPlan | None = None
    ) -> Iterator[LoadPlan]:
        """Makes a plan in place of `current`, and claims its memory. The body allocates that memory."""
        # Address space is measured, not claimed. So under `ulimit -v`, the next plan waits until this one is mapped.
        is_limited = any(each.address_space for each in resources)
        with ledger.planning() if is_limited else nullcontext():
            if is_limited:
                resources = self._with_address_space_measured(resources, current)
            with ledger.planning():
                budget = MemoryBudget(tuple(resources), self._claim.held_by_other_engines())
                plan = plan_load(self._whole, self._stages, self._stored_types, options, budget)
                self._claim.hold(plan.ram_by_host())
            try:
                yield plan
            except BaseException as error:
                self._claim.hold(current.ram_by_host() if current else {})
                # The plan does not count what a load maps only for a moment, such as a tensor in its file.
                if is_limited and _is_out_of_memory(error):
                    raise ConfigError("the model does not fit in the address space that ulimit -v allows") from error
                raise

    def _with_address_space_measured(self, resources: list[Resources], current: LoadPlan | None) -> list[Resources]:
        """What `current` has mapped counts as free, since the new plan counts its weights and threads again."""
        measured = []
        for place, space in zip(resources, self.ranks.call(RankWorker.address_space), strict=True):
            if space and current:
                process = (place.host, place.process_id)
                ranks = [rank for rank in current.ranks if (rank.resources.host, rank.resources.process_id) == process]
                old_cache_bytes = sum(current.cache_bytes_of(rank) for rank in ranks)
                own_bytes = old_cache_bytes + total_weight_bytes(ranks) + new_stack_bytes(ranks, space)
                space = replace(space, free_bytes=space.free_bytes + own_bytes, old_cache_bytes=old_cache_bytes)
            measured.append(replace(place, address_space=space))
        return measured


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
