"""A long array of strings, left as GGUF stores it. Making an object of each would take most of a model's start."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from mmap import mmap
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# Each string follows its length.
_LENGTH = struct.Struct("<Q")
# How many strings are found at a time, and more bytes than those have on average.
_BATCH = 4096
_USUAL_BYTES = 32


def _walked_ends(data: mmap | bytes, start: int, count: int) -> NDArray[np.int64]:
    """Where each string ends, counted from `start`."""
    ends, end = [], start
    for _ in range(count):
        end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise ValueError("a string runs past the end of the file")
        ends.append(end - start)
    return np.array(ends, np.int64)


def _guessed_ends(data: bytes, count: int) -> NDArray[np.int64] | None:
    """The same for up to `count` strings, several times faster. None if the guess turns out wrong.

    The guess is that each byte with a zero after it begins a length, unless it is zero itself.
    """
    if len(data) < _LENGTH.size:
        return None
    # The length that would begin at each byte.
    lengths = np.ndarray((len(data) - _LENGTH.size + 1,), "<u8", data, strides=(1,))
    is_zero = np.frombuffer(data, np.uint8, len(lengths) + 1) == 0
    starts = np.flatnonzero(is_zero[1:] > is_zero[:-1])[: count + 1]
    if len(starts) < 2 or starts[0] != 0:
        return None
    gaps = (np.diff(starts) - _LENGTH.size).astype(np.uint64)
    is_right = (lengths[starts[:-1]] == gaps) & (gaps < len(data))
    return starts[1:].astype(np.int64) if is_right.all() else None


class Strings(Sequence[str]):
    """Decodes a string when it is asked for."""

    def __init__(self, data: bytes, bounds: "array[int]") -> None:
        """`bounds` says where in `data` each string's length lies, and then where the last string ends."""
        self.data = data
        self._bounds = bounds
        self._indices = range(len(bounds) - 1)

    @classmethod
    def read(cls, data: mmap | bytes, start: int, count: int, max_end: int) -> Self:
        """Raises ValueError or struct.error if the strings do not end within `data` and by `max_end`."""
        bounds = array("q", [0])
        while (num_left := count + 1 - len(bounds)) > 0:
            at, wanted = start + bounds[-1], min(num_left, _BATCH)
            ends = _guessed_ends(data[at : at + wanted * _USUAL_BYTES], wanted) if wanted > 1 else None
            if ends is None:
                ends = _walked_ends(data, at, wanted)
            bounds.frombytes((bounds[-1] + ends).tobytes())
            if start + bounds[-1] > max_end:
                raise ValueError(f"a string runs past the {max_end >> 20} MiB that a header may have")
        return cls(data[start : start + bounds[-1]], bounds)

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        encoded = [string.encode() for string in strings]
        data = b"".join([_LENGTH.pack(len(each)) + each for each in encoded])
        return cls.read(data, 0, len(encoded), len(data))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        index = self._indices[index]
        if type(index) is range:
            return [self[each] for each in index]
        return self.data[self._bounds[index] + _LENGTH.size : self._bounds[index + 1]].decode("utf-8", "replace")

    def __iter__(self) -> Iterator[str]:
        data, size = self.data, _LENGTH.size
        return (data[start + size : end].decode("utf-8", "replace") for start, end in pairwise(self._bounds))

    def first(self, count: int) -> "Strings":
        return self if count == len(self) else Strings(self.data[: self._bounds[count]], self._bounds[: count + 1])

    @cached_property
    def markup(self) -> dict[str, int]:
        """The first index of each string that begins with < or [, as the names of special tokens do."""
        starts = np.frombuffer(self._bounds, np.int64)[:-1] + _LENGTH.size
        initials = np.frombuffer(self.data, np.uint8).take(starts, mode="clip")
        indices = np.flatnonzero((initials == ord("<")) | (initials == ord("[")))
        return {self[index]: index for index in reversed(indices.tolist())}
