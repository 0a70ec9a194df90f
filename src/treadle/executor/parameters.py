"""Matches a checkpoint's tensors with the weights that a model declares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.safetensors import StoredTensor
from treadle.config import WeightFormat
from treadle.errors import CheckpointError
from treadle.models.model import Stage
from treadle.weights import BFLOAT16, Source, Weight

_TIED_HEAD = "lm_head.weight"
_PIECE_VALUES = 1 << 24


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

    def pieces(self, whole: Callable[[], NDArray[Any]]) -> Iterator[tuple[int, NDArray[Any]]]:
        """What the weight keeps of a tensor, as runs of rows with their place in the weight.

        The tensor is asked for anew for each, so that a large one that is mapped is never resident whole.
        """
        place, first_input, inputs = self.first_row, self.weight.skipped_inputs[0], self.weight.inputs
        step = max(1, _PIECE_VALUES // (inputs or 1))
        for kept in self.source.kept:
            for first in kept[::step]:
                rows = self.as_rows(whole())[first : min(first + step, kept.stop)]
                yield place, rows[:, first_input : first_input + inputs] if inputs else rows
                place += len(rows)


def parameters_by_name(stage: Stage) -> dict[str, Parameter]:
    """Every name that a tensor may have, its usual one first."""
    named, model = {}, stage.model
    for weight in stage.weights:
        first_row = 0
        for source in weight.sources:
            parameter = Parameter(weight, source, first_row)
            named[source.name] = named[source.name.removeprefix(model.base_prefix)] = parameter
            first_row += source.rows
    if model.head is model.embedding and (tied := named.get(model.head.sources[0].name)):
        named.setdefault(_TIED_HEAD, tied)
    return named


def match_tensors(named: Mapping[str, Parameter], tensors: Mapping[str, StoredTensor]) -> dict[Parameter, StoredTensor]:
    """Checks that the checkpoint has all that the model needs. What else it has is left unread."""
    matched: dict[Parameter, StoredTensor] = {}
    for name, parameter in named.items():
        if name in tensors:
            matched.setdefault(parameter, tensors[name])
    for parameter in named.values():
        if parameter not in matched:
            raise CheckpointError(f"the checkpoint has no tensor {parameter.source.name}")
        parameter.check_shape(matched[parameter].shape)
    return matched


def stored_format(dtypes: set[str]) -> WeightFormat:
    """The narrowest format that holds matrices of these types as they are."""
    return "bf16" if dtypes == {"BF16"} else "f16" if dtypes == {"F16"} else "f32"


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
