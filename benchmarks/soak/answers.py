"""Reduces a reply, whole or streamed, to what has to be equal: all but its ids, its times and its cached tokens."""

import json
from typing import Any

from pydantic_core import from_json

from benchmarks.soak.cases import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RERANK, RESPONSES, Json


def read_answer(path: str, content: bytes) -> Any:
    """Raises ValueError for a stream that ends with an error."""
    if content.startswith(b"{"):
        return _OF_BODY[path](json.loads(content))
    events = [json.loads(line[6:]) for line in content.split(b"\n") if line.startswith(b"data: {")]
    if "error" in events[-1] or events[-1].get("type") == "response.failed":
        raise ValueError(f"the stream failed: {events[-1]}")
    return _OF_EVENTS[path](events)


def _choices(chunks: list[Json]) -> dict[int, Json]:
    """A whole body reads as a stream of one chunk."""
    answers: dict[int, Json] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        answer = answers.setdefault(choice["index"], {"text": "", "logprobs": [], "calls": []})
        message = choice.get("delta") or choice.get("message") or {}
        logprobs = choice["logprobs"] or {}
        answer["text"] += choice.get("text") or message.get("content") or ""
        answer["logprobs"] += logprobs.get("content") or logprobs.get("top_logprobs", [])
        answer["ending"] = choice["finish_reason"], choice.get("stop_reason")
        for function in (call["function"] for call in message.get("tool_calls", [])):
            if "name" in function:
                answer["calls"].append([function["name"], ""])
            answer["calls"][-1][1] += function["arguments"]
    return answers


def _response(body: Json) -> Any:
    items = [
        (item.get("name"), item["arguments"] if "arguments" in item else item["content"][0]["text"], item["status"])
        for item in body["output"]
    ]
    return items, body["status"], body["usage"]["output_tokens"]


def _streamed_response(events: list[Json]) -> Any:
    items, *ending = _response(events[-1]["response"])
    deltas = [each for each in events if "delta" in each]
    texts = ["".join(each["delta"] for each in deltas if each["output_index"] == at) for at in range(len(items))]
    return [(name, text, status) for (name, _, status), text in zip(items, texts, strict=True)], *ending


def _message(body: Json) -> Any:
    blocks = [(block.get("name"), block.get("text", block.get("input"))) for block in body["content"]]
    return blocks, body["stop_reason"], body["usage"]["output_tokens"]


def _streamed_message(events: list[Json]) -> Any:
    blocks = [each["content_block"] for each in events if "content_block" in each]
    for index, block in enumerate(blocks):
        deltas = [each["delta"] for each in events if each["type"] == "content_block_delta" and each["index"] == index]
        text = "".join(each.get("text") or each["partial_json"] for each in deltas)
        # The arguments of a call that was cut off are read as far as they go, as Anthropic's SDK does.
        block |= {"text": text} if "text" in block else {"input": from_json(text or "{}", allow_partial=True)}
    ending = events[-2]
    return _message({"content": blocks, "usage": ending["usage"], **ending["delta"]})


_OF_BODY = {
    **dict.fromkeys([COMPLETIONS, CHAT], lambda body: _choices([body])),
    RESPONSES: _response,
    MESSAGES: _message,
    EMBEDDINGS: lambda body: body["data"],
    RERANK: lambda body: body["results"],
}
_OF_EVENTS = {COMPLETIONS: _choices, CHAT: _choices, RESPONSES: _streamed_response, MESSAGES: _streamed_message}
