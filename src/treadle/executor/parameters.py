"""Matches a checkpoint's tensors with the weights that a model declares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.safetensors import StoredTensor
from treadle.config import WeightFormat
from treadle.errors import CheckpointError
from treadle.models.model import Model
from treadle.weights import BFLOAT16, Source, Weight

_TIED_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Parameter:
    """Where one checkpoint tensor goes."""

    weight: Weight
    source: Source
    first_row: int

    def check_shape(self, shape: tuple[int, ...]) -> None:
        expected = self.weight.shape_of(self.source)
        if tuple(shape) != expected:
            raise CheckpointError(f"{self.source.name} has shape {tuple(shape)}, but the model needs {expected}")

    def as_rows(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return tensor.T if self.source.transposed else tensor


def parameters_by_name(model: Model) -> dict[str, Parameter]:
    """Every name that a tensor may have, its usual one first."""
    named = {}
    for weight in model.weights:
        first_row = 0
        for source in weight.sources:
            named[source.name] = named[source.name.removeprefix(model.base_prefix)] = Parameter(
                weight, source, first_row
            )
            first_row += source.rows
    named.setdefault(_TIED_HEAD, named[model.embedding.sources[0].name])
    return named


def match_tensors(model: Model, tensors: Mapping[str, StoredTensor]) -> dict[Parameter, StoredTensor]:
    """Checks that the checkpoint has all that the model needs. What else it has is left unread."""
    named = parameters_by_name(model)
    matched: dict[Parameter, StoredTensor] = {}
    for name, parameter in named.items():
        if name in tensors:
            matched.setdefault(parameter, tensors[name])
    for parameter in named.values():
        if parameter not in matched:
            raise CheckpointError(f"the checkpoint has no tensor {parameter.source.name}")
        parameter.check_shape(matched[parameter].shape)
    return matched


def stored_format(matched: Mapping[Parameter, StoredTensor]) -> WeightFormat:
    """The narrowest format that holds the checkpoint's matrices as they are."""
    dtypes = {tensor.dtype for parameter, tensor in matched.items() if parameter.weight.inputs}
    return "bf16" if dtypes == {"BF16"} else "f16" if dtypes == {"F16"} else "f32"


def slices_of(parameter: Parameter, tensor: StoredTensor, max_values: int = 1 << 24) -> list[slice]:
    """Runs of rows that are mapped and packed in turn, so that a large tensor is never resident whole."""
    step = max(1, max_values * parameter.source.rows // math.prod(tensor.shape))
    return [slice(first, first + step) for first in range(0, parameter.source.rows, step)]


def to_numpy(name: str, tensor: Any) -> NDArray[Any]:
    """Takes a NumPy array or a torch tensor, without importing torch."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().float().numpy()
    array = np.asarray(tensor)
    if array.dtype.name == "bfloat16":
        return array.view(BFLOAT16)
    if array.dtype.kind != "f":
        raise CheckpointError(f"{name} must hold floating-point numbers, not {array.dtype}")
    return array
