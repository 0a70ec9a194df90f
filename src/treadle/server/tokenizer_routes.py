"""The routes through which clients such as lm-eval use the server's tokenizer."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic_core import to_json

from treadle.errors import InvalidRequestError
from treadle.frontend.chat import RenderedChat
from treadle.server.conversation import ChatInput
from treadle.server.fields import settle
from treadle.server.protocol import DetokenizeRequest, TokenizeRequest
from treadle.server.report import RequestReport
from treadle.server.served_models import find_model
from treadle.server.service import Service
from treadle.server.settings import MAX_TOKENIZE_CHARACTERS


def tokenize_chat(service: Service, chat: RenderedChat) -> list[int]:
    """The text need not fit the context: that may be what the client wants to know."""
    if len(chat.text) > MAX_TOKENIZE_CHARACTERS:
        raise InvalidRequestError(f"the messages have more than {MAX_TOKENIZE_CHARACTERS} characters", "messages")
    return service.engine.front_end.chat.tokenise(chat)


def tokenizer_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine
    tokenizer = engine.get_tokenizer()

    @router.post("/tokenize", name="tokenize")
    def tokenize_route(request: TokenizeRequest, report: RequestReport) -> Response:
        """The ids of a text, or of a conversation as the chat route would render it."""
        request = settle(request, report)
        find_model(service, request.model)
        if request.messages is not None and request.prompt is None:
            tokens = tokenize_chat(service, ChatInput(service, request, report).render(request.messages))
        elif request.prompt is not None and request.messages is None:
            encoding = engine.processor(request.prompt, add_special_tokens=request.add_special_tokens is not False)
            tokens = list(encoding["input_ids"])
        else:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        pieces = tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
        body = {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": pieces}
        # Given the body, FastAPI would go through each of its tokens on the event loop.
        return Response(to_json(body), media_type="application/json")

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest, report: RequestReport) -> dict[str, str]:
        """The text of some ids, special tokens included."""
        request = settle(request, report)
        find_model(service, request.model)
        engine.front_end.model.check_ids("tokens", request.tokens)
        return {"prompt": tokenizer.decode(request.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The special tokens and the chat template."""
        template = service.settings.chat_template or tokenizer.chat_template
        return {**tokenizer.special_tokens_map, "chat_template": template, "model_max_length": engine.max_model_len}

    return router
