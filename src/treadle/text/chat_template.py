"""Renders a conversation with a model's Jinja template, byte for byte as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from treadle.errors import InvalidRequestError
from treadle.text.image_parts import image_in

Message = Mapping[str, Any]

# Marks the end of a message that the model is to continue. It ends in a space to show whether the template trims.
_END_MARK = "TREADLE_CONTINUES_HERE "


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(source)


def _text_in(part: Any) -> str | None:
    match part:
        # The other protocols have types such as input_text.
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    return None


def is_text_part(part: Any) -> bool:
    return _text_in(part) is not None


def text_of(content: Any, parameter: str = "messages") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"content in {parameter} must be a string or a list of text parts", parameter)
    texts = []
    for part in content:
        text = _text_in(part)
        if text is None:
            kind = part.get("type") if isinstance(part, Mapping) else None
            raise InvalidRequestError(
                f"{parameter} may have only content parts of type 'text', with a text, and one is {str(kind)[:40]!r}",
                parameter,
            )
        texts.append(text)
    return "\n".join(texts)


class ArgumentsText(str):
    """A call's arguments that the template is to get as this very text, and not parsed."""


class Parts(list[dict[str, str]]):
    """A message's content that the template is to get as parts, and not as one text."""

    def __str__(self) -> NoReturn:
        _raise_exception("it takes only text, and has no place for an image")


def _as_parts(content: Any) -> Parts:
    return Parts({"type": "image"} if image_in(part) else {"type": "text", "text": text_of([part])} for part in content)


def _has_image(message: Any) -> bool:
    match message:
        case {"content": [*parts]}:
            return any(map(image_in, parts))
    return False


def _with_parsed_arguments(call: Any) -> Any:
    """Clients replay a call's arguments as a JSON string, and templates would encode that again."""
    match call:
        case {"function": {"arguments": str(arguments)} as function} if not isinstance(arguments, ArgumentsText):
            try:
                return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError):
                raise InvalidRequestError("a tool call's arguments are not valid JSON", "messages") from None
    return call


def check_conversation(conversation: Any) -> None:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InvalidRequestError("messages must be a list of at least one message", "messages")


def check_message(message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError("each message must be an object with a role", "messages")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidRequestError(f"a message of the role {message['role'][:40]!r} has no content", "messages")


def _normalise(message: Any, has_images: bool) -> dict[str, Any]:
    check_message(message)
    content = message.get("content")
    keeps_parts = isinstance(content, Parts) or (has_images and isinstance(content, list | tuple) and bool(content))
    normal = {**message, "content": _as_parts(content) if keeps_parts else text_of(content)}
    if isinstance(calls := normal.pop("tool_calls", None), list) and calls:
        normal["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return normal


def _with_end_mark(content: str | Parts) -> str | Parts:
    if isinstance(content, str):
        return content + _END_MARK
    text = content.pop()["text"] if content[-1]["type"] == "text" else ""
    return Parts([*content, {"type": "text", "text": text + _END_MARK}])


def render_chat(source: str, conversation: Sequence[Message], continue_final_message: bool, variables: Message) -> str:
    check_conversation(conversation)
    has_images = any(map(_has_image, conversation))
    messages = [_normalise(message, has_images) for message in conversation]
    if continue_final_message:
        if variables.get("add_generation_prompt"):
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt=False", "continue_final_message"
            )
        messages[-1]["content"] = _with_end_mark(messages[-1]["content"])
    try:
        text = _compile(source).render({**variables, "messages": messages})
    except jinja2.TemplateSyntaxError as error:
        raise InvalidRequestError(f"the chat template is broken at line {error.lineno}: {error}", "messages") from None
    # A template is a program, and fails on unexpected messages in any way that Python can.
    except Exception as error:
        raise InvalidRequestError(f"the chat template refused the messages: {error}", "messages") from None
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(_END_MARK.strip())
    if not found:
        raise InvalidRequestError("the chat template drops the message to be continued", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
