"""Holds a model's weights as tensors on one device."""

from collections.abc import Sequence

import numpy as np
import torch

from treadle.ops import Floats
from treadle.values import BFLOAT16, Values, to_floats
from treadle.weights import Weight

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class TensorWeights:
    """A tensor for each declared weight, all of one type. A mapped table has none, since it stays in its file."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device) -> None:
        self._tensors: dict[Weight, torch.Tensor] = {}
        for weight in weights:
            if weight.is_mapped:
                continue
            shape = (weight.total_rows, weight.inputs) if weight.inputs else (weight.total_rows,)
            self._tensors[weight] = torch.zeros(shape, dtype=dtype, device=device)
        self.num_bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def __getitem__(self, weight: Weight) -> torch.Tensor:
        return self._tensors[weight]

    def move_to(self, device: torch.device) -> None:
        for weight, tensor in self._tensors.items():
            self._tensors[weight] = tensor.to(device)

    def write(self, weight: Weight, first_row: int, values: Values) -> None:
        # A copy, since torch does not take the read-only pages of a checkpoint.
        if isinstance(values, np.ndarray) and values.dtype == BFLOAT16:
            source = torch.from_numpy(np.array(values.view(np.int16))).view(torch.bfloat16)
        else:
            source = torch.from_numpy(np.array(to_floats(values)))
        self._tensors[weight][first_row : first_row + len(source)] = source

    def read(self, weight: Weight, first_row: int, count: int) -> Floats:
        return self._tensors[weight][first_row : first_row + count].to("cpu", torch.float32, copy=True).numpy()
