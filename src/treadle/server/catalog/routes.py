"""The routes that say which models there are, and how they are doing. None of them loads a model."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Path
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST

from treadle.api.modalities import takes_images
from treadle.server.catalog.abilities import routes_for
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.listed import ListedModel
from treadle.server.errors import ApiError
from treadle.server.metrics import exposition


def _lineage(model: ListedModel, name: str) -> dict[str, str | None]:
    """A server that does not say where its base is from does not say that of its adapters."""
    base_names, shows_paths = model.settings.model_names, model.shows_paths
    module = model.adapters().get(name)
    if module is None:
        return {"root": model.args.model if shows_paths else name, "parent": None}
    parent = module.base_model_name if module.base_model_name in base_names else base_names[0]
    return {"root": module.path if shows_paths else name, "parent": parent}


async def _modalities(model: ListedModel) -> list[str]:
    if model.takes_images is None and model.service:
        engine = model.service.engine
        can_ask = "generate" in model.abilities
        model.takes_images = can_ask and await asyncio.to_thread(takes_images, engine.args, engine.load_request)
    return ["text", "image"] if model.takes_images else ["text"]


def catalog_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    async def model_card(model: ListedModel, name: str) -> dict[str, Any]:
        has_failed = model.fault or catalog.residency.has_just_failed(model)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "treadle",
            **_lineage(model, name),
            "max_model_len": model.max_model_len,
            "routes": routes_for(model.abilities),
            "input_modalities": await _modalities(model),
            "status": "failed" if has_failed else "loaded" if model.is_loaded else "unloaded",
        }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the names that a request may give as its `model`."""
        cards = [await model_card(each, name) for each in catalog.models for name in each.names()]
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{name:path}")
    async def model(
        name: Annotated[str, Path(description="This is the name of a model or an adapter.")],
    ) -> dict[str, Any]:
        """Describes one model or adapter, without loading it."""
        found = catalog.named(name) or catalog.choose(name, None)
        return await model_card(found, name or found.name)

    @router.get("/health")
    async def health() -> dict[str, str]:
        """Answers 200 while the server can take requests, and otherwise 503. It needs no key."""
        if catalog.sole_service and catalog.sole_service.llm.errored:
            raise ApiError(503, "the engine has failed")
        if catalog.state.is_draining:
            raise ApiError(503, "the server is shutting down")
        return {"status": "ok"}

    @router.get("/metrics")
    async def prometheus_metrics() -> Response:
        """Gives each model's counters, gauges and histograms, for Prometheus."""
        return Response(exposition([each.metrics for each in catalog.models]), media_type=CONTENT_TYPE_LATEST)

    return router
