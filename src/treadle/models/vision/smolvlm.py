"""SmolVLM's tower: SigLIP, whose patches are put side by side in squares, and projected to the text model's width."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.models.config import read_config
from treadle.models.layers import linear
from treadle.models.vision.siglip import SiglipConfig, siglip_tower
from treadle.models.vision.tower import Tower, vision_config_of
from treadle.ops import Linear, Ops, Rows


@dataclass(frozen=True, kw_only=True)
class SmolVlmVisionConfig(SiglipConfig):
    """SigLIP's fields, with the defaults that SmolVLM changes."""

    hidden_size: int = 1152
    num_attention_heads: int = 16
    patch_size: int = 32


@dataclass(frozen=True)
class _ConnectorConfig:
    """The connector's fields, which stand in config.json itself."""

    scale_factor: int = 2


@dataclass(frozen=True)
class PixelShuffle:
    """The connector: a token's patches side by side, projected."""

    num_patches: int
    projection: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return ops.linear(ops.join_rows(rows, self.num_patches), self.projection)


def build(hf_config: Mapping[str, Any], text_width: int) -> Tower:
    config = read_config(SmolVlmVisionConfig, vision_config_of(hf_config))
    merge_side = read_config(_ConnectorConfig, hf_config).scale_factor
    joined_width = config.hidden_size * merge_side**2
    projection = linear({"model.connector.modality_projection.proj": text_width}, joined_width, None, bias=False)
    return siglip_tower(config, "model.vision_model", merge_side, PixelShuffle(merge_side**2, projection))
