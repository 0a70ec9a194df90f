"""Gives each route the service of its request's model, which stays in memory until the reply has been sent."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.catalog.abilities import Ability
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.listed import ListedModel
from treadle.server.errors import ApiError
from treadle.server.exchange import first_of
from treadle.server.large_bodies import stepping_aside
from treadle.server.report import CLIENT_LEFT
from treadle.server.service import Service

_CATALOG = "treadle.catalog"
_HELD = "treadle.leases"


class Leases:
    """ASGI middleware. A dependency alone would not do, since some releases of FastAPI end it before the reply."""

    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self._app = app
        self._catalog = catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_CATALOG] = self._catalog
        with contextlib.ExitStack() as scope[_HELD]:
            await self._app(scope, receive, send)


async def lease(model: ListedModel, http: Request) -> Service:
    catalog: Catalog = http.scope[_CATALOG]
    residency = catalog.residency
    if service := residency.lease_now(model):
        http.scope[_HELD].callback(residency.release, model)
        return service
    limit = model.settings.max_pending_requests
    if residency.num_waiting(model) >= limit:
        raise ApiError(429, f"the queue is full, at {limit} requests", headers={"Retry-After": "1"})
    services: list[Service] = []

    async def until_leased() -> None:
        services.append(await residency.lease(model))
        http.scope[_HELD].callback(residency.release, model)

    async def until_disconnect() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        raise ApiError(CLIENT_LEFT, "the client has left")

    # Other models' large requests need not wait for this load.
    async with stepping_aside(http.scope):
        await first_of(until_leased(), until_disconnect())
    return services[0]


async def _fields_of(http: Request) -> Mapping[str, Any]:
    """FastAPI has parsed the body by now, but has not checked it."""
    if http.method == "GET":
        return http.query_params
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := await http.json(), dict):
            return body
    return {}


def _service_that(ability: Ability | None, is_chat: bool = False) -> Callable[[Request], Awaitable[Service]]:
    async def dependency(http: Request) -> Service:
        catalog: Catalog = http.scope[_CATALOG]
        fields = await _fields_of(http)
        name = fields["model"] if isinstance(fields.get("model"), str) else None
        history = [fields.get("messages"), fields.get("input")] if is_chat else None
        service = await lease(catalog.choose(name, ability, history), http)
        # This comes before any complaint about the request's fields.
        if ability == "generate":
            service.engine.front_end.require_generation()
        return service

    return dependency


# A route's parameter of one of these types gets the service.
AnyService = Annotated[Service, Depends(_service_that(None))]
GeneratingService = Annotated[Service, Depends(_service_that("generate"))]
ChatService = Annotated[Service, Depends(_service_that("generate", is_chat=True))]
EmbeddingService = Annotated[Service, Depends(_service_that("embed"))]
ScoringService = Annotated[Service, Depends(_service_that("score"))]
ClassifyingService = Annotated[Service, Depends(_service_that("classify"))]
