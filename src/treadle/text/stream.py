"""A sequence's text, with the window that holds back whatever might still become a stop string."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from typing import Self

from treadle.text.detokenizer import Detokenizer


class TextStream:
    """`text` only ever grows, so its successive pieces join to the final result."""

    __slots__ = ("_detokenizer", "_held", "_include_stop", "_stops", "text")

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], include_stop: bool) -> None:
        self.text = ""
        self._held = ""
        self._detokenizer = detokenizer
        self._stops = sorted(stops)
        self._include_stop = include_stop

    def fork(self) -> Self:
        child = copy.copy(self)
        child._detokenizer = self._detokenizer.fork()
        return child

    def push(self, token_id: int, may_stop: bool) -> str | None:
        """Returns the stop string that the token completes, if any. The stream is then over."""
        piece = self._detokenizer.push(token_id)
        if not self._stops:
            self.text += piece
            return None
        window = self._held + piece
        if may_stop and (match := self._first_match(window)):
            end, start, stop = match
            self.text += window[: end if self._include_stop else start]
            self._held = ""
            return stop
        settled = next((start for start in range(len(window)) if self._begins_a_stop(window[start:])), len(window))
        self.text += window[:settled]
        self._held = window[settled:]
        return None

    def finish(self) -> None:
        self.text += self._held + self._detokenizer.flush()
        self._held = ""

    def _first_match(self, window: str) -> tuple[int, int, str] | None:
        """The one that ends first, so that it does not matter how the text was cut into tokens."""
        starts = ((window.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
