"""Rows of weights as codes with scales, which is what AWQ, GPTQ, compressed-tensors and FP8 all come down to."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# The last two are 8-bit floats, named for their bits of exponent and of mantissa.
CodeType = Literal["uint4", "uint8", "int8", "e4m3", "e5m2"]
FLOAT_CODES = ("e4m3", "e5m2")
# So many rows are worked on at once, which then stay in the CPU's cache.
_BAND = 32


@dataclass(frozen=True, kw_only=True)
class ScaledCodes:
    """A weight is (code - zero) * scale, with the zero point and the scale of its group."""

    code_type: CodeType
    # Of whole rows, even if only some `columns` count. Two 4-bit codes share a byte, the earlier in its low half.
    codes: NDArray[np.uint8]
    # Both are [row, group].
    scales: NDArray[np.float32]
    zeros: NDArray[np.float32]
    inputs: int
    # A row's last group may be shorter.
    group_size: int
    # Under an activation order, the group of each input. Otherwise a group's inputs are neighbours.
    groups: NDArray[np.int32] | None = None
    columns: slice | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> Self:
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def cut(self, columns: slice) -> Self:
        return replace(self, columns=columns)

    def numbers(self) -> NDArray[Any]:
        """What each code stands for, before its zero point and its scale."""
        return decode(self.codes, self.code_type)[:, : self.inputs]

    def to_floats(self) -> NDArray[np.float32]:
        floats = np.empty((len(self), self.inputs), np.float32)
        # Damaged scales give NaN, which shows in the model's output without a warning here.
        with np.errstate(all="ignore"):
            for start in range(0, len(self), _BAND):
                band = slice(start, start + _BAND)
                _dequantise(self[band], floats[band])
        return floats[:, self.columns or slice(None)]


def _dequantise(rows: ScaledCodes, floats: NDArray[np.float32]) -> None:
    floats[:] = rows.numbers()
    if rows.groups is None and rows.inputs % rows.group_size == 0:
        floats = floats.reshape(len(rows), -1, rows.group_size)
        zeros, scales = rows.zeros[..., None], rows.scales[..., None]
    else:
        groups = np.arange(rows.inputs) // rows.group_size if rows.groups is None else rows.groups
        zeros, scales = rows.zeros.take(groups, axis=1), rows.scales.take(groups, axis=1)
    if rows.zeros.any():
        floats -= zeros
    floats *= scales


def decode(codes: NDArray[np.uint8], code_type: CodeType) -> NDArray[Any]:
    if code_type in FLOAT_CODES:
        return _float_values(code_type).take(codes)
    if code_type == "uint4":
        # Each byte is widened to two, and its high half moves to the second.
        wide = codes.astype(np.uint16, order="C")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return codes.view(code_type)


def pair_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Puts 4-bit codes, which have a byte each, two to a byte."""
    if codes.shape[1] % 2:
        codes = np.pad(codes, [(0, 0), (0, 1)])
    wide = np.ascontiguousarray(codes).view(np.uint16)
    return (wide | wide >> 4).astype(np.uint8)


def transposed(words: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy."""
    result = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), _BAND):
        result[:, start : start + _BAND] = words[start : start + _BAND].T
    return result


@cache
def _float_values(code_type: CodeType) -> NDArray[np.float32]:
    """By code."""
    codes = np.arange(256, dtype=np.uint16)
    if code_type == "e5m2":
        # It is the upper half of a float16.
        return (codes << 8).view(np.float16).astype(np.float32)
    # In a float16 the exponent has one more bit, and its bias is greater by 8. There are no infinities, and one NaN.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * np.float32(2**8)
    values[codes & 0x7F == 0x7F] = np.nan
    return values
