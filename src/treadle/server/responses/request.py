"""A request for a response, and the chat request that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treadle.errors import InvalidRequestError
from treadle.server.fields import Body, Json, Objects, only
from treadle.server.history import History, json_text, text_part
from treadle.server.protocol import ChatRequest
from treadle.server.report import Report
from treadle.server.responses.store import ResponseStore
from treadle.server.settings import MAX_MESSAGES
from treadle.server.tools import CUSTOM_ARGUMENT, function_name
from treadle.server.translation import TranslatedRequest
from treadle.text.chat_template import text_of
from treadle.text.image_parts import image_in

# An item of one of these types is refused if it cannot be read. One of another type is left out and reported.
_NEEDED_ITEMS = ("message", "function_call", "custom_tool_call", "agent_message", "configuration_update")
# Items that offer more tools.
_TOOL_ITEMS = ("additional_tools", "tool_search_output")
_BOOKKEEPING = ("type", "id", "call_id", "status")


class Reasoning(Body):
    """The effort of reasoning."""

    ignored = frozenset({"generate_summary", "summary"})

    effort: str | None = None
    """This tells the chat template how hard the model should reason. `none` turns reasoning off."""


class Text(Body):
    """The format of the answer."""

    without_effect: ClassVar = {"verbosity": ("medium",)}

    format: Json | None = None
    """This holds the answer to a form. Its `type` is `text`, `json_object`, or `json_schema` beside a `schema`."""
    verbosity: Any = None
    """This has no effect."""


class ResponsesRequest(TranslatedRequest):
    """A conversation to answer, as a list of items."""

    ignored = TranslatedRequest.ignored - {"metadata", "store"} | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
    }
    without_effect: ClassVar = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
    }

    input: str | Annotated[Objects, Field(max_length=MAX_MESSAGES)] = Field(default_factory=list)
    """This is the user's text, or the conversation as a list of items: messages, tool calls and their outputs."""
    instructions: str | None = None
    """This is put before the conversation as a system message. A later response does not inherit it."""
    max_output_tokens: int | None = None
    """The answer ends after this many tokens, its reasoning included."""
    tools: Objects | None = None
    """The model may call these functions, custom tools and namespaces of them. OpenAI's own tools are left out."""
    tool_choice: str | Json | None = None
    """With `auto` the model decides whether to call a tool. `none` forbids a call, and `required` enforces one.
    To enforce a call of one tool, give `{"type": "function", "name": ...}`.
    """
    parallel_tool_calls: bool | None = None
    """If false, an answer has at most one tool call."""
    reasoning: Reasoning = Reasoning()
    """This says how hard the model should reason."""
    text: Text = Text()
    """This gives the form that the answer must have."""
    metadata: Json | None = None
    """These values of your own are returned with the response. The model does not see them."""
    store: bool | None = None
    """If false, the response is not kept in memory, so it cannot be read or continued later."""
    previous_response_id: Any = None
    """The conversation goes on from the stored response that has this id."""
    truncation: Annotated[Any, only("auto", "disabled")] = None
    """With `auto`, a conversation that does not fit loses its oldest turns. With `disabled`, it is refused."""
    # Any name is taken. The literal shows the usual one in the schema.
    include: Annotated[list[Literal["reasoning.encrypted_content"] | str], Field(fail_fast=True)] | None = None
    """This has no effect, since reasoning always comes in the clear."""
    background: Any = None
    """This has no effect, since the reply always waits for the answer."""
    top_logprobs: Any = None
    """This has no effect. Chats and completions can give log-probabilities."""
    conversation: Annotated[Any, only()] = None
    """This is not supported, and is refused. Use `previous_response_id` instead."""

    def input_items(self, store: ResponseStore) -> list[Json]:
        """The whole conversation, with what it refers to taken from the store."""
        items = store.conversation(str(self.previous_response_id)) if self.previous_response_id else []
        if isinstance(self.input, str):
            return [*items, {"type": "message", "role": "user", "content": self.input}]
        referred_ids = [str(item.get("id")) for item in self.input if _is_reference(item)]
        if len(set(referred_ids)) < len(referred_ids):
            # Otherwise a small body could stand for one of any size.
            raise InvalidRequestError("input refers to the same item twice", "input")
        for item in self.input:
            if _is_reference(item):
                items.append(store.item(str(item.get("id"))))
            else:
                items.append({"type": "message"} | {name: value for name, value in item.items() if value is not None})
        return items

    def translate(self, items: list[Json], report: Report) -> ChatRequest:
        history = History()
        if self.instructions:
            history.add_message("system", self.instructions)
        tools = list(self.tools or ())
        for item in items:
            if item["type"] in _TOOL_ITEMS and isinstance(item.get("tools"), list):
                tools += item["tools"]
            _add_item(history, item, report)
        return self.as_chat(
            history.messages,
            max_tokens=self.max_output_tokens,
            tools=tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            response_format=self.text.format,
        )


def _is_reference(item: Json) -> bool:
    """A reference may leave out its type."""
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _add_item(history: History, item: Json, report: Report) -> None:
    call_id = item.get("call_id", item.get("id"))
    match item:
        case {"type": "message", "role": "assistant"}:
            history.add_message("assistant", item.get("content", []))
        case {"type": "message", "role": str(role), "content": content}:
            history.add_message(role, content)
        case {"type": "agent_message", "content": list(parts)}:
            history.add_message("user", list(map(_part_from_agent, parts)))
        case {"type": "reasoning"}:
            history.add_reasoning(text_of(item.get("content") or item.get("summary") or "", "input"))
        case {"type": "function_call", "name": str(name), "arguments": arguments}:
            history.add_call(call_id, function_name(name, item.get("namespace")), arguments)
        case {"type": "custom_tool_call", "name": str(name), "input": text}:
            history.add_call(call_id, function_name(name, item.get("namespace")), {CUSTOM_ARGUMENT: text})
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            output = item.get("output", "")
            history.add_result(call_id, output if isinstance(output, list) else _result_of(output))
        case {"type": "current_time_reminder", "current_time": str(time)}:
            history.add_message("system", f"The time is {time}.")
        case {"type": "additional_tools"}:
            pass
        case {"type": str(kind)} if kind not in _NEEDED_ITEMS:
            _add_item_of_built_in_tool(history, item, call_id, report)
        case _:
            raise InvalidRequestError(
                f"input has an item of the type {str(item['type'])[:40]!r} that is incomplete or not supported", "input"
            )


def _result_of(output: Any) -> str | list[Json]:
    return [output] if image_in(output, is_result=True) else json_text(output)


def _part_from_agent(part: Any) -> Any:
    """Codex gives its sub-agent a task in this field, which only OpenAI's own servers encrypt."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": str(text)}:
            return text_part(text)
    return part


def _add_item_of_built_in_tool(history: History, item: Json, call_id: Any, report: Report) -> None:
    """A conversation that began elsewhere may have used a web search or a shell. The model reads those as JSON."""
    kind = item["type"]
    fields = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
    if kind == "computer_call_output":
        screenshot = item.get("output")
        history.add_result(call_id, [screenshot if image_in(screenshot, is_result=True) else {"type": "input_image"}])
    elif kind.endswith("_output"):
        history.add_result(call_id, json_text(fields.get("output", fields)))
    elif kind.endswith("_call") and kind != "image_generation_call":
        output = fields.pop("output", None)
        history.add_call(call_id, kind.removesuffix("_call"), fields)
        if output is not None:
            history.add_result(call_id, json_text(output))
    else:
        report.ignore(f"input.{kind}")
