"""The input of `treadle embed`: a text on each line, or JSON Lines."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from treadle.cli.request_file import Line, check_is_utf8, lines_of, open_lines, read_lines
from treadle.errors import ConfigError, InvalidRequestError

logger = logging.getLogger("treadle")

InputFormat = Literal["text", "jsonl"]

PIPE = Path("-")
# Of each, the first that a line has is used.
_TEXT_FIELDS = ("text", "input")
_ID_FIELDS = ("id", "_id", "custom_id")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
# Prose may well start with a quotation mark, with "[1]" or with "{{", but not like this.
_START_OF_JSON = re.compile(r'[\[{]\s*("|$)|\[\s*{')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


class Text(NamedTuple):
    """One input, which has one row of the output."""

    # What a message calls it, such as "line 7".
    place: str
    id: Any
    content: str
    # Why it cannot be read, if it cannot.
    problem: str | None = None


class Texts(NamedTuple):
    """All inputs. They are read as they are asked for."""

    items: Iterable[Text]
    # Of a pipe it is unknown.
    total: int | None


def given_texts(contents: list[str]) -> Texts:
    return Texts([Text(f"text {row + 1}", row, content) for row, content in enumerate(contents)], len(contents))


@contextlib.contextmanager
def open_texts(path: Path, input_format: InputFormat | None) -> Iterator[Texts]:
    """Refuses, with one message, an input of which every line would fail or be misread."""
    if path != PIPE and (path.is_dir() or not path.exists()):
        raise ConfigError(f"--input {path} is not a file")
    name = "standard input" if path == PIPE else str(path)
    with open_lines(sys.stdin.fileno() if path == PIPE else path) as file:
        lines = lines_of(file)
        first = list(itertools.islice(lines, 1))
        start = first[0].text if first else ""
        check_is_utf8(name, start)
        is_json = (input_format or _format_of(path, start)) == "jsonl"
        if is_json and start.startswith("["):
            raise ConfigError(f"{name} is a JSON array, not JSON Lines; `jq -c '.[]'` puts each text on its own line")
        if is_json and start == "{":
            raise ConfigError(f"{name} is indented JSON, not JSON Lines; `jq -c .` puts each text on its own line")
        total = sum(1 for _ in read_lines(path)) if path != PIPE and path.is_file() else None
        yield Texts(_with_ids(_read(line, is_json) for line in itertools.chain(first, lines)), total)


def _format_of(path: Path, first_line: str) -> InputFormat:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise ConfigError(
            f"{path} is a table, whose header and other columns would be embedded too; save its texts as JSON Lines,"
            " or give --input-format text to embed each line whole"
        )
    if suffix in _JSON_SUFFIXES or _START_OF_JSON.match(first_line):
        return "jsonl"
    # It may be what jq writes into a pipe, or a line of dialogue.
    if suffix != ".txt" and _JSON_STRING.fullmatch(first_line):
        logger.warning("lines are embedded with their quotes and escapes; for JSON strings, give --input-format jsonl")
    return "text"


def _with_ids(texts: Iterable[Text]) -> Iterator[Text]:
    """A text without an id gets its row, and not its line's number, which blank lines would change."""
    first_places: dict[bool, str] = {}
    for row, text in enumerate(texts):
        has_id = text.id is not None
        if not text.problem and has_id not in first_places:
            first_places[has_id] = text.place
            if len(first_places) == 2:
                message = "%s has an id and %s has none; a text without one gets its row, which may be another's id"
                logger.warning(message, first_places[True], first_places[False])
        yield text if has_id else text._replace(id=row)


def _read(line: Line, is_json: bool) -> Text:
    place = f"line {line.number}"
    try:
        value = line.value() if is_json else line.checked_text()
        if isinstance(value, str):
            return Text(place, None, value)
        if not isinstance(value, dict):
            raise InvalidRequestError("the line is neither a JSON string nor an object")
        content = _first_of(value, _TEXT_FIELDS)
        if not isinstance(content, str):
            raise InvalidRequestError(f"the line needs a string as text or input, and has {value!r:.99}")
        text_id = _first_of(value, _ID_FIELDS)
        if text_id is not None and type(text_id) not in (str, int):
            raise InvalidRequestError(f"the id must be a string or an integer, not {text_id!r:.99}")
        return Text(place, text_id, content)
    except InvalidRequestError as error:
        return Text(place, None, "", str(error))


def _first_of(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
