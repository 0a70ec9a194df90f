"""Rotary position embeddings: the frequencies that a configuration asks for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import CheckpointError
from treadle.models.config import read_config
from treadle.ops import Floats, Rope

# Under this key a configuration carries the context that the user asked for, if any.
CONTEXT_KEY = "max_model_len"

Parameters = Mapping[str, Any]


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


@dataclass(frozen=True, kw_only=True)
class _Stretched:
    max_position_embeddings: int
    original_max_position_embeddings: int | None = None
    factor: float | None = None
    attention_factor: float | None = None

    @property
    def original(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original


@dataclass(frozen=True, kw_only=True)
class _Yarn(_Stretched):
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None


@dataclass(frozen=True, kw_only=True)
class _LongRope(_Stretched):
    short_factor: list[float]
    long_factor: list[float]


def _rope(frequencies: Any, magnitude: float = 1.0, max_positions: int | None = None) -> Rope:
    return Rope(tuple(np.asarray(frequencies, np.float32).tolist()), magnitude, max_positions)


def _linear(periods: Floats, parameters: Parameters) -> Rope:
    return _rope(1 / periods / np.float32(read_config(_Linear, parameters).factor))


def _proportional(periods: Floats, parameters: Parameters) -> Rope:
    """The frequencies are those of a whole head, but the slowest do not turn."""
    num_turned = int(len(periods) * read_config(_Base, parameters).partial_rotary_factor)
    return _linear(np.where(np.arange(len(periods)) < num_turned, periods, np.inf), {"factor": 1.0, **parameters})


def _llama3(periods: Floats, parameters: Parameters) -> Rope:
    """Slows the dimensions that turn few times in the original context, and blends those in between."""
    config, frequencies = read_config(_Llama3, parameters), 1 / periods
    turns = config.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [config.low_freq_factor, config.high_freq_factor], [0, 1])
    return _rope(frequencies * (kept + (1 - kept) / config.factor))


def _yarn(periods: Floats, parameters: Parameters) -> Rope:
    """As Llama 3, but the blend is linear in the dimension, and attention is sharpened."""
    config, count = read_config(_Yarn, parameters), len(periods)
    spread = max(1e-6, math.log(read_config(_Base, parameters).rope_theta))
    low, high = (
        count * math.log(config.original / (2 * math.pi * turns)) / spread
        for turns in (config.beta_fast, config.beta_slow)
    )
    low, high = (math.floor(low), math.ceil(high)) if config.truncate else (low, high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    kept = 1 - np.clip((np.arange(count, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)
    frequencies = 1 / (config.stretch * periods) * (1 - kept) + 1 / periods * kept

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, config.stretch))

    magnitude = (
        sharpening(config.mscale) / sharpening(config.mscale_all_dim)
        if config.mscale and config.mscale_all_dim
        else sharpening(1)
    )
    return _rope(frequencies, config.attention_factor or magnitude)


def _longrope(periods: Floats, parameters: Parameters) -> Rope:
    """The factors are chosen once. A switch as a sequence grew would leave its cached keys turned the old way."""
    config = read_config(_LongRope, parameters)
    is_long = (parameters.get(CONTEXT_KEY) or 0) > config.original
    divisors = config.long_factor if is_long else config.short_factor
    if len(divisors) != len(periods):
        raise CheckpointError(f"longrope needs {len(periods)} factors, and has {len(divisors)}")
    magnitude = math.sqrt(1 + math.log(max(1, config.stretch)) / math.log(max(2, config.original)))
    return _rope(
        1 / (np.array(divisors, np.float32) * periods),
        config.attention_factor or magnitude,
        None if is_long else config.original,
    )


_KINDS: dict[str, Callable[[Floats, Parameters], Rope]] = {
    "default": lambda periods, _: _rope(1 / periods),
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_parameters(hf_config: Mapping[str, Any], layer_type: str = "full_attention") -> Parameters:
    """Accepts `rope_parameters`, also by type of layer, and the older `rope_theta` with `rope_scaling`."""
    parameters = dict(hf_config)
    for nested in filter(None, map(hf_config.get, ("rope_parameters", "rope_scaling"))):
        nested = nested.get(layer_type, nested) if isinstance(nested, Mapping) else nested
        if not isinstance(nested, Mapping):
            raise CheckpointError(f"the model's configuration has unusable rope parameters: {nested!r}")
        parameters |= {"rope_type": nested.get("type"), **nested}
    # Where a file has it at both levels, transformers goes by the outer.
    if original := hf_config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def read_rope(
    hf_config: Mapping[str, Any],
    head_size: int,
    layer_type: str = "full_attention",
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    parameters = rope_parameters(hf_config, layer_type)
    base = read_config(_Base, parameters)
    kind = (aliases or {}).get(base.rope_type, base.rope_type)
    if kind not in _KINDS:
        raise CheckpointError(f"the rope kind {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    size = int(head_size * (1 if kind == "proportional" else min(1.0, base.partial_rotary_factor))) // 2 * 2
    if size == 0:
        raise CheckpointError(f"rope would turn none of a head's {head_size} dimensions")
    # Rounded as transformers rounds, since a long context magnifies the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return _KINDS[kind]((base.rope_theta ** exponents.astype(np.float64)).astype(np.float32), parameters)
