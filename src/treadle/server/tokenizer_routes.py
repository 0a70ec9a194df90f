"""The routes through which clients such as lm-eval use the server's tokenizer."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.types import Scope

from treadle.api.llm_engine import LLMEngine
from treadle.errors import InvalidRequestError
from treadle.server.catalog.leases import AnyService
from treadle.server.conversation import ChatInput, carries_images
from treadle.server.fields import settle
from treadle.server.protocol import ChatOptions, DetokenizeRequest, Message, TokenizeRequest
from treadle.server.report import Report, RequestReport
from treadle.server.served_models import find_model
from treadle.server.service import Service
from treadle.server.settings import MAX_TOKENIZE_CHARACTERS

# `AnyService` reads it. It is declared for /docs.
_ModelInQuery = Annotated[
    str | None, Query(description="This names a model. The default is that of `/v1/completions`.")
]


async def tokenize_chat(
    service: Service, options: ChatOptions, messages: list[Message], report: Report, scope: Scope
) -> list[int]:
    """The prompt need not fit the context: that may be what the client wants to know."""

    def tokenize() -> list[int]:
        chat = ChatInput(service, options, report).render(messages)
        if len(chat.text) > MAX_TOKENIZE_CHARACTERS:
            raise InvalidRequestError(f"the messages have more than {MAX_TOKENIZE_CHARACTERS} characters", "messages")
        return service.engine.front_end.chat.tokenise(chat)

    return await service.state.preparer.run(tokenize, await run_in_threadpool(carries_images, messages), scope)


def _tokenize_text(engine: LLMEngine, request: TokenizeRequest, text: str) -> list[int]:
    return list(engine.processor(text, add_special_tokens=request.add_special_tokens is not False)["input_ids"])


def _reply_with(engine: LLMEngine, request: TokenizeRequest, tokens: list[int]) -> Response:
    pieces = engine.get_tokenizer().convert_ids_to_tokens(tokens) if request.return_token_strs else None
    body = {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": pieces}
    # Given the body, FastAPI would go through each of its tokens on the event loop.
    return Response(to_json(body), media_type="application/json")


def tokenizer_routes() -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize", name="tokenize")
    async def tokenize_route(
        request: TokenizeRequest, report: RequestReport, service: AnyService, http: Request
    ) -> Response:
        """Gives the ids of a text, or of a conversation as the chat route would render it, with its images' tokens."""
        request = await run_in_threadpool(settle, request, report)
        await run_in_threadpool(find_model, service, request.model)
        if request.messages is not None and request.prompt is None:
            tokens = await tokenize_chat(service, request, request.messages, report, http.scope)
        elif request.prompt is not None and request.messages is None:
            tokens = await run_in_threadpool(_tokenize_text, service.engine, request, request.prompt)
        else:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        return await run_in_threadpool(_reply_with, service.engine, request, tokens)

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest, report: RequestReport, service: AnyService) -> dict[str, str]:
        """Gives the text of some ids, special tokens included."""
        request = settle(request, report)
        find_model(service, request.model)
        service.engine.front_end.model.check_ids("tokens", request.tokens)
        return {"prompt": service.engine.get_tokenizer().decode(request.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info(service: AnyService, model: _ModelInQuery = None) -> dict[str, Any]:
        """Gives the special tokens and the chat template."""
        engine = service.engine
        tokenizer = engine.get_tokenizer()
        template = service.settings.chat_template or tokenizer.chat_template
        return {**tokenizer.special_tokens_map, "chat_template": template, "model_max_length": engine.max_model_len}

    return router
