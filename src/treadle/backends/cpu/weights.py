"""Holds a model's weights in the kernels' packed layout."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from treadle.backends.cpu import _native
from treadle.codes import ScaledCodes
from treadle.ops import Floats
from treadle.quant.blocks import input_order, to_blocks
from treadle.quant.choice import FALLBACK, Formats, Part
from treadle.quant.formats import FORMATS, KEPT_AS, MatrixFormat
from treadle.quant.input_factors import input_factors
from treadle.values import BFLOAT16, QuantisedRows, Values, to_floats
from treadle.weights import GROUP_SIZE, Weight

_HALF_FORMATS = {np.dtype(np.float16): _native.Format.f16, BFLOAT16: _native.Format.bf16}


class _MatrixShape(NamedTuple):
    """The arguments that describe a native matrix."""

    format: _native.Format
    outputs: int
    inputs: int
    gated: bool
    first_group: int


def _shape(weight: Weight, part: Part) -> _MatrixShape:
    skipped_before, _ = weight.skipped_inputs
    return _MatrixShape(
        format=_native.Format[part.format],
        outputs=part.rows // 2 if weight.gated else part.rows,
        inputs=weight.inputs or 1,
        gated=weight.gated,
        first_group=skipped_before // GROUP_SIZE,
    )


def packed_bytes(weights: Sequence[Weight], formats: Formats) -> int:
    """The memory that the matrices take. Vectors are too small to count."""
    return sum(
        _native.Matrix.bytes_for(*_shape(weight, part))
        for weight in weights
        if weight.inputs and not weight.is_mapped
        for part in formats.parts(weight)
    )


class PackedWeights:
    """The native matrices or vectors of each weight, one for each of its parts. They start as zeros."""

    def __init__(self, device: _native.Device, weights: Sequence[Weight], formats: Formats) -> None:
        self._device = device
        self._parts = {weight: formats.parts(weight) for weight in weights if not weight.is_mapped}
        self._first_rows = {
            weight: list(accumulate((part.rows for part in parts), initial=0)) for weight, parts in self._parts.items()
        }
        self.num_bytes = packed_bytes(weights, formats)
        self.arena = _native.Arena(self.num_bytes)
        self.matrices: dict[Weight, list[_native.Matrix]] = {}
        self.vectors: dict[Weight, list[_native.Vector]] = {}
        for weight, parts in self._parts.items():
            if weight.inputs:
                self.matrices[weight] = [_native.Matrix(self.arena, *_shape(weight, part)) for part in parts]
            else:
                self.vectors[weight] = [_native.Vector(weight.outputs, weight.gated) for _ in parts]

    def write(self, weight: Weight, first_row: int, values: Values) -> None:
        """The rows lie within one source and one expert."""
        index, row_in_part = self.locate(weight, first_row)
        if weight in self.vectors:
            # A file may hold floats at any offset, as GPT-2's does.
            floats = np.require(to_floats(values), requirements=["C_CONTIGUOUS", "ALIGNED"])
            self.vectors[weight][index].write(row_in_part, floats)
            return
        matrix = self.matrices[weight][index]
        matrix_format = self._parts[weight][index].format
        if isinstance(values, ScaledCodes) and weight.has_whole_groups:
            blocks = to_blocks(values, FORMATS[matrix_format].stored_type)
            if blocks is not None and (order := input_order(values)) is not None:
                matrix.set_input_order(order)
            values = values if blocks is None else blocks
        if isinstance(values, QuantisedRows) and _can_repack(weight, values, matrix_format):
            matrix.repack(self._device, row_in_part, values.data, values.paired_nibbles)
        elif isinstance(values, np.ndarray) and values.dtype in _HALF_FORMATS:
            matrix.pack(self._device, row_in_part, values.view(np.uint16), _HALF_FORMATS[values.dtype])
        else:
            matrix.pack(self._device, row_in_part, to_floats(values), _native.Format.f32)

    def admit_floats(self, weight: Weight) -> None:
        """Converts those of a weight's matrices whose format only a checkpoint can fill. They then take more memory."""
        parts = self._parts.get(weight, [])
        for index, matrix in enumerate(self.matrices.get(weight, ())):
            if not FORMATS[parts[index].format].from_floats:
                parts[index] = parts[index]._replace(format=FALLBACK)
                shape = _shape(weight, parts[index])
                converted = _native.Matrix(_native.Arena(_native.Matrix.bytes_for(*shape)), *shape)
                converted.pack(self._device, 0, matrix.unpack(self._device), _native.Format.f32)
                matrix.replace_with(converted)

    def read(self, weight: Weight, first_row: int, count: int) -> Floats:
        index, row_in_part = self.locate(weight, first_row)
        if weight in self.vectors:
            whole_part = self.vectors[weight][index].read()
        else:
            whole_part = self.matrices[weight][index].unpack(self._device)
        return whole_part[row_in_part : row_in_part + count]

    def checksum(self) -> int:
        """Of the arena, which holds all the matrices."""
        return self.arena.checksum(self._device)

    def is_calibrated(self, weight: Weight) -> bool:
        return bool(self._calibrated_matrices(weight))

    def start_observing(self) -> None:
        """From now on, steps tell the matrices of calibrated formats how large their inputs are."""
        for weight in self.matrices:
            for matrix in self._calibrated_matrices(weight):
                matrix.start_observing()

    def scale_inputs(self) -> None:
        """Ends the observing, and gives those matrices their factors. They then have to be written again."""
        for weight in self.matrices:
            matrices = self._calibrated_matrices(weight)
            factors = [input_factors(*matrix.finish_observing()) for matrix in matrices]
            if weight.num_experts and weight.gated:
                # The experts share their input, and the first has observed it for all.
                factors = factors[:1] * len(matrices)
            for matrix, own_factors in zip(matrices, factors, strict=True):
                matrix.set_input_factors(own_factors)

    def _calibrated_matrices(self, weight: Weight) -> list[_native.Matrix]:
        parts = zip(self.matrices.get(weight, ()), self._parts.get(weight, ()), strict=False)
        return [matrix for matrix, part in parts if FORMATS[part.format].is_calibrated]

    def rows_in(self, weight: Weight, part: int) -> int:
        return self._parts[weight][part].rows

    def locate(self, weight: Weight, row: int) -> tuple[int, int]:
        """Returns the index of the part that has this row of the weight, and the row's number in that part."""
        starts = self._first_rows[weight]
        index = bisect_right(starts, row) - 1
        return index, row - starts[index]


def _can_repack(weight: Weight, values: QuantisedRows, matrix_format: MatrixFormat) -> bool:
    """Whether the matrix can take these codes and scales as they are, without a detour through floats."""
    return KEPT_AS.get(values.type_name) == matrix_format and weight.has_whole_groups
