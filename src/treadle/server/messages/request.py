"""A request in Anthropic's form, and the chat request that it stands for."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from treadle.errors import InvalidRequestError
from treadle.server.errors import ApiError
from treadle.server.fields import Body, Json, Objects, Strings
from treadle.server.history import History, json_text, text_part
from treadle.server.protocol import ChatRequest
from treadle.server.report import Report
from treadle.server.settings import MAX_MESSAGES
from treadle.server.translation import TranslatedRequest

_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use")
# A block of one of these types is refused if it is incomplete. One of another type is left out and reported.
_KNOWN_BLOCKS = ("text", "thinking", "tool_result", "search_result", *_CALL_BLOCKS)
# The chat renderer decides what becomes of these.
_MEDIA_BLOCKS = ("image", "document", "image_url", "input_image", "input_audio", "file")


class Turn(Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    """This says who speaks."""
    content: str | Objects
    """This is a text, or a list of blocks of types such as `text`, `image`, `tool_use` and `tool_result`."""


class ToolChoice(Body):
    """How freely the model may use the tools."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    """With `auto` the model decides. `any` enforces a call, `tool` a call of the named tool, and `none` forbids one."""
    name: str | None = None
    """This names the tool that must be called, if `type` is `tool`."""
    disable_parallel_tool_use: bool = False
    """If true, an answer has at most one tool call."""

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    """Whether the model reasons, and for how long."""

    ignored = frozenset({"display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    """`disabled` turns reasoning off, and each of the others turns it on."""
    budget_tokens: int | None = None
    """The model's reasoning is closed after this many tokens."""


class OutputConfig(Body):
    """The effort of reasoning, and a schema for the answer."""

    effort: str | None = None
    """This tells the chat template how hard the model should reason, such as `low`, `medium` or `high`."""
    format: Json | None = None
    """This holds the answer to a schema, given as `{"type": "json_schema", "schema": ...}`."""


class MessagesRequest(TranslatedRequest):
    """A conversation to answer, in Anthropic's form."""

    ignored = TranslatedRequest.ignored | {"diagnostics", "inference_geo"}
    without_effect: ClassVar = {"context_management": ({}, {"edits": []}, _KEEP_ALL_THINKING), "thread": ()}

    messages: list[Turn] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    """This is the conversation so far. If the last message is the assistant's, the model goes on with it."""
    system: str | Objects | None = None
    """This is the system prompt, as a text or as a list of text blocks."""
    max_tokens: int | None = None
    """The answer ends after this many tokens, or when the context is full."""
    stop_sequences: Strings | None = None
    """The answer ends before the first of these strings that it writes."""
    tools: Objects | None = None
    """The model may call these tools, each with a `name` and an `input_schema`. Anthropic's own are left out."""
    tool_choice: ToolChoice = ToolChoice()
    """This says whether the model may, must or must not call a tool."""
    thinking: Thinking | None = None
    """This turns reasoning on or off. The model reasons only if this or an effort asks it to."""
    output_config: OutputConfig = OutputConfig()
    """This gives the effort of reasoning, and a schema for the answer."""
    context_management: Any = None
    """This has no effect, since the history is never edited."""
    thread: Json | None = None
    """Threads are not kept. A request that goes on from one is told to send the whole conversation."""

    def translate(self, report: Report) -> ChatRequest:
        if self.thread and self.thread.get("type") != "create":
            # At this code, Anthropic's SDK sends the whole conversation by itself.
            raise ApiError(400, "threads are not kept; send the whole conversation", "thread", code="thread_not_found")
        history = History()
        if self.system:
            history.add_message("system", self.system)
        for turn in self.messages:
            _add_turn(history, turn, report)
        last = history.messages[-1] if history.messages else {}
        return self.as_chat(
            history.messages,
            stop=self.stop_sequences,
            tools=self.tools,
            tool_choice=self.tool_choice.as_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            response_format=self.output_config.format,
            continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        )

    def _effort(self) -> str:
        """In this protocol a model reasons only if it is asked to."""
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or self.reasoning_effort or ("medium" if self.thinking else "none")


def _add_turn(history: History, turn: Turn, report: Report) -> None:
    """Tools' results are blocks of a turn here, and messages of their own to a template."""
    if isinstance(turn.content, str):
        history.add_message(turn.role, turn.content)
        return
    # A user's own parts wait, so that results stand right after their calls.
    parts: list[Json] = []
    num_before = len(history.messages)
    for block in turn.content:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                history.add_reasoning(text)
            case {"type": "redacted_thinking"}:
                # Only Anthropic can read it.
                pass
            case {"type": kind, "id": call_id, "name": str(name), "input": arguments} if kind in _CALL_BLOCKS:
                history.add_call(call_id, name, arguments)
            case {"type": str(kind), "tool_use_id": call_id} if kind.endswith("tool_result"):
                history.add_result(call_id, _result_of(block))
            case _ if part := _part_of(block):
                if turn.role == "assistant":
                    history.add_message("assistant", [part])
                else:
                    parts.append(part)
            case {"type": str(kind)} if kind not in _KNOWN_BLOCKS:
                report.ignore(f"messages.{kind}")
            case _:
                kind = str(block.get("type"))[:40]
                raise InvalidRequestError(f"messages has a block of the type {kind!r} that is incomplete", "messages")
    # A turn stays a turn even if all of it was left out.
    if parts or len(history.messages) == num_before:
        history.add_message(turn.role, parts)


def _result_of(block: Json) -> list[Json]:
    content = block.get("content") or ""
    blocks = content if isinstance(content, list) else [content]
    # The results of Anthropic's own tools have many shapes, which a model can read as JSON.
    parts = [_part_of(each) or text_part(json_text(each)) for each in blocks]
    if not block.get("is_error"):
        return parts
    if parts[0]["type"] == "text":
        return [text_part(f"Error: {parts[0]['text']}"), *parts[1:]]
    return [text_part("Error:"), *parts]


def _part_of(block: Any) -> Json | None:
    """The block as a part of a chat's content, if it is content."""
    match block:
        case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
            return text_part(text)
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _document(body, block.get("title"), block.get("context")) or dict(block)
        case {"type": "search_result", "content": body}:
            return _document(body, block.get("title"), block.get("source"))
        case {"type": kind} if kind in _MEDIA_BLOCKS:
            return dict(block)
    return None


def _document(body: Any, *headings: Any) -> Json | None:
    """None unless all of the body is text."""
    lines = [json_text(heading) for heading in headings if heading]
    for piece in body if isinstance(body, list) else [body]:
        match piece:
            case str(text) | {"type": "text", "text": str(text)}:
                lines.append(text)
            case _:
                return None
    return text_part("\n".join(lines))
