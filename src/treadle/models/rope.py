"""Rotary position embeddings: the frequencies that a configuration asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import CheckpointError
from treadle.models.config import read_config
from treadle.ops import Floats, Rope


@dataclass(frozen=True)
class _Base:
    rope_type: str = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0


@dataclass(frozen=True)
class _Linear:
    factor: float


@dataclass(frozen=True)
class _Llama3:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


def _linear(frequencies: Floats, parameters: Mapping[str, Any]) -> Floats:
    return frequencies / np.float32(read_config(_Linear, parameters).factor)


def _llama3(frequencies: Floats, parameters: Mapping[str, Any]) -> Floats:
    """Slows the dimensions that turn few times in the original context, and blends those in between."""
    config = read_config(_Llama3, parameters)
    turns = config.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [config.low_freq_factor, config.high_freq_factor], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / config.factor), np.float32)


_SCALINGS: dict[str, Callable[[Floats, Mapping[str, Any]], Floats]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": _linear,
    "llama3": _llama3,
}


def read_rope(hf_config: Mapping[str, Any], head_size: int) -> Rope:
    """Accepts `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""
    parameters = dict(hf_config)
    for nested in filter(None, map(hf_config.get, ("rope_parameters", "rope_scaling"))):
        if not isinstance(nested, Mapping):
            raise CheckpointError(f"config.json has unusable rope parameters: {nested!r}")
        parameters |= {"rope_type": nested.get("type"), **nested}
    base = read_config(_Base, parameters)
    if base.rope_type not in _SCALINGS:
        raise CheckpointError(f"the rope kind {base.rope_type!r} is not supported; these are: {', '.join(_SCALINGS)}")
    size = int(head_size * min(1.0, base.partial_rotary_factor)) // 2 * 2
    # Rounded as transformers rounds, since a long context magnifies the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies: Floats = np.reciprocal((base.rope_theta ** exponents.astype(np.float64)).astype(np.float32))
    return Rope(tuple(_SCALINGS[base.rope_type](frequencies, parameters).tolist()))
