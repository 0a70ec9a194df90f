"""Reads config.json into a family's own dataclass."""

import reprlib
from collections.abc import Mapping
from dataclasses import MISSING, fields
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from treadle.errors import CheckpointError
from treadle.ops import Activation

Config = TypeVar("Config")
# An integer that may also be zero.
Index = Annotated[int, "index"]

# Bounds on what a configuration may ask for, so that a damaged one is refused before anything is allocated.
MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024
# Well within float32.
_MIN_FLOAT = 1e-30
_MAX_FLOAT = 1e30
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_config(config_type: type[Config], hf_config: Mapping[str, Any]) -> Config:
    """Reads the fields that `config_type` declares, and checks each against its type. Numbers must be positive.

    A null counts as a missing field, unless the field's type allows None.
    """
    kinds = get_type_hints(config_type, include_extras=True)
    values = {}
    for declared in fields(config_type):  # type: ignore[arg-type]
        value = hf_config.get(declared.name)
        if declared.name in hf_config and _is_valid(value, kinds[declared.name]):
            values[declared.name] = value
        elif value is not None:
            raise CheckpointError(f"the model's configuration has an unusable {declared.name}: {reprlib.repr(value)}")
        elif declared.default is MISSING:
            raise CheckpointError(f"the model's configuration has no {declared.name}")
    return config_type(**values)


def _is_valid(value: Any, kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType):
        return any(_is_valid(value, each) for each in get_args(kind))
    if get_origin(kind) is list:
        return type(value) is list and all(_is_valid(each, *get_args(kind)) for each in value)
    if kind in (int, Index):
        least = 1 if kind is int else 0
        return type(value) is int and least <= value <= MAX_SIZE
    if kind is float:
        return type(value) in (int, float) and _MIN_FLOAT < value < _MAX_FLOAT
    return type(value) is kind


def layer_range(count: int) -> range:
    if count > _MAX_LAYERS:
        raise CheckpointError(f"the model's configuration asks for {count} layers; at most {_MAX_LAYERS} are supported")
    return range(count)


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
