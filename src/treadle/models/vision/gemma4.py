"""Gemma 4's tower: layers like its text model's over an image of any shape, whose patches are averaged in squares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from treadle.models.config import activation_named, layer_range, read_config
from treadle.models.layers import Attention, DecoderLayer, FeedForward, Sublayer, linear, rms_norm, vector
from treadle.models.vision.tower import (
    COLUMN,
    ROW,
    Patching,
    PatchProjection,
    Tower,
    axial_rope,
    position_table,
    tile_attention,
    vision_config_of,
)
from treadle.ops import Activation, AttentionSpec, Floats, Ints, Linear, Ops, Rope, Rows
from treadle.weights import Source, Weight

_MODULE = "model.vision_tower"
_USUAL_THETA = 100.0


@dataclass(frozen=True, kw_only=True)
class Gemma4VisionConfig:
    """The fields of vision_config, with transformers' defaults."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    pooling_kernel_size: int = 3
    patch_size: int = 16
    position_embedding_size: int = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


@dataclass(frozen=True)
class AxisPositions:
    """A patch gets the sum of a row of the table for its column, and one for its row."""

    table: Weight
    # The entries for columns and for rows alternate. Otherwise all of those for columns come first.
    are_interleaved: bool = False

    def terms(self, rows: Ints, columns: Ints, num_rows: int, num_columns: int) -> tuple[Ints, Floats]:
        pair = (2 * columns, 2 * rows + 1) if self.are_interleaved else (columns, rows + self.table.rows // 2)
        return np.stack(pair, axis=1), np.ones((len(rows), 2), np.float32)


@dataclass(frozen=True)
class ClippedLinear:
    """A product whose inputs and outputs are kept within the bounds that they had in training."""

    linear: Linear
    input_bounds: tuple[Weight, Weight]
    output_bounds: tuple[Weight, Weight]

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return ops.clamp(ops.linear(ops.clamp(rows, *self.input_bounds), self.linear), *self.output_bounds)


@dataclass(frozen=True)
class ClippedAttention:
    """Attention whose projections each have bounds of their own, so that they cannot be one product."""

    projections: tuple[ClippedLinear, ...]
    spec: AttentionSpec
    output: ClippedLinear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        qkv = reduce(ops.join_columns, [project(ops, rows) for project in self.projections])
        return self.output(ops, ops.attention(qkv, self.spec))


@dataclass(frozen=True)
class ClippedFeedForward:
    """A gated feed-forward network whose projections each have bounds of their own."""

    gate: ClippedLinear
    activation: Activation
    up: ClippedLinear
    down: ClippedLinear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        gates = ops.activate(self.gate(ops, rows), self.activation)
        return self.down(ops, ops.multiply(gates, self.up(ops, rows)))


@dataclass(frozen=True)
class PooledEmbedder:
    """The connector: the mean of a token's patches, scaled, normalised and projected."""

    width: int
    # What is subtracted from each pooled row, and what that is then multiplied by.
    standardisation: tuple[Weight, Weight] | None
    epsilon: float
    projection: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        rows = ops.scale(ops.pool_rows(rows, "mean"), self.width**0.5)
        if self.standardisation:
            mean, factors = map(ops.broadcast, self.standardisation)
            rows = ops.multiply(ops.add(rows, ops.scale(mean, -1.0)), factors)
        return ops.linear(ops.normalise(rows, self.epsilon), self.projection)


def _linear(modules: Mapping[str, int], inputs: int, gated: bool = False) -> Linear:
    return linear({f"{name}.linear": size for name, size in modules.items()}, inputs, None, bias=False, gated=gated)


def _clipped(module: str, outputs: int, inputs: int) -> ClippedLinear:
    def bounds(side: str) -> tuple[Weight, Weight]:
        low, high = (Source(f"{module}.{side}_{end}", (1,), stored_shape=()) for end in ("min", "max"))
        return Weight((low,), role="bound"), Weight((high,), role="bound")

    return ClippedLinear(_linear({module: outputs}, inputs), bounds("input"), bounds("output"))


def _attention(config: Gemma4VisionConfig, name: str, rope: Rope) -> Sublayer:
    width = config.hidden_size
    attended = config.num_attention_heads * config.head_dim
    kv_width = config.num_key_value_heads * config.head_dim
    spec = tile_attention(
        config.num_attention_heads,
        attended,
        kv_heads=config.num_key_value_heads,
        scale=1.0,
        rope=rope,
        head_norms=tuple(rms_norm(f"{name}.{letter}_norm", config.head_dim, config.rms_norm_eps) for letter in "qk"),
        value_norm=True,
    )
    modules = {f"{name}.q_proj": attended, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
    if not config.use_clipped_linears:
        return Attention(_linear(modules, width), spec, _linear({f"{name}.o_proj": width}, attended))
    projections = tuple(_clipped(module, size, width) for module, size in modules.items())
    return ClippedAttention(projections, spec, _clipped(f"{name}.o_proj", width, attended))


def _feed_forward(config: Gemma4VisionConfig, name: str) -> Sublayer:
    width = config.hidden_size
    inner = config.intermediate_size
    gate, up, down = (f"{name}.{each}_proj" for each in ("gate", "up", "down"))
    activation = activation_named(config.hidden_activation)
    if not config.use_clipped_linears:
        gate_up = _linear({gate: inner, up: inner}, width, gated=True)
        return FeedForward(gate_up, activation, _linear({down: width}, inner))
    return ClippedFeedForward(
        _clipped(gate, inner, width), activation, _clipped(up, inner, width), _clipped(down, width, inner)
    )


def _layer(config: Gemma4VisionConfig, name: str, rope: Rope) -> DecoderLayer:
    before_attention, after_attention, before_feed_forward, after_feed_forward = (
        rms_norm(f"{name}.{each}_layernorm", config.hidden_size, config.rms_norm_eps)
        for each in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    )
    return DecoderLayer(
        attention_norm=before_attention,
        attention=_attention(config, f"{name}.self_attn", rope),
        feed_forward_norm=before_feed_forward,
        feed_forward=_feed_forward(config, f"{name}.mlp"),
        output_norms=(after_attention, after_feed_forward),
    )


def build(hf_config: Mapping[str, Any], text_width: int) -> Tower:
    vision_config = vision_config_of(hf_config)
    config = read_config(Gemma4VisionConfig, vision_config)
    width = config.hidden_size
    max_side = config.position_embedding_size
    patching = Patching(config.patch_size, config.pooling_kernel_size, channels_last=True, max_side=max_side)
    patches = Weight((Source(f"{_MODULE}.patch_embedder.input_proj.weight", (width,)),), patching.values_per_patch)
    table_name = f"{_MODULE}.patch_embedder.position_embedding_table"
    rope = replace(axial_rope(vision_config, config.head_dim, _USUAL_THETA, (COLUMN, ROW)), num_parts=2)
    indices = layer_range(config.num_hidden_layers)
    standardisation = (vector(f"{_MODULE}.std_bias", width), vector(f"{_MODULE}.std_scale", width))
    return Tower(
        patching=patching,
        embedding=PatchProjection(Linear(replace(patches, role="patches"))),
        positions=AxisPositions(position_table(table_name, 2 * max_side, width, (2, max_side, width))),
        layers=tuple(_layer(config, f"{_MODULE}.encoder.layers.{index}", rope) for index in indices),
        final_norm=None,
        connector=PooledEmbedder(
            width=width,
            standardisation=standardisation if config.standardize else None,
            epsilon=config.rms_norm_eps,
            projection=linear({"model.embed_vision.embedding_projection": text_width}, width, None, bias=False),
        ),
        other_prefixes=(("model.", ""),),
    )
