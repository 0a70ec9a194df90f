"""The input of a bulk or batch run: JSON Lines, with a request on each."""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from treadle.errors import ConfigError, InvalidRequestError

# What `surrogateescape` makes of a byte that is not UTF-8, or the NUL that UTF-16 has beside each ASCII character.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


class Line(NamedTuple):
    """One request of the input file."""

    number: int
    text: str

    def checked_text(self) -> str:
        if _NOT_UTF8.search(self.text):
            raise InvalidRequestError(f"the line {_why_not_text(self.text)}")
        # A BOM is left where two files were joined.
        return self.text.removeprefix("\ufeff").lstrip()

    def value(self) -> Any:
        text = self.checked_text()
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the line is not valid JSON: {str(error).replace('line 1 ', '')}") from None

    def parse(self) -> dict[str, Any]:
        """Its fields, without those that are null."""
        fields = self.value()
        if not isinstance(fields, dict):
            raise InvalidRequestError("the line is not a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


def open_lines(source: Path | int) -> TextIO:
    """Takes a path, or a descriptor, which stays open. A byte that is not UTF-8 fails its own line only."""
    return open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=isinstance(source, Path))


def lines_of(file: TextIO) -> Iterator[Line]:
    """Those that are not blank."""
    return (Line(number, line.strip()) for number, line in enumerate(file, 1) if line.removeprefix("\ufeff").strip())


def read_lines(path: Path) -> Iterator[Line]:
    with open_lines(path) as file:
        yield from lines_of(file)


def check_is_utf8(name: str, first_line: str) -> None:
    if _NOT_UTF8.search(first_line):
        raise ConfigError(f"{name} {_why_not_text(first_line)}; save it as UTF-8 text")


def _why_not_text(line: str) -> str:
    return "is not UTF-8, or has a stray NUL" if "\0" in line else "is not UTF-8"


def check_is_json_lines(path: Path) -> None:
    """Refuses, with one message, a file of which every line would fail for the same reason."""
    if not path.is_file():
        raise ConfigError(f"--input {path} is not a file")
    first = next((line.text for line in read_lines(path)), "")
    check_is_utf8(str(path), first)
    # The last line has to agree, or the first is only a bad line.
    if first.startswith("[") and _last_line(path).endswith("]"):
        raise ConfigError(f"{path} is a JSON array, not JSON Lines; `jq -c '.[]'` puts each request on its own line")
    if first == "{" and _last_line(path) == "}":
        raise ConfigError(f"{path} is indented JSON, not JSON Lines; `jq -c .` puts each request on its own line")


def _last_line(path: Path) -> str:
    return deque(read_lines(path), maxlen=1).pop().text
