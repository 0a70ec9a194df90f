"""Reads config.json into a family's own dataclass."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar, get_args

from treadle.errors import CheckpointError
from treadle.ops import Activation

Config = TypeVar("Config")

_MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_config(config_type: type[Config], hf_config: Mapping[str, Any]) -> Config:
    """Takes the fields that `config_type` declares. Null counts as absent, and numbers must be positive."""
    values = {}
    for declared in fields(config_type):  # type: ignore[arg-type]
        value = hf_config.get(declared.name)
        if value is None:
            if declared.default is MISSING:
                raise CheckpointError(f"config.json has no {declared.name}")
        elif _is_valid(value, (get_args(declared.type) or (declared.type,))[0]):
            values[declared.name] = value
        else:
            raise CheckpointError(f"config.json has an unusable {declared.name}: {value!r}")
    return config_type(**values)


def _is_valid(value: Any, kind: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and 0 < value < math.inf
    return type(value) is kind and (kind is not int or 0 < value <= _MAX_SIZE)


def layer_range(count: int) -> range:
    if count > _MAX_LAYERS:
        raise CheckpointError(f"config.json asks for {count} layers; at most {_MAX_LAYERS} are supported")
    return range(count)


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
