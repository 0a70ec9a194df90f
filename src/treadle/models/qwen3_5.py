"""Qwen3.5's text model: the gated delta rule in three layers of four, and attention with a gate in the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import Index, activation_named, read_config
from treadle.models.decoder import DecoderConfig, decoder_layer, decoder_model, layer_type, self_attention
from treadle.models.layers import DecoderLayer, Sublayer, linear, rms_norm
from treadle.models.model import Model
from treadle.models.predictor import PREDICTOR_KEY, Predictor
from treadle.models.recurrent import DeltaRule, taps
from treadle.models.rope import read_rope, rope_parameters
from treadle.ops import SPARE_POSITIONS, SPARE_SLOTS, DeltaSpec, Linear, Norm, Rope, ShiftSpec
from treadle.weights import Source, Split, Weight

# Time, row and column.
_NUM_AXES = 3
_USUAL_SECTIONS = [11, 11, 10]


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(DecoderConfig):
    """Qwen3.5's fields of config.json. Those named "linear" are for the layers with the delta rule."""

    head_dim: int | None = 256
    max_position_embeddings: int = 32768
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    # Set for GGUF files, which order the value heads in another way. See `DeltaSpec.tiled`.
    linear_value_heads_tiled: bool = False
    full_attention_interval: int = 4
    layer_types: list[str] | None = None

    def layer_name(self, index: int) -> str:
        """The layer for multi-token prediction is numbered after the others."""
        return "mtp.layers.0" if index == self.num_hidden_layers else super().layer_name(index)

    def norm(self, module: str, size: int | None = None) -> Norm:
        return replace(super().norm(module, size), offset=1.0)


@dataclass(frozen=True, kw_only=True)
class _PredictorConfig:
    """Read only if the layer for multi-token prediction is asked for. Of several such layers, the first is used."""

    mtp_num_hidden_layers: Index = 1
    mtp_use_dedicated_embeddings: bool = False


@dataclass(frozen=True)
class _Sections:
    """How many of the rope's frequencies go by each axis."""

    mrope_section: list[Index] | None = None


def _rope(config: Qwen35Config, hf_config: Mapping[str, Any]) -> Rope:
    """The axes take the frequencies in turn until their sections are full, and time takes what is left."""
    rope = read_rope({"partial_rotary_factor": 0.25, **hf_config}, config.head_size)
    sections = read_config(_Sections, rope_parameters(hf_config)).mrope_section or _USUAL_SECTIONS
    if len(sections) < _NUM_AXES:
        raise CheckpointError(f"mrope_section needs a size for each of {_NUM_AXES} axes, and is {sections}")
    turns = (divmod(index, _NUM_AXES) for index in range(len(rope.frequencies)))
    return replace(rope, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def _delta_rule(config: Qwen35Config, index: int) -> DeltaRule:
    if activation_named(config.hidden_act) != "silu":
        raise CheckpointError(
            f"the delta rule's convolution is not supported with the hidden_act {config.hidden_act!r}"
        )
    name = f"model.layers.{index}.linear_attn"
    width = config.hidden_size
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    key_rows = key_heads * config.linear_key_head_dim
    value_rows = value_heads * config.linear_value_head_dim
    qkv_sections = (key_rows, key_rows, value_rows)
    split = Split("outputs", key_heads)
    gates = linear({f"{name}.in_proj_b": value_heads, f"{name}.in_proj_a": value_heads}, width, split, bias=False)
    return DeltaRule(
        input=linear({f"{name}.in_proj_qkv": qkv_sections, f"{name}.in_proj_z": value_rows}, width, split, bias=False),
        # Like a router, this small matrix steers the layer, and so it is never quantised.
        gates=Linear(replace(gates.weight, role="router")),
        spec=DeltaSpec(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=taps(f"{name}.conv1d", qkv_sections, config.linear_conv_kernel_dim, split),
            log_rates=Weight((Source(f"{name}.A_log", (value_heads,)),), split=split),
            step_bias=Weight((Source(f"{name}.dt_bias", (value_heads,)),), split=split),
            norm=rms_norm(f"{name}.norm", config.linear_value_head_dim, config.rms_norm_eps),
            tiled=config.linear_value_heads_tiled and value_heads > key_heads,
        ),
        output=linear({f"{name}.out_proj": width}, value_rows, Split("inputs", key_heads), bias=False),
    )


def _predictor(config: Qwen35Config, rope: Rope | None, feed_forward: Sublayer | None) -> Predictor:
    index = config.num_hidden_layers
    width = config.hidden_size
    attention = self_attention(
        config, index, rope, head_norms=True, gated=True, hides_first=True, spare_positions=SPARE_POSITIONS
    )
    return Predictor(
        embedding_norm=config.norm("mtp.pre_fc_norm_embedding"),
        output_norm=config.norm("mtp.pre_fc_norm_hidden"),
        mix=linear({"mtp.fc": width}, 2 * width, split=None, bias=False),
        layer=decoder_layer(config, index, attention, feed_forward),
        final_norm=config.norm("mtp.norm"),
        latest=ShiftSpec(width, SPARE_SLOTS),
    )


def _has_predictor(hf_config: Mapping[str, Any]) -> bool:
    config = read_config(_PredictorConfig, hf_config)
    if config.mtp_use_dedicated_embeddings:
        raise CheckpointError("speculative_config's method 'mtp' does not support mtp_use_dedicated_embeddings")
    return config.mtp_num_hidden_layers > 0


def hybrid_model(
    config: Qwen35Config, hf_config: Mapping[str, Any], feed_forward: Callable[[int], Sublayer | None]
) -> Model:
    """`feed_forward` builds a layer's feed-forward network, or returns None for the usual one."""
    rope = _rope(config, hf_config)

    def layer(index: int) -> DecoderLayer:
        usually_linear = (index + 1) % config.full_attention_interval != 0
        mixer: Sublayer
        if layer_type(config.layer_types, index, "linear_attention", usually_linear):
            mixer = _delta_rule(config, index)
        else:
            mixer = self_attention(config, index, rope, head_norms=True, gated=True)
        return decoder_layer(config, index, mixer, feed_forward(index))

    model = decoder_model(config, layer)
    if hf_config.get(PREDICTOR_KEY) and _has_predictor(hf_config):
        predictor = _predictor(config, rope, feed_forward(config.num_hidden_layers))
        return replace(model, predictor=predictor, other_prefixes=(*model.other_prefixes, ("mtp.", "model.mtp.")))
    return model


def build(hf_config: Mapping[str, Any]) -> Model:
    return hybrid_model(read_config(Qwen35Config, hf_config), hf_config, feed_forward=lambda _: None)
