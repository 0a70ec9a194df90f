"""SigLIP's vision transformer, which SmolVLM and Gemma 3 both see through."""

from dataclasses import dataclass

import numpy as np

from treadle.models.config import activation_named, layer_range
from treadle.models.layers import Attention, DecoderLayer, FeedForward, Sublayer, layer_norm, linear
from treadle.models.vision.tower import (
    NUM_CHANNELS,
    Patching,
    Tower,
    patch_convolution,
    position_table,
    tile_attention,
)
from treadle.ops import Floats, Ints
from treadle.weights import Weight


@dataclass(frozen=True, kw_only=True)
class SiglipConfig:
    """The fields of vision_config. Checkpoints leave out those that have their family's default."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class GridPositions:
    """A row for each place of a square grid. A tile of another size takes the place that covers each patch's corner."""

    table: Weight
    side: int

    def terms(self, rows: Ints, columns: Ints, num_rows: int, num_columns: int) -> tuple[Ints, Floats]:
        places = rows * self.side // num_rows * self.side + columns * self.side // num_columns
        return places[:, None], np.ones((len(places), 1), np.float32)


def _layer(config: SiglipConfig, name: str) -> DecoderLayer:
    width = config.hidden_size
    inner = config.intermediate_size
    return DecoderLayer(
        attention_norm=layer_norm(f"{name}.layer_norm1", width, config.layer_norm_eps),
        attention=Attention(
            qkv=linear({f"{name}.self_attn.{letter}_proj": width for letter in "qkv"}, width, None, bias=True),
            spec=tile_attention(config.num_attention_heads, width),
            output=linear({f"{name}.self_attn.out_proj": width}, width, None, bias=True),
        ),
        feed_forward_norm=layer_norm(f"{name}.layer_norm2", width, config.layer_norm_eps),
        feed_forward=FeedForward(
            up=linear({f"{name}.mlp.fc1": inner}, width, None, bias=True),
            activation=activation_named(config.hidden_act),
            down=linear({f"{name}.mlp.fc2": width}, inner, None, bias=True),
        ),
    )


def siglip_tower(config: SiglipConfig, module: str, merge_side: int, connector: Sublayer) -> Tower:
    width = config.hidden_size
    side = config.patches_per_side
    kernel_shape = (NUM_CHANNELS, config.patch_size, config.patch_size)
    table = position_table(f"{module}.embeddings.position_embedding.weight", side * side, width)
    return Tower(
        patching=Patching(config.patch_size, merge_side),
        embedding=patch_convolution(f"{module}.embeddings.patch_embedding", width, kernel_shape),
        positions=GridPositions(table, side),
        layers=tuple(
            _layer(config, f"{module}.encoder.layers.{index}") for index in layer_range(config.num_hidden_layers)
        ),
        final_norm=layer_norm(f"{module}.post_layernorm", width, config.layer_norm_eps),
        connector=connector,
    )
