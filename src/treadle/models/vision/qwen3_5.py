"""Qwen3.5's tower: a transformer over an image of any size, whose patches are merged by a feed-forward network."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt
from typing import Any

import numpy as np

from treadle.models.config import activation_named, layer_range, read_config
from treadle.models.layers import Attention, DecoderLayer, FeedForward, layer_norm, linear
from treadle.models.vision.tower import (
    COLUMN,
    NUM_CHANNELS,
    ROW,
    Patching,
    Tower,
    axial_rope,
    patch_convolution,
    position_table,
    tile_attention,
    vision_config_of,
)
from treadle.ops import Activation, Floats, Ints, Ops, Rows
from treadle.weights import Weight

_MODULE = "model.visual"
_OTHER_PREFIXES = (("model.", ""), ("model.", "model.language_model."))
_EPSILON = 1e-6
_USUAL_THETA = 10000.0


@dataclass(frozen=True, kw_only=True)
class Qwen35VisionConfig:
    """The fields of vision_config, with transformers' defaults."""

    depth: int = 27
    hidden_size: int = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: int = 4304
    num_heads: int = 16
    patch_size: int = 16
    spatial_merge_size: int = 2
    temporal_patch_size: int = 2
    num_position_embeddings: int = 2304


@dataclass(frozen=True)
class InterpolatedPositions:
    """A square grid that is stretched over the tile, corner to corner. A patch blends the four places around it."""

    table: Weight
    side: int

    def terms(self, rows: Ints, columns: Ints, num_rows: int, num_columns: int) -> tuple[Ints, Floats]:
        near_rows, row_weights = self._neighbours(rows, num_rows)
        near_columns, column_weights = self._neighbours(columns, num_columns)
        places = near_rows[:, :, None] * self.side + near_columns[:, None, :]
        weights = row_weights[:, :, None] * column_weights[:, None, :]
        return places.reshape(len(rows), -1), weights.reshape(len(rows), -1)

    def _neighbours(self, indices: Ints, count: int) -> tuple[Ints, Floats]:
        before, remainder = np.divmod(indices * (self.side - 1), max(1, count - 1))
        share = remainder / max(1, count - 1)
        after = np.minimum(before + 1, self.side - 1)
        return np.stack([before, after], axis=1), np.stack([1 - share, share], axis=1).astype(np.float32)


@dataclass(frozen=True)
class PatchMerger:
    """The connector: a token's patches side by side, through a feed-forward network."""

    num_patches: int
    feed_forward: FeedForward

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return self.feed_forward(ops, ops.join_rows(rows, self.num_patches))


def _feed_forward(module: str, inputs: int, inner: int, outputs: int, activation: Activation) -> FeedForward:
    return FeedForward(
        up=linear({f"{module}.linear_fc1": inner}, inputs, None, bias=True),
        activation=activation,
        down=linear({f"{module}.linear_fc2": outputs}, inner, None, bias=True),
    )


def build(hf_config: Mapping[str, Any], text_width: int) -> Tower:
    vision_config = vision_config_of(hf_config)
    config = read_config(Qwen35VisionConfig, vision_config)
    width = config.hidden_size
    head_size = width // config.num_heads
    rope = axial_rope(vision_config, head_size, _USUAL_THETA, (ROW, COLUMN))
    activation = activation_named(config.hidden_act)

    def layer(name: str) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=layer_norm(f"{name}.norm1", width, _EPSILON),
            attention=Attention(
                qkv=linear({f"{name}.attn.qkv": (width, width, width)}, width, None, bias=True),
                spec=tile_attention(config.num_heads, width, rope=rope),
                output=linear({f"{name}.attn.proj": width}, width, None, bias=True),
            ),
            feed_forward_norm=layer_norm(f"{name}.norm2", width, _EPSILON),
            feed_forward=_feed_forward(f"{name}.mlp", width, config.intermediate_size, width, activation),
        )

    patching = Patching(config.patch_size, config.spatial_merge_size, num_frames=config.temporal_patch_size)
    kernel_shape = (NUM_CHANNELS, config.temporal_patch_size, config.patch_size, config.patch_size)
    table = position_table(f"{_MODULE}.pos_embed.weight", config.num_position_embeddings, width)
    joined_width = width * patching.patches_per_token
    merger = _feed_forward(f"{_MODULE}.merger", joined_width, joined_width, text_width, "gelu")
    return Tower(
        patching=patching,
        embedding=patch_convolution(f"{_MODULE}.patch_embed.proj", width, kernel_shape),
        positions=InterpolatedPositions(table, isqrt(config.num_position_embeddings)),
        layers=tuple(layer(f"{_MODULE}.blocks.{index}") for index in layer_range(config.depth)),
        final_norm=layer_norm(f"{_MODULE}.merger.norm", width, _EPSILON),
        connector=PatchMerger(patching.patches_per_token, merger),
        other_prefixes=_OTHER_PREFIXES,
    )
