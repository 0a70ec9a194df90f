"""An answer in Anthropic's form."""

from typing import Any, ClassVar

import pydantic_core

from treadle.server.answer import Item
from treadle.server.chat import ChatReply
from treadle.server.errors import ApiError
from treadle.server.fields import Json
from treadle.server.messages.request import MessagesRequest
from treadle.server.report import Report
from treadle.server.service import Service
from treadle.server.translation import Translation

# For each kind of item: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _input_of(call: Item) -> Any:
    """Of a broken call, the arguments that are complete. The SDK makes the same of its stream."""
    try:
        return pydantic_core.from_json(call.text or "{}", allow_partial=call.is_incomplete, cache_strings="keys")
    except ValueError:
        return {}


class MessagesReply(Translation):
    """An answer as one of Anthropic's messages, or as the events that build it."""

    own_names: ClassVar = {
        "stop": "stop_sequences",
        "thinking_token_budget": "thinking.budget_tokens",
        "response_format": "output_config.format",
    }

    def __init__(self, service: Service, request: MessagesRequest, report: Report) -> None:
        # The protocol requires max_tokens, so its clients send a large one whatever the model.
        super().__init__(ChatReply(service, request.translate(report), report, may_be_cut=True))

    def body(self) -> Json:
        return {
            "id": f"msg_{self.chat.id.partition('-')[2]}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(map(self._block, self.answer.items)),
            **self._stop(),
            "usage": self._usage(),
        }

    def opening_chunks(self) -> list[Json]:
        return [{"type": "message_start", "message": self.body()}]

    def item_begun(self, item: Item) -> list[Json]:
        return [{"type": "content_block_start", "index": item.index, "content_block": self._block(item)}]

    def item_grown(self, item: Item, text: str) -> list[Json]:
        kind, name = _DELTAS[item.kind]
        return [{"type": "content_block_delta", "index": item.index, "delta": {"type": kind, name: text}}]

    def item_ended(self, item: Item) -> list[Json]:
        return [{"type": "content_block_stop", "index": item.index}]

    def closing_chunks(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure_chunk(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def _block(self, item: Item) -> Json:
        if item.kind == "call":
            return {"type": "tool_use", "id": item.call_id, "name": item.tool.name, "input": _input_of(item)}
        if item.kind == "reasoning":
            return {"type": "thinking", "thinking": item.text, "signature": ""}
        return {"type": "text", "text": item.text}

    def _stop(self) -> Json:
        ending = self.ending
        sequence = None
        if not ending:
            reason = None
        elif ending.finish_reason == "length":
            has_all_it_asked_for = self.num_generated == self.engine_request.params.max_tokens
            reason = "max_tokens" if has_all_it_asked_for else "model_context_window_exceeded"
        elif self.answer.has_broken_call:
            # The protocol has no other way to say that a call is incomplete.
            reason = "max_tokens"
        elif self.answer.num_calls:
            reason = "tool_use"
        elif isinstance(ending.stop_reason, str):
            reason = "stop_sequence"
            sequence = ending.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Cached tokens count apart from the others here."""
        return {
            "input_tokens": len(self.engine_request.prompt_token_ids) - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_generated,
        }
