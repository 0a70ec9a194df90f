"""Checks the tensors that are to replace a model's, and holds them until all have passed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.tensors import check_shape
from treadle.checkpoint.unread import are_copies, needs_no_reading
from treadle.errors import CheckpointError
from treadle.executor.parameters import Parameter, to_numpy
from treadle.models.model import Model
from treadle.values import are_finite, to_floats

NamedTensors = Iterable[tuple[str, Any]] | Mapping[str, Any]
# Gives None for a name that the model does not have.
ParameterFinder = Callable[[str], Parameter | None]

# These hold all their tensors at once. Any other iterable may reuse one buffer, so its tensors are copied.
_CONTAINERS: tuple[type, ...] = (dict, list, tuple, type({}.items()))
# transformers holds these as one tensor for all experts, even where its checkpoints have one for each.
_STACKED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<stack>gate_up_proj|down_proj)")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_BUFFER = re.compile(r"(.*\.)?(rotary_emb\w*\.\w*inv_freq|embed_scale|embeddings\.(position|token_type)_ids)")
# Modules that a trainer's model may have beside ours: the heads of other tasks, and the encoders of images and sound.
_SPARE_HEADS = (
    *("classifier", "cls", "decoder", "head", "lm_head", "pooler", "pre_classifier", "score", "v_head"),
    *("vocab_layer_norm", "vocab_projector", "vocab_transform"),
)
_SPARE_ENCODERS = (
    *("audio_tower", "connector", "embed_audio", "embed_vision", "multi_modal_projector"),
    *("vision_model", "vision_tower", "visual"),
)


class NewTensor(NamedTuple):
    """A tensor that has passed the checks, under the name that the caller gave it."""

    name: str
    values: NDArray[Any]


def checked_tensors(
    weights: NamedTensors, find: ParameterFinder, is_spare: Callable[[str], bool]
) -> dict[Parameter, NewTensor]:
    """Checks every name, shape and value. Tensors keep their type, and those of a dictionary or list are not copied."""
    if isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
        raise CheckpointError(f"weights must be a dictionary or (name, tensor) pairs, not {type(weights).__name__}")
    must_copy = not isinstance(weights, _CONTAINERS)
    checked: dict[Parameter, NewTensor] = {}
    for name, tensor in _unstacked(_pairs(weights), find):
        parameter = find(name)
        if parameter is None:
            if is_spare(name):
                continue
            raise CheckpointError(f"the model has no tensor {name}")
        values = to_numpy(name, tensor)
        check_shape(name, values.shape, parameter.weight.shape_of(parameter.source))
        _check_values(name, values, parameter)
        earlier = checked.get(parameter)
        if earlier and earlier.name != name and not are_copies(earlier.values, values):
            raise CheckpointError(f"{earlier.name} and {name} are one tensor in this model, but their values differ")
        checked[parameter] = NewTensor(earlier.name if earlier else name, values.copy() if must_copy else values)
    return checked


def _check_values(name: str, values: NDArray[Any], parameter: Parameter) -> None:
    """A trainer that has diverged hands over NaN, with which every later request would fail."""
    may_be_infinite = parameter.weight.role == "bound"
    is_usable = not np.isnan(to_floats(values)).any() if may_be_infinite else are_finite(values)
    if not is_usable:
        raise CheckpointError(f"{name} has values that are not finite")


def _pairs(weights: NamedTensors) -> Iterator[tuple[str, Any]]:
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise CheckpointError(f"each of the weights must be a (name, tensor) pair, and one is {pair!r:.60}")
        yield pair[0], pair[1]


def _unstacked(pairs: Iterable[tuple[str, Any]], find: ParameterFinder) -> Iterator[tuple[str, Any]]:
    for name, tensor in pairs:
        found = _STACKED_EXPERTS.fullmatch(name)
        projections = _PROJECTIONS[found["stack"]] if found else ()
        first = find(f"{found['experts']}.0.{projections[0]}.weight") if found and not find(name) else None
        if not (found and first):
            yield name, tensor
            continue
        stack = to_numpy(name, tensor)
        rows, columns = first.weight.shape_of(first.source)
        check_shape(name, stack.shape, (first.weight.num_experts, len(projections) * rows, columns))
        for expert, matrix in enumerate(stack):
            for projection, part in zip(projections, np.split(matrix, len(projections)), strict=True):
                yield f"{found['experts']}.{expert}.{projection}.weight", part


class SpareNames:
    """Tells a tensor that the model has no use for from one whose name is misspelt."""

    def __init__(self, model: Model, names: Iterable[str], sees: Callable[[], bool]) -> None:
        """`names` are those that the text model takes. `sees` says whether an encoder of images takes others."""
        self._names = set(names)
        self._sees = sees
        prefixes = {"model.", *(prefix for pair in model.other_prefixes for prefix in pair)}
        self._prefixes = sorted(prefixes, key=len, reverse=True)
        self._used_modules = set(map(self._module_of, self._names))

    def __call__(self, name: str) -> bool:
        if _BUFFER.fullmatch(name) or needs_no_reading(name, self._names.__contains__):
            return True
        module = self._module_of(name)
        if module in self._used_modules:
            return False
        if module in _SPARE_HEADS:
            return name.endswith((".weight", ".bias"))
        return module in _SPARE_ENCODERS and ("audio" in module or not self._sees())

    def _module_of(self, name: str) -> str:
        prefix = next((each for each in self._prefixes if name.startswith(each)), "")
        return name.removeprefix(prefix).partition(".")[0]
