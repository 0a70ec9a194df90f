"""Makes the catalog of a server with several models: fetches them, shares out the memory, and loads the pinned ones."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from treadle.api.async_llm import AsyncLLM
from treadle.api.survey import EngineSurvey, survey_engine
from treadle.checkpoint import repository_of
from treadle.checkpoint.hub.offline import staying_offline
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.errors import ConfigError, TreadleError
from treadle.executor.cores import Cores
from treadle.executor.machine import release_free_memory, usable_memory
from treadle.executor.memory import MIN_USEFUL_TOKENS, PROCESS_BYTES, format_size
from treadle.lora.request import LoRARequest
from treadle.server.catalog.abilities import abilities_of
from treadle.server.catalog.adapter_room import AdapterRoom, bytes_to_set_aside
from treadle.server.catalog.catalog import NO_DOWNLOADS, Catalog
from treadle.server.catalog.common_args import fit_common_args
from treadle.server.catalog.listed import ListedModel
from treadle.server.catalog.sharing import Need, default_budget, share_caches
from treadle.server.service import Service
from treadle.server.state import ServerState

logger = logging.getLogger("treadle")

# The context that a model gets when memory is short, unless it is given a `max_model_len`.
_USUAL_TOKENS = 8192


@contextmanager
def open_catalog(
    models: list[ListedModel], budget_bytes: int | None, runtime_lora_bytes: int | None
) -> Iterator[Catalog]:
    """A model that cannot be fetched, or does not fit, is listed with its fault. It fails only if they all do."""
    _check_names(models)
    ram_bytes = usable_memory()
    surveys: dict[ListedModel, EngineSurvey] = {}
    needs: dict[ListedModel, Need] = {}
    for model in models:
        with _failing_alone(model):
            surveys[model] = _survey(model, budget_bytes or ram_bytes)
            needs[model] = _need_of(model, surveys[model], ram_bytes)

    budget_bytes = budget_bytes or default_budget(list(needs.values()), ram_bytes)
    logger.info("the memory budget is %s, of the machine's %s", format_size(budget_bytes), format_size(ram_bytes))
    adapter_bytes = bytes_to_set_aside(models, budget_bytes - PROCESS_BYTES, runtime_lora_bytes)
    if adapter_bytes:
        logger.info("%s of it is set aside for the adapters that clients load", format_size(adapter_bytes))
    room_bytes = budget_bytes - PROCESS_BYTES - adapter_bytes
    state, cores = ServerState(models[0].settings), Cores(is_shared=True)
    for (model, need), cache_bytes in zip(needs.items(), share_caches(list(needs.values()), room_bytes), strict=True):
        with _failing_alone(model):
            if cache_bytes is None:
                needed = format_size(PROCESS_BYTES + adapter_bytes + need.fixed + need.least_cache)
                has_company = any(each.is_pinned and each is not model for each in needs)
                beside = " beside the pinned models" if has_company else ""
                raise ConfigError(f"it needs {needed}{beside}, and --memory-budget is {format_size(budget_bytes)}")
            _give_room(model, surveys[model], need, cache_bytes)
            model.load = partial(_load, surveys[model], cores, state)

    catalog = Catalog(models, room_bytes, state, cores, AdapterRoom(models, adapter_bytes))
    with _lasting_objects_frozen(), closing(catalog), staying_offline(NO_DOWNLOADS):
        for model in models:
            if model.is_pinned and model.load:
                with _failing_alone(model):
                    model.arrive(model.load(model))
        if all(model.fault for model in models):
            raise ConfigError("; ".join(f"{model.name}: {model.fault}" for model in models))
        yield catalog


@contextmanager
def _lasting_objects_frozen() -> Iterator[None]:
    """Unloading a model collects garbage, which pauses every model. The pause is shorter if it skips these objects."""
    gc.collect()
    release_free_memory()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _check_names(models: list[ListedModel]) -> None:
    counts = Counter(name for model in models for name in set(model.names()))
    if taken := [name for name, count in counts.items() if count > 1]:
        raise ConfigError(f"two models are called {taken[0]!r}; in a --config file, served_model_name tells them apart")


@contextmanager
def _failing_alone(model: ListedModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        model.fault = str(error) or type(error).__name__
        model.abilities, model.load = [], None
        is_expected = isinstance(error, TreadleError | OSError | MemoryError)
        logger.error("%s cannot be served: %s", model.name, model.fault, exc_info=not is_expected)


def _survey(model: ListedModel, ram_bytes: int) -> EngineSurvey:
    fit_common_args(model)
    adapters = [LoRARequest(module.name, 1, module.path) for module in model.settings.lora_modules]
    found = survey_engine(model.args, adapters, ram_bytes)
    _stay_at_commit(model, found)
    model.abilities = abilities_of(found.model.request.options.demand.pooling)
    model.has_chat_template = bool(model.settings.chat_template) or found.has_chat_template
    model.takes_images = found.vision_bytes > 0
    return found


def _stay_at_commit(model: ListedModel, found: EngineSurvey) -> None:
    """Another program may move the branch in the cache, and the model would then come back with other answers."""
    if not (repository := repository_of(model.args)).is_local:
        snapshot = Snapshot.holding(found.paths[0], repository.hub.repository, repository.download_dir)
        model.args = model.args.replace(revision=snapshot.commit)


def _need_of(model: ListedModel, found: EngineSurvey, ram_bytes: int) -> Need:
    own, fixed = found.model, found.bytes_without_cache
    least, usual, most = (*map(own.cache_bytes_for, (MIN_USEFUL_TOKENS, _USUAL_TOKENS)), own.plan.cache_bytes)
    if found.draft_model:
        # Its cache grows with the target's, which therefore stays at its usual size.
        fixed += found.draft_model.cache_bytes_beside(own.plan_with(usual))
        most = usual
    if share := model.args.gpu_memory_utilization:
        most = max(least, min(most, int(share * ram_bytes) - PROCESS_BYTES - fixed))
    return Need(fixed, least, min(usual, most), most, model.is_pinned)


def _give_room(model: ListedModel, found: EngineSurvey, need: Need, cache_bytes: int) -> None:
    if not found.model.has_fixed_cache:
        model.args = model.args.replace(kv_cache_memory_bytes=cache_bytes)
    model.num_bytes = need.fixed + cache_bytes
    model.listed_adapter_bytes = found.adapter_bytes
    model.max_model_len = context = found.model.plan_with(cache_bytes).max_model_len
    logger.info("%s: up to %s, for a context of %d", model.name, format_size(model.num_bytes), context)


def _load(found: EngineSurvey, cores: Cores, state: ServerState, model: ListedModel) -> Service:
    found.require_files()
    llm = AsyncLLM(model.args, _cores=cores)
    try:
        # After its first stay, its adapters are those that it had, which clients may have changed.
        return Service(llm, model.settings, state, model.kept_adapters)
    except BaseException:
        llm.shutdown()
        raise
