"""The routes through which clients such as lm-eval use the server's tokenizer."""

from typing import Any

from fastapi import APIRouter

from treadle.errors import InvalidRequestError
from treadle.server.protocol import DetokenizeRequest, TokenizeRequest
from treadle.server.service import Service


def tokenizer_routes(service: Service) -> APIRouter:
    router, engine, tokenizer = APIRouter(), service.engine, service.engine.get_tokenizer()

    @router.post("/tokenize", response_model=None)
    def tokenize(request: TokenizeRequest) -> dict[str, Any]:
        """The ids of a text, or of a conversation as the chat route would render it."""
        service.check_model(request.model)
        if request.messages is not None and request.prompt is None:
            tokens = service.chat_prompt(request.messages, request)["prompt_token_ids"]
        elif request.prompt is not None and request.messages is None:
            encoding = engine.processor(request.prompt, add_special_tokens=request.add_special_tokens is not False)
            tokens = encoding["input_ids"]
        else:
            raise InvalidRequestError("give either prompt or messages", "prompt")
        pieces = tokenizer.convert_ids_to_tokens(tokens) if request.return_token_strs else None
        return {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": pieces}

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> dict[str, str]:
        """The text of some ids, special tokens included."""
        service.check_model(request.model)
        engine._engine.model.check_ids("tokens", request.tokens)
        return {"prompt": tokenizer.decode(request.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """The special tokens and the chat template."""
        template = service.settings.chat_template or tokenizer.chat_template
        return {**tokenizer.special_tokens_map, "chat_template": template, "model_max_length": engine.max_model_len}

    return router
