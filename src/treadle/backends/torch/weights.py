"""Holds a model's weights as tensors on one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.ops import Floats
from treadle.weights import BFLOAT16, Weight

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class TensorWeights:
    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device) -> None:
        self._tensors: dict[Weight, torch.Tensor] = {}
        for weight in weights:
            shape = (weight.num_values // weight.inputs, weight.inputs) if weight.inputs else (weight.num_values,)
            self._tensors[weight] = torch.zeros(shape, dtype=dtype, device=device)
        self.num_bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def __getitem__(self, weight: Weight) -> torch.Tensor:
        return self._tensors[weight]

    def write(self, weight: Weight, first_row: int, values: NDArray[Any]) -> None:
        # A copy, since torch does not take the read-only pages of a checkpoint.
        if values.dtype == BFLOAT16:
            source = torch.from_numpy(np.array(values.view(np.int16))).view(torch.bfloat16)
        else:
            source = torch.from_numpy(np.array(values, np.float32))
        self._tensors[weight][first_row : first_row + len(source)] = source

    def read(self, weight: Weight) -> Floats:
        return self._tensors[weight].to("cpu", torch.float32, copy=True).numpy()
