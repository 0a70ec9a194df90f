"""Rotary position embeddings: the frequencies that a configuration asks for.

Each kind of rope is a function of `periods`: for each pair of dimensions, the positions that it takes to turn by one
radian when nothing is scaled.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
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
    """The parameters that every kind of rope has."""

    rope_type: str = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0


@dataclass(frozen=True)
class _Linear:
    """The parameter of linear scaling."""

    factor: float


@dataclass(frozen=True)
class _Llama3:
    """The parameters of Llama 3's scaling."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True, kw_only=True)
class _Stretched:
    """The parameters that YaRN and LongRoPE share. Both stretch the context that the model was first trained on."""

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
    """The parameters of YaRN."""

    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # Multiplies the factor that follows from the stretch, as in vLLM. transformers passes over it.
    attn_factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class _LongRope(_Stretched):
    """The parameters of LongRoPE: a divisor for each frequency, for short contexts and for long ones."""

    short_factor: list[float]
    long_factor: list[float]


PARAMETER_NAMES = {each.name for kind in (_Base, _Linear, _Llama3, _Yarn, _LongRope) for each in fields(kind)}


def _rope(frequencies: Any, magnitude: float = 1.0, max_positions: int | None = None) -> Rope:
    return Rope(tuple(np.asarray(frequencies, np.float32).tolist()), magnitude, max_positions)


def _default(periods: Floats, parameters: Parameters) -> Rope:
    return _rope(1 / periods)


def _linear(periods: Floats, parameters: Parameters) -> Rope:
    return _rope(1 / periods / np.float32(read_config(_Linear, parameters).factor))


def _proportional(periods: Floats, parameters: Parameters) -> Rope:
    """Spaces the frequencies over the whole head, and then stops the slowest pairs from turning."""
    num_turned = int(len(periods) * read_config(_Base, parameters).partial_rotary_factor)
    is_turned = np.arange(len(periods)) < num_turned
    return _linear(np.where(is_turned, periods, np.inf), {"factor": 1.0, **parameters})


def _llama3(periods: Floats, parameters: Parameters) -> Rope:
    """Slows the dimensions that turn few times in the original context, and blends those in between."""
    config = read_config(_Llama3, parameters)
    frequencies = 1 / periods
    turns = config.original_max_position_embeddings * frequencies / (2 * np.pi)
    # 1 for a frequency that stays as it is, and 0 for one that is slowed by the whole factor.
    kept = np.interp(turns, [config.low_freq_factor, config.high_freq_factor], [0, 1])
    return _rope(frequencies * (kept + (1 - kept) / config.factor))


def _yarn(periods: Floats, parameters: Parameters) -> Rope:
    """Like Llama 3's scaling, but the blend is linear in the index of the pair, and attention is sharpened."""
    config = read_config(_Yarn, parameters)
    num_pairs = len(periods)
    # Kept above zero, since it divides.
    log_theta = max(1e-6, math.log(read_config(_Base, parameters).rope_theta))

    def pair_that_turns(times: float) -> float:
        """The fractional index of the pair that turns so many times within the original context."""
        return num_pairs * math.log(config.original / (2 * math.pi * times)) / log_theta

    # Pairs before `low` keep their frequency, and those after `high` are slowed by the whole stretch.
    low = pair_that_turns(config.beta_fast)
    high = pair_that_turns(config.beta_slow)
    if config.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    # An empty ramp becomes a step.
    ramp_width = (high - low) or 1e-3
    kept = 1 - np.clip((np.arange(num_pairs, dtype=np.float32) - low) / ramp_width, 0, 1)
    frequencies = 1 / (config.stretch * periods) * (1 - kept) + 1 / periods * kept
    return _rope(frequencies, config.attention_factor or config.attn_factor * _yarn_magnitude(config))


def _yarn_magnitude(config: _Yarn) -> float:
    """YaRN's factor on queries and keys, which grows with the logarithm of the stretch."""

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, config.stretch))

    if config.mscale and config.mscale_all_dim:
        return sharpening(config.mscale) / sharpening(config.mscale_all_dim)
    return sharpening(1)


def _longrope(periods: Floats, parameters: Parameters) -> Rope:
    """Chooses the short or the long factors once, at load, by the context that was asked for.

    To switch as a sequence grows would leave its cached keys turned by the old frequencies.
    """
    config = read_config(_LongRope, parameters)
    is_long = (parameters.get(CONTEXT_KEY) or 0) > config.original
    divisors = config.long_factor if is_long else config.short_factor
    if len(divisors) != len(periods):
        raise CheckpointError(f"longrope needs {len(periods)} factors, and has {len(divisors)}")
    magnitude = math.sqrt(1 + math.log(max(1, config.stretch)) / math.log(max(2, config.original)))
    return _rope(
        1 / (np.array(divisors, np.float32) * periods),
        magnitude=config.attention_factor or magnitude,
        max_positions=None if is_long else config.original,
    )


_KINDS: dict[str, Callable[[Floats, Parameters], Rope]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_parameters(hf_config: Mapping[str, Any], layer_type: str = "full_attention") -> Parameters:
    """Accepts `rope_parameters`, also by type of layer, and the older `rope_theta` with `rope_scaling`."""
    parameters = dict(hf_config)
    for key in ("rope_parameters", "rope_scaling"):
        nested = hf_config.get(key)
        if not nested:
            continue
        if isinstance(nested, Mapping):
            nested = nested.get(layer_type, nested)
        if not isinstance(nested, Mapping):
            raise CheckpointError(f"the model's configuration has unusable rope parameters: {nested!r}")
        # Older files say "type".
        parameters |= {"rope_type": nested.get("type"), **nested}
    # Where a file has it at both levels, transformers goes by the outer.
    if original := hf_config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def with_usual_rope(hf_config: Mapping[str, Any], usual: Parameters) -> Mapping[str, Any]:
    """For a family whose rope is a scaled one unless its configuration names another."""
    is_named = hf_config.get("rope_parameters") or hf_config.get("rope_scaling")
    return hf_config if is_named else {**hf_config, "rope_parameters": usual}


def read_rope(
    hf_config: Mapping[str, Any],
    head_size: int,
    layer_type: str = "full_attention",
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """The rope of the layers of this type. `aliases` maps a family's own names for kinds of rope to the usual ones."""
    parameters = rope_parameters(hf_config, layer_type)
    base = read_config(_Base, parameters)
    kind = (aliases or {}).get(base.rope_type, base.rope_type)
    if kind not in _KINDS:
        raise CheckpointError(f"the rope kind {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    turned_share = 1 if kind == "proportional" else min(1.0, base.partial_rotary_factor)
    # Dimensions turn in pairs.
    size = int(head_size * turned_share) // 2 * 2
    if size == 0:
        raise CheckpointError(f"rope would turn none of a head's {head_size} dimensions")
    # Rounded as transformers rounds, since a long context magnifies the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (base.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    return _KINDS[kind](periods, parameters)
