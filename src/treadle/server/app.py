"""The routes."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from treadle.errors import TreadleError
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.leases import ChatService, GeneratingService, Leases
from treadle.server.catalog.routes import catalog_routes
from treadle.server.chat import ChatReply
from treadle.server.completions import CompletionReply
from treadle.server.errors import ApiError, as_api_error
from treadle.server.exchange import Exchange
from treadle.server.fields import settle
from treadle.server.guard import Guard
from treadle.server.large_bodies import LargeBodies
from treadle.server.lora.routes import lora_routes
from treadle.server.messages.reply import MessagesReply
from treadle.server.messages.request import MessagesRequest
from treadle.server.openapi.document import complete
from treadle.server.pages.chat_routes import chat_page_routes
from treadle.server.pages.docs_routes import docs_routes
from treadle.server.pooling.routes import pooling_routes
from treadle.server.protocol import ChatRequest, CompletionRequest
from treadle.server.report import IGNORED_HEADER, Reporter, RequestReport
from treadle.server.responses.routes import responses_routes
from treadle.server.served_models import find_model
from treadle.server.tokenizer_routes import tokenize_chat, tokenizer_routes
from treadle.version import __version__


def create_app(catalog: Catalog) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="Treadle", version=__version__, docs_url=None, redoc_url=None)
    settings = catalog.settings

    # Routes that read a conversation are not async, so that they run off the event loop.
    @app.post("/v1/chat/completions")
    def chat_completions(request: ChatRequest, report: RequestReport, service: ChatService) -> Response:
        """Answers a conversation, which may have images and tools."""
        return Exchange(ChatReply(service, settle(request, report), report))

    @app.post("/v1/completions")
    def completions(request: CompletionRequest, report: RequestReport, service: GeneratingService) -> Response:
        """Continues or scores one prompt or several, given as text or as ids."""
        return Exchange(CompletionReply(service, settle(request, report), report))

    app.include_router(catalog_routes(catalog))
    app.include_router(responses_routes(settings))

    @app.post("/v1/messages")
    def messages(request: MessagesRequest, report: RequestReport, service: ChatService) -> Response:
        """Answers a conversation in Anthropic's form, as the chat route would."""
        return Exchange(MessagesReply(service, settle(request, report), report))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(
        request: MessagesRequest, report: RequestReport, service: ChatService, http: Request
    ) -> dict[str, int]:
        """Counts the tokens of the prompt that such a request would have, without running the model."""
        await run_in_threadpool(find_model, service, request.model)
        chat = await run_in_threadpool(lambda: settle(request, report).translate(report))
        return {"input_tokens": len(await tokenize_chat(service, chat, chat.messages, report, http.scope))}

    app.include_router(pooling_routes())
    app.include_router(tokenizer_routes())
    if any(model.settings.allow_runtime_lora_updating for model in catalog.models):
        app.include_router(lora_routes(catalog))

    app.include_router(chat_page_routes())
    app.include_router(docs_routes())
    generate_document = app.openapi
    app.openapi = lambda: complete(generate_document(), catalog)  # type: ignore[method-assign]

    async def answer_with_error(request: Request, error: Exception) -> Response:
        return as_api_error(error).response(request.scope)

    for kind in (ApiError, TreadleError, RequestValidationError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_with_error)
    app.add_middleware(Leases, catalog=catalog)
    app.add_middleware(LargeBodies)
    app.add_middleware(
        Guard, api_key=settings.api_key, max_body_values=settings.max_body_values, held_bodies=catalog.state.held_bodies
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
