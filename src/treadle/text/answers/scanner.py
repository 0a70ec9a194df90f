"""Reads an answer as it grows, with the same result wherever its text was cut.

A format is read by a generator, written as if the whole text were there. It yields when it has to wait for more.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class Piece(NamedTuple):
    """More reasoning, more content, or one whole call with its arguments as JSON."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    name: str = ""


class Scanner:
    def __init__(self, read: Callable[["Scanner"], Reading[None]]) -> None:
        self._text, self._is_whole = "", False
        self._pieces: list[Piece] = []
        self._reading = read(self)

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        """Returns what this text settles."""
        self._text, self._is_whole = self._text + text, is_last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def give(self, piece: Piece) -> None:
        if piece.text:
            self._pieces.append(piece)

    def skip_newlines(self) -> Reading[None]:
        while not (rest := self._text.lstrip("\n")) and not self._is_whole:
            yield
        self._text = rest

    def sees(self, marker: str) -> Reading[bool]:
        """Whether the marker comes next, white space aside."""
        while len(rest := self._text.lstrip()) < len(marker) and marker.startswith(rest) and not self._is_whole:
            yield
        return rest.startswith(marker)

    def takes(self, marker: str) -> Reading[bool]:
        if found := (yield from self.sees(marker)):
            self._text = self._text.lstrip().removeprefix(marker)
        return found

    def give_until(self, kind: Literal["reasoning", "content"], *markers: str) -> Reading[str | None]:
        """Takes and returns the next marker, and leaves out the newlines before it. None is the end of the answer."""
        return self._until(markers, lambda text: self.give(Piece(kind, text)), "\n")

    def collect_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self._until(markers, parts.append, "")
        return "".join(parts), marker

    def _until(self, markers: Sequence[str], release: Callable[[str], None], dropped: str) -> Reading[str | None]:
        while True:
            text = self._text
            if found := [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]:
                start, marker = min(found)
                release(text[:start].rstrip(dropped))
                self._text = text[start + len(marker) :]
                return marker
            if self._is_whole or not markers:
                settled = text
            else:
                begun = (size for marker in markers for size in range(len(marker)) if text.endswith(marker[:size]))
                settled = text[: len(text) - max(begun)].rstrip(dropped)
            release(settled)
            self._text = text[len(settled) :]
            if self._is_whole:
                return None
            yield
