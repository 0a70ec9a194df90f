"""Holds a model's weights in the kernels' packed layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu import _native
from treadle.config import WeightFormat
from treadle.ops import Floats
from treadle.weights import BFLOAT16, Weight

_HALF_FORMATS = {np.dtype(np.float16): _native.Format.f16, BFLOAT16: _native.Format.bf16}


def _layout(weight: Weight, model_format: WeightFormat) -> tuple[_native.Format, int, int, bool]:
    return _native.Format[weight.format_in(model_format)], weight.outputs, weight.inputs or 1, weight.gated


def packed_bytes(weights: Sequence[Weight], model_format: WeightFormat) -> int:
    return sum(_native.Matrix.bytes_for(*_layout(weight, model_format)) for weight in weights if weight.inputs)


class PackedWeights:
    def __init__(self, device: _native.Device, weights: Sequence[Weight], model_format: WeightFormat) -> None:
        self._device = device
        self.num_bytes = packed_bytes(weights, model_format)
        arena = _native.Arena(self.num_bytes)
        self.matrices = {each: _native.Matrix(arena, *_layout(each, model_format)) for each in weights if each.inputs}
        self.vectors = {each: _native.Vector(each.outputs, each.gated) for each in weights if not each.inputs}

    def write(self, weight: Weight, first_row: int, values: NDArray[Any]) -> None:
        if weight in self.vectors:
            if values.dtype == BFLOAT16:
                values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            self.vectors[weight].write(first_row, np.ascontiguousarray(values, np.float32))
        elif values.dtype in _HALF_FORMATS:
            self.matrices[weight].pack(self._device, first_row, values.view(np.uint16), _HALF_FORMATS[values.dtype])
        else:
            self.matrices[weight].pack(self._device, first_row, np.asarray(values, np.float32), _native.Format.f32)

    def read(self, weight: Weight) -> Floats:
        return self.vectors[weight].read() if weight in self.vectors else self.matrices[weight].unpack(self._device)
