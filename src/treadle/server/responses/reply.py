"""An answer as a response."""

import itertools
import secrets
import time
from typing import Any, ClassVar

from treadle.request import Request
from treadle.server.answer import Item
from treadle.server.chat import ChatReply
from treadle.server.errors import ApiError, under_names
from treadle.server.fields import Json
from treadle.server.report import Report
from treadle.server.responses.request import ResponsesRequest
from treadle.server.responses.store import ResponseStore
from treadle.server.responses.truncation import truncated
from treadle.server.service import Service
from treadle.server.translation import Translation

# The fields of a request that its response repeats.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "temperature", "top_p"}
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


def _names_of(item: Item) -> tuple[str, str]:
    """What the events about an item's text are called, and the field that holds all of that text."""
    if item.kind != "call":
        return ("output_text" if item.kind == "content" else "reasoning_text"), "text"
    return ("custom_tool_call_input", "input") if item.tool.is_custom else ("function_call_arguments", "arguments")


def _id_of(item: Item) -> str:
    return f"{_ID_PREFIXES[item.kind]}_{item.id}"


class ResponsesReply(Translation):
    """An answer as one of OpenAI's responses, or as the events that build it."""

    own_names: ClassVar = {"max_tokens": "max_output_tokens", "messages": "input", "response_format": "text.format"}

    def __init__(self, service: Service, request: ResponsesRequest, report: Report, store: ResponseStore) -> None:
        self._input_items = request.input_items(store)
        chat = request.translate(self._input_items, report)
        super().__init__(ChatReply(service, chat, report))
        self._request = request
        self._store = store
        # Whoever knows it can read the conversation.
        self._id = f"resp_{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._event_numbers = itertools.count()

    def prepare(self) -> list[Request]:
        if self._request.truncation == "auto":
            with under_names(self.own_names):
                self.chat.request = truncated(self.service, self.chat.request, self.chat.input)
        return super().prepare()

    def body(self) -> Json:
        request = self._request
        return {
            **request.model_dump(include=_ECHOED),
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "error": None,
            "output": [self._item(item, is_done=True) for item in self.answer.items],
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": request.store is not False,
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools or [],
            "text": {"format": request.text.format or {"type": "text"}},
            "truncation": request.truncation or "disabled",
            "usage": self._usage() if self.ending else None,
        }

    def final_body(self) -> Json:
        return self._saved(self.body())

    def opening_chunks(self) -> list[Json]:
        return [self._event(name, response=self.body()) for name in ("created", "in_progress")]

    def item_begun(self, item: Item) -> list[Json]:
        events = [self._event("output_item.added", output_index=item.index, item=self._item(item, is_done=False))]
        if item.kind != "call":
            events.append(self._about(item, "content_part.added", part=self._part(item)))
        return events

    def item_grown(self, item: Item, text: str) -> list[Json]:
        event, _ = _names_of(item)
        return [self._about(item, f"{event}.delta", delta=text, logprobs=[])]

    def item_ended(self, item: Item) -> list[Json]:
        # Agents run a call as soon as it is done, and half of a free text looks no different from a whole one.
        if item.is_incomplete and item.tool.is_custom:
            return []
        event, field = _names_of(item)
        others: Json = {"name": item.tool.name} if item.kind == "call" else {"logprobs": []}
        events = [self._about(item, f"{event}.done", **{field: item.text}, **others)]
        if item.kind != "call":
            events.append(self._about(item, "content_part.done", part=self._part(item)))
        return [*events, self._event("output_item.done", output_index=item.index, item=self._item(item, is_done=True))]

    def closing_chunks(self) -> list[Json]:
        body = self._saved(self.body())
        return [self._event(body["status"], response=body)]

    def failure_chunk(self, error: ApiError) -> Json:
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self.body() | {"status": "failed", "error": failure})

    @property
    def _status(self) -> str:
        if not self.ending:
            return "in_progress"
        return "incomplete" if self.ending.finish_reason == "length" or self.answer.has_broken_call else "completed"

    def _saved(self, body: Json) -> Json:
        if body["store"]:
            self._store.save(body, self._input_items)
        return body

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._event_numbers), **fields}

    def _about(self, item: Item, event: str, /, **fields: Any) -> Json:
        return self._event(event, item_id=_id_of(item), output_index=item.index, content_index=0, **fields)

    def _part(self, item: Item) -> Json:
        part_type, _ = _names_of(item)
        return {"type": part_type, "text": item.text} | ({"annotations": []} if item.kind == "content" else {})

    def _item(self, item: Item, is_done: bool) -> Json:
        status = "incomplete" if item.is_incomplete else "completed"
        common = {"id": _id_of(item), "status": status if is_done else "in_progress"}
        if item.kind == "call":
            return common | self._call(item)
        own = (
            {"type": "message", "role": "assistant"} if item.kind == "content" else {"type": "reasoning", "summary": []}
        )
        return {**common, **own, "content": [self._part(item)] if is_done else []}

    def _call(self, item: Item) -> Json:
        tool = item.tool
        _, field = _names_of(item)
        kind = "custom_tool_call" if tool.is_custom else "function_call"
        call = {"type": kind, "call_id": item.call_id, "name": tool.name, field: item.text}
        return call | {"namespace": tool.namespace} if tool.namespace else call

    def _usage(self) -> Json:
        prompt = len(self.engine_request.prompt_token_ids)
        reasoning = "".join(item.text for item in self.answer.items if item.kind == "reasoning")
        reasoning_tokens = len(self.service.engine.get_tokenizer().encode(reasoning, add_special_tokens=False))
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.num_generated,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, self.num_generated)},
            "total_tokens": prompt + self.num_generated,
        }
