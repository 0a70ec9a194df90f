"""Makes the catalog of a server with several models: fetches them, shares out the memory, and loads the pinned ones."""

import logging
from collections import Counter
from functools import partial

from treadle.api.async_llm import AsyncLLM
from treadle.api.survey import EngineSurvey, survey_engine
from treadle.errors import ConfigError, TreadleError
from treadle.executor.cores import Cores
from treadle.executor.memory import MIN_USEFUL_TOKENS, PROCESS_BYTES, format_size
from treadle.frontend.adapters import find_adapter_files
from treadle.lora.request import LoRARequest
from treadle.server.catalog.abilities import abilities_of
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.listed import ListedModel
from treadle.server.catalog.sharing import Need, share_caches
from treadle.server.service import Service
from treadle.server.state import ServerState

logger = logging.getLogger("treadle")

# The context that a model gets when memory is short, unless it is given a `max_model_len`.
_USUAL_TOKENS = 8192


def open_catalog(models: list[ListedModel], budget_bytes: int) -> Catalog:
    """A model that cannot be fetched, or does not fit, is listed with its fault. It fails only if they all do."""
    _check_names(models)
    state = ServerState(models[0].settings)
    cores = Cores(is_shared=True)
    room_bytes = budget_bytes - PROCESS_BYTES
    surveys = {model: found for model in models if (found := _survey(model))}
    needs = [_need_of(model, found) for model, found in surveys.items()]
    for (model, found), need, cache_bytes in zip(surveys.items(), needs, share_caches(needs, room_bytes), strict=True):
        if cache_bytes is None:
            needed = format_size(PROCESS_BYTES + need.fixed + need.least_cache)
            beside = ", beside the pinned models" if any(each.is_pinned for each in models if each is not model) else ""
            _fail(model, f"it needs {needed}, and --memory-budget is {format_size(budget_bytes)}{beside}")
        else:
            _give_room(model, found, need, cache_bytes)
            model.load = partial(_load, found, cores, state)

    catalog = Catalog(models, room_bytes, state)
    try:
        for model in models:
            if model.is_pinned and model.load:
                _load_pinned(model)
        if all(model.fault for model in models):
            raise ConfigError("; ".join(f"{model.name}: {model.fault}" for model in models))
    except BaseException:
        catalog.close()
        raise
    return catalog


def _check_names(models: list[ListedModel]) -> None:
    counts = Counter(name for model in models for name in set(model.names()))
    if taken := [name for name, count in counts.items() if count > 1]:
        raise ConfigError(f"two models are called {taken[0]!r}; in a --config file, served_model_name tells them apart")


def _survey(model: ListedModel) -> EngineSurvey | None:
    try:
        for module in model.settings.lora_modules:
            find_adapter_files(LoRARequest(module.name, 1, module.path), model.args)
        found = survey_engine(model.args)
    except (TreadleError, OSError) as error:
        _fail(model, str(error))
        return None
    model.abilities = abilities_of(found.model.request.options.demand.pooling)
    model.has_chat_template = bool(model.settings.chat_template) or found.has_chat_template
    return found


def _need_of(model: ListedModel, found: EngineSurvey) -> Need:
    own = found.model
    least, usual = own.cache_bytes_for(MIN_USEFUL_TOKENS), own.cache_bytes_for(_USUAL_TOKENS)
    if found.draft_model:
        # Its cache grows with the target's, which therefore stays at its usual size.
        fixed = found.bytes_without_cache + found.draft_model.cache_bytes_for(own.context_with(usual))
        return Need(fixed, least, usual, usual, model.is_pinned)
    return Need(found.bytes_without_cache, least, usual, own.plan.cache_bytes, model.is_pinned)


def _give_room(model: ListedModel, found: EngineSurvey, need: Need, cache_bytes: int) -> None:
    if not found.model.has_fixed_cache:
        model.args = model.args.replace(kv_cache_memory_bytes=cache_bytes)
    model.num_bytes = need.fixed + cache_bytes
    model.max_model_len = context = found.model.context_with(cache_bytes)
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


def _load_pinned(model: ListedModel) -> None:
    assert model.load
    try:
        model.arrive(model.load(model))
    except (TreadleError, OSError, MemoryError) as error:
        _fail(model, str(error) or type(error).__name__)


def _fail(model: ListedModel, cause: str) -> None:
    model.fault = cause
    model.abilities = []
    logger.error("%s cannot be served: %s", model.name, cause)
