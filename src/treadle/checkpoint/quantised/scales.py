"""Reads the tensors that go with a matrix's codes: scales, zero points, and the groups of an activation order."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.quantised.method import Scheme, Shape, Stored
from treadle.checkpoint.safetensors import StoredTensor
from treadle.errors import CheckpointError
from treadle.values import DTYPES, to_floats

# A scale of one byte is a power of two, as its exponent plus this.
_EXPONENT_BIAS = 127
_SCALE_TYPES = (*DTYPES, "F8_E8M0", "U8")


def companion(stored: Stored, name: str, codes: StoredTensor) -> StoredTensor:
    if name not in stored:
        raise CheckpointError(f"the checkpoint has {codes.name}, but no {name}")
    return stored[name]


def span(tensor: StoredTensor, count: int, size: int, declared: Sequence[int | None]) -> int:
    """How many of `size` rows or inputs lie under each of `count` scales.

    Where the last scale has fewer, the shapes cannot show that, and one of the `declared` spans has to fit.
    """
    for candidate in (size, *declared, size // max(count, 1)):
        if candidate and ceil(size / candidate) == count and (candidate in declared or size % candidate == 0):
            return candidate
    raise CheckpointError(f"{tensor.name} has shape {tensor.shape}, which does not suit {size} rows or inputs")


def read_groups(stored: Stored, name: str, inputs: int, group_size: int, is_required: bool) -> NDArray[np.int32] | None:
    """The group of each input, or None if groups are runs of neighbours."""
    if not (tensor := stored.get(name)):
        if is_required and group_size < inputs:
            raise CheckpointError(f"the checkpoint's settings give it an activation order, but it has no {name}")
        return None
    tensor.require((inputs,), ["I32", "I64"])
    groups = tensor.map()
    # A writer that has no order may leave the tensor as it was made.
    if np.array_equal(groups, np.arange(inputs) // group_size) or not groups.any() or (groups == -1).all():
        return None
    if groups.min() < 0 or groups.max() >= ceil(inputs / group_size):
        raise CheckpointError(f"{tensor.name} names a group that has no scale")
    return groups.astype(np.int32)


@dataclass(frozen=True)
class Grid:
    """How scales lie over a matrix, where each is for a block of it: the whole, a row, a group or a tile."""

    block_rows: int
    group_size: int
    # The tensor's shape, with all its axes: [expert, block of rows, group].
    shape: tuple[int, int, int]

    @classmethod
    def of(cls, scales: StoredTensor, matrix: Shape, declared: list[Scheme]) -> Self:
        scales.require(scales.shape, _SCALE_TYPES)
        own_axes = scales.shape[len(matrix.stack) :]
        if scales.shape[: len(matrix.stack)] != matrix.stack or not (
            len(own_axes) == 2 or own_axes in ((), (1,), (matrix.rows,))
        ):
            raise CheckpointError(f"{scales.name} has shape {scales.shape}, which does not suit its matrix")
        num_blocks, num_groups = (*own_axes, 1, 1)[:2]
        return cls(
            block_rows=span(scales, num_blocks, matrix.rows, [each.block_rows for each in declared]),
            group_size=span(scales, num_groups, matrix.inputs, [each.group_size for each in declared]),
            shape=(prod(matrix.stack), num_blocks, num_groups),
        )

    def blocks_of(self, rows: range) -> NDArray[np.intp]:
        return np.arange(rows.start, rows.stop) // self.block_rows

    def by_row(self, whole: NDArray[Any], expert: int, rows: range) -> NDArray[Any]:
        """Picks the values of these rows, as [row, group]."""
        return whole.reshape(self.shape)[expert].take(self.blocks_of(rows), axis=0)  # type: ignore[no-any-return]

    def read_scales(self, scales: StoredTensor, expert: int, rows: range) -> NDArray[np.float32]:
        values = self.by_row(scales.map(), expert, rows)
        if scales.dtype in DTYPES:
            return to_floats(values)
        with np.errstate(over="ignore"):
            return np.ldexp(np.float32(1), values.astype(np.int32) - _EXPONENT_BIAS)
