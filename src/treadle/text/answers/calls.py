"""The ways in which models write tool calls. Each reader takes what stands between its format's markers."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.text.answers.scanner import Piece

# The schema of each tool's arguments, by its name.
Schemas = Mapping[str, Mapping[str, Any]]
Calls = Iterator[tuple[Any, Any]]

# Models put raw newlines in strings.
_JSON = json.JSONDecoder(strict=False)
_UNREADABLE = ValueError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError
_GEMMA_QUOTE = '<|"|>'


def _json_calls(body: str, schemas: Schemas) -> Calls:
    while body := body.lstrip(" \n\r\t;,"):
        value, end = _JSON.raw_decode(body)
        for call in value if isinstance(value, list) else [value]:
            arguments = call.get("arguments", call.get("parameters", {}))
            yield call.get("name"), _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        body = body[end:]


def _unmarked_calls(body: str, schemas: Schemas) -> Calls:
    """Only a tool's name tells these from an answer in JSON."""
    return ((name if name in schemas else None, arguments) for name, arguments in _json_calls(body, schemas))


def _mistral_calls(body: str, schemas: Schemas) -> Calls:
    if found := re.fullmatch(r"\s*([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(.*)", body, re.S):
        return iter([(found[1], _JSON.decode(found[2]))])
    return _json_calls(body, schemas)


def _xml_calls(body: str, schemas: Schemas) -> Calls:
    if not body.lstrip().startswith("<function="):
        yield from _json_calls(body, schemas)
        return
    for name, inner in _elements("function", body):
        schema = schemas.get(name, {})
        properties = schema.get("properties", {})
        yield (
            name,
            {key: _typed(text, _types_of(properties.get(key), schema)) for key, text in _elements("parameter", inner)},
        )


def _elements(tag: str, text: str) -> Iterator[tuple[str, str]]:
    """Nothing is escaped, so a closing tag counts only before the next element or the end."""
    for element in re.split(rf"(?<=</{tag}>)\s*(?=<{tag}=)", text.strip()) if text.strip() else ():
        if not (found := re.fullmatch(rf"<{tag}=([^>]+)>\n?(.*?)\n?</{tag}>", element, re.S)):
            raise ValueError(element)
        yield found[1], found[2]


def _types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Enough of a schema to tell whether it allows a string, and null."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    types |= {"null" if value is None else "string" for value in values if isinstance(value, str | None)}
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())]
    if found := re.fullmatch(r"#/([^/]+)/([^/]+)", schema.get("$ref", "")):
        options.append(root.get(found[1], {}).get(found[2]))
    return types.union(*(_types_of(option, root) for option in options))


def _typed(text: str, types: set[str]) -> Any:
    """Strings come without quotes, so only the schema tells "1" from 1."""
    if "string" not in types or ("null" in types and text in ("null", "None")):
        for read in (_JSON.decode, ast.literal_eval):
            with contextlib.suppress(*_UNREADABLE):
                return read(text.strip())
    return text


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _python_calls(body: str, schemas: Schemas) -> Calls:
    if re.match(r"\s*\[?\s*\{", body):
        yield from _json_calls(body, schemas)
        return
    parsed: Any = ast.parse(body.strip(), mode="eval").body
    for call in getattr(parsed, "elts", [parsed]):
        arguments = {each.arg: ast.literal_eval(_JsonNames().visit(each.value)) for each in call.keywords}
        yield None if call.args or None in arguments else ast.unparse(call.func), arguments


def _gemma_calls(body: str, schemas: Schemas) -> Calls:
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    with contextlib.suppress(ValueError):
        return iter([(name, _JSON.decode(brace + rest))])
    # Strings stand between marks and have no escapes, and keys are bare.
    parts = [
        json.dumps(part) if index % 2 else re.sub(r"([{,]\s*)([^\s,{}\[\]:][^,{}\[\]:]*):", r'\1"\2":', part)
        for index, part in enumerate((brace + rest).split(_GEMMA_QUOTE))
    ]
    return iter([(name, _JSON.decode("".join(parts)))])


@dataclass(frozen=True)
class CallFormat:
    opening: str
    # Without one, a call runs to the next opening or to the end.
    closing: str | None
    decode: Callable[[str, Schemas], Calls]
    # How a grammar spells calls: what follows the opening, a call with NAME and ARGUMENTS, what comes between two
    # calls, and what comes before the closing. The arguments are always JSON, since that is what a schema describes.
    head: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    separator: str = ", "
    tail: str = ""
    # An answer that starts with a brace may be a call without the opening.
    opening_is_optional: bool = False
    inner_markers: tuple[str, ...] = ()
    # Its templates refuse a turn with several calls, so a client could not send one back.
    is_single: bool = False

    def read(self, body: str, schemas: Schemas) -> list[Piece]:
        """Returns nothing unless the whole body is calls."""
        with contextlib.suppress(*_UNREADABLE):
            calls = list(self.decode(body, schemas))
            if all(isinstance(name, str) and name.encode() and isinstance(values, dict) for name, values in calls):
                return [Piece("call", _as_json(values), name) for name, values in calls]
        return []

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and its arguments as JSON."""
        before, after = self.call.split("ARGUMENTS")
        joined = self.separator.join(before.replace("NAME", name) + arguments + after for name, arguments in calls)
        return self.opening + self.head + joined + self.tail + (self.closing or "")


def _as_json(arguments: dict[str, Any]) -> str:
    # Encoding raises for half of a surrogate pair, which no client could read.
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


HERMES = CallFormat(
    "<tool_call>", "</tool_call>", _json_calls, "\n", separator="\n</tool_call>\n<tool_call>\n", tail="\n"
)
QWEN_XML = replace(HERMES, decode=_xml_calls)
LLAMA3 = CallFormat(
    "<|python_tag|>",
    None,
    _unmarked_calls,
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
    opening_is_optional=True,
    is_single=True,
)
MISTRAL = CallFormat("[TOOL_CALLS]", None, _mistral_calls, "[", tail="]", inner_markers=("[ARGS]", "[CALL_ID]"))
MISTRAL_ARGS = replace(MISTRAL, head="", call="NAME[ARGS]ARGUMENTS", separator="[TOOL_CALLS]", tail="")
LFM2 = CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _python_calls, "[", tail="]")
GEMMA4 = CallFormat(
    "<|tool_call>",
    "<tool_call|>",
    _gemma_calls,
    call="call:NAMEARGUMENTS",
    separator="<tool_call|><|tool_call>",
    inner_markers=(_GEMMA_QUOTE,),
)
