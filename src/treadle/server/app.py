"""The routes."""

import time
from importlib import resources
from typing import Any

import jinja2
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from treadle.errors import TreadleError
from treadle.server.chat import ChatReply
from treadle.server.completions import CompletionReply
from treadle.server.errors import ApiError, as_api_error
from treadle.server.exchange import Exchange
from treadle.server.fields import settle
from treadle.server.guard import Guard
from treadle.server.large_bodies import LargeBodies
from treadle.server.lora.metrics import AdapterMetrics
from treadle.server.lora.routes import lora_routes
from treadle.server.lora.served import ServedAdapter
from treadle.server.messages.reply import MessagesReply
from treadle.server.messages.request import MessagesRequest
from treadle.server.metrics import Metrics
from treadle.server.pooling.routes import pooling_routes, served_pooling_routes
from treadle.server.protocol import ChatRequest, CompletionRequest
from treadle.server.report import IGNORED_HEADER, Reporter, RequestReport
from treadle.server.responses.routes import responses_routes
from treadle.server.served_models import find_model
from treadle.server.service import Service
from treadle.server.tokenizer_routes import tokenize_chat, tokenizer_routes
from treadle.version import __version__

# The pages load nothing, and talk to this server alone.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline';"
    " connect-src 'self'; img-src data:; frame-ancestors 'none'"
}


_GENERATION_ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]


def served_routes(service: Service) -> list[str]:
    """Of the routes that run the model, those that it can answer."""
    return (_GENERATION_ROUTES if service.engine.front_end.generates else []) + served_pooling_routes(service)


def describe(service: Service) -> str:
    return f"{service.settings.model_names[0]} answers on {', '.join(served_routes(service))}"


def _lineage(service: Service, name: str, adapter: ServedAdapter | None) -> dict[str, str | None]:
    """A server that does not say where its base is from does not say that of its adapters."""
    base, base_names = service.engine.args.model, service.settings.model_names
    shows_paths = base in base_names
    if adapter is None:
        return {"root": base if shows_paths else name, "parent": None}
    module = adapter.module
    parent = module.base_model_name if module.base_model_name in base_names else base_names[0]
    return {"root": module.path if shows_paths else name, "parent": parent}


def _page(name: str) -> str:
    return (resources.files("treadle.server") / "pages" / name).read_text(encoding="utf-8")


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="Treadle", description=describe(service), version=__version__, docs_url=None, redoc_url=None)
    settings = service.settings
    started = int(time.time())
    metrics = Metrics(service.engine.core, settings.model_names[0])
    service.engine.core.observer = metrics
    if settings.has_adapters:
        metrics.registry.register(AdapterMetrics(service.engine, settings.model_names[0]))
    generating = [Depends(service.require_generation)]

    def model_card(name: str, adapter: ServedAdapter | None = None) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "treadle",
            **_lineage(service, name, adapter),
            "max_model_len": service.engine.max_model_len,
            "routes": served_routes(service),
        }

    # Routes that read a conversation are not async, so that they run off the event loop.
    @app.post("/v1/chat/completions", dependencies=generating)
    def chat_completions(request: ChatRequest, report: RequestReport) -> Response:
        """Answers a conversation."""
        return Exchange(ChatReply(service, settle(request, report), report))

    @app.post("/v1/completions", dependencies=generating)
    def completions(request: CompletionRequest, report: RequestReport) -> Response:
        """Continues or scores one prompt or several, given as text or as ids."""
        return Exchange(CompletionReply(service, settle(request, report), report))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The names that this server answers to."""
        adapters = [model_card(name, adapter) for name, adapter in service.adapters.all().items()]
        return {"object": "list", "data": [*map(model_card, settings.model_names), *adapters]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        """One of them."""
        found = find_model(service, name)
        return model_card(found.name, found.adapter)

    app.include_router(responses_routes(service))

    @app.post("/v1/messages", dependencies=generating)
    def messages(request: MessagesRequest, report: RequestReport) -> Response:
        """Anthropic's Messages."""
        return Exchange(MessagesReply(service, settle(request, report), report))

    @app.post("/v1/messages/count_tokens", dependencies=generating)
    async def count_tokens(request: MessagesRequest, report: RequestReport, http: Request) -> dict[str, int]:
        """The size of the prompt that such a request would have."""
        await run_in_threadpool(find_model, service, request.model)
        chat = await run_in_threadpool(lambda: settle(request, report).translate(report))
        return {"input_tokens": len(await tokenize_chat(service, chat, chat.messages, report, http.scope))}

    app.include_router(pooling_routes(service))
    app.include_router(tokenizer_routes(service))
    if settings.allow_runtime_lora_updating:
        app.include_router(lora_routes(service))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 while the server can take requests, and otherwise 503."""
        if service.llm.errored or service.is_draining:
            raise ApiError(503, "the engine has failed" if service.llm.errored else "the server is shutting down")
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def chat_page() -> Response:
        return HTMLResponse(_page("chat.html"), headers=_PAGE_HEADERS)

    @app.get("/docs", include_in_schema=False)
    async def docs_page() -> Response:
        return HTMLResponse(
            jinja2.Template(_page("docs.html"), autoescape=True).render(app.openapi()), headers=_PAGE_HEADERS
        )

    async def answer_with_error(request: Request, error: Exception) -> Response:
        return as_api_error(error).response(request.scope)

    for kind in (ApiError, TreadleError, RequestValidationError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_with_error)
    app.add_middleware(LargeBodies)
    app.add_middleware(
        Guard, api_key=settings.api_key, max_body_values=settings.max_body_values, held_bodies=service.held_bodies
    )
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[IGNORED_HEADER],
        )
    app.add_middleware(Reporter, is_strict=settings.strict_requests)
    return app
