"""The routes that load and unload adapters while the server runs."""

import asyncio
import logging
from dataclasses import replace

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from treadle.checkpoint.adapters import adapter_files
from treadle.errors import CheckpointError, ConfigError, InvalidRequestError
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.leases import lease
from treadle.server.catalog.listed import ListedModel
from treadle.server.errors import ApiError
from treadle.server.fields import Body, settle
from treadle.server.large_bodies import let_next_in
from treadle.server.lora.modules import MAX_ADAPTERS, LoraModule
from treadle.server.report import RequestReport
from treadle.server.service import Service

logger = logging.getLogger("treadle")


class LoadAdapterRequest(Body):
    """An adapter to load, in vLLM's form."""

    ignored = frozenset({"is_3d_lora_weight"})

    lora_name: str
    """Requests give this name as their `model` to use the adapter."""
    lora_path: str = Field(min_length=1)
    """This is a folder or a GGUF file on the server, or a name in its cache of the Hub. Nothing is downloaded."""
    load_inplace: bool | None = None
    """If true, the adapter replaces any that already has this name."""
    model: str | None = None
    """This names the adapter's base model. The default is the first model that takes adapters."""


class UnloadAdapterRequest(Body):
    """An adapter to unload, in vLLM's form."""

    ignored = frozenset({"lora_int_id"})

    lora_name: str
    """This names the adapter to unload."""


def lora_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()
    # Changes take turns, and those that wait hold no thread.
    changing = asyncio.Lock()

    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: LoadAdapterRequest, report: RequestReport, http: Request) -> Response:
        """Reads and checks an adapter, and offers it as a model."""
        request = settle(request, report)
        # The request that holds `changing` may be waiting for the turn of large bodies, so ours is given up first.
        let_next_in(http.scope)
        async with changing:
            base = _base_for(catalog, request)
            await run_in_threadpool(_load, catalog, base, await lease(base, http), request)
        logger.info("loaded the adapter %r from %r", request.lora_name, request.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: UnloadAdapterRequest, report: RequestReport, http: Request) -> Response:
        """Stops offering an adapter. Requests that already have it finish with it."""
        name = settle(request, report).lora_name
        let_next_in(http.scope)
        async with changing:
            base = catalog.named(name)
            if not (base and name in base.adapters() and base.settings.allow_runtime_lora_updating):
                raise ApiError(404, f"no adapter is called {name!r:.300}", "lora_name")
            service = await lease(base, http)
            await run_in_threadpool(service.adapters.unload, name)
        logger.info("unloaded the adapter %r", name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router


def _base_for(catalog: Catalog, request: LoadAdapterRequest) -> ListedModel:
    owner = catalog.named(request.lora_name)
    first = next(model for model in catalog.models if model.settings.allow_runtime_lora_updating)
    base = catalog.choose(request.model or (owner or first).name, None)
    if owner not in (None, base):
        raise ApiError(400, f"{request.lora_name!r} is the name of another model, or of its adapter", "lora_name")
    if not base.settings.allow_runtime_lora_updating:
        raise ApiError(400, f"the model {base.name!r} does not take adapters while the server runs", "model")
    return base


def _load(catalog: Catalog, base: ListedModel, service: Service, request: LoadAdapterRequest) -> None:
    module = _module_for(service, request)
    try:
        paths = adapter_files(module.path, service.engine.args, may_download=False)
    except CheckpointError as error:
        raise ApiError(404, f"the adapter {module.name!r} was not found: {error}", "lora_path") from None
    if catalog.adapter_room:
        catalog.adapter_room.require(base, module.name, paths)
    try:
        service.adapters.load(module, paths)
    except InvalidRequestError as error:
        raise ApiError(400, str(error), "lora_path") from None


def _module_for(service: Service, request: LoadAdapterRequest) -> LoraModule:
    name, served = request.lora_name, service.adapters.all()
    try:
        module = LoraModule(name, request.lora_path)
    except ConfigError as error:
        raise ApiError(400, str(error), "lora_name") from None
    if name in service.settings.model_names:
        raise ApiError(400, f"{name!r} is the name of the base model", "lora_name")
    if name in served:
        if not request.load_inplace:
            # Programs for vLLM look for the words "has already been loaded".
            raise ApiError(400, f"the adapter {name!r} has already been loaded; load_inplace replaces it", "lora_name")
        return replace(served[name].module, path=module.path)
    if len(served) >= MAX_ADAPTERS:
        raise ApiError(400, f"the server has {MAX_ADAPTERS} adapters, which is the limit; unload one", "lora_name")
    return module
