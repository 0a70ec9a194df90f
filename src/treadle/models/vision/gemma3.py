"""Gemma 3's tower: SigLIP, whose patches are averaged in squares, normalised and projected."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import read_config
from treadle.models.layers import normed, rms_norm
from treadle.models.vision.siglip import SiglipConfig, siglip_tower
from treadle.models.vision.tower import Tower, vision_config_of
from treadle.ops import Linear, Norm, Ops, Rows
from treadle.weights import Source, Weight

_SIGLIP = "vision_tower.vision_model"
# Later versions of transformers put "model." first, or leave out "vision_model.", or both.
_OTHER_PREFIXES = (("", "model."), (_SIGLIP, "vision_tower"), (_SIGLIP, "model.vision_tower"))


@dataclass(frozen=True)
class _ConnectorConfig:
    """The connector's fields, which stand in config.json itself."""

    mm_tokens_per_image: int = 256


@dataclass(frozen=True)
class PooledProjection:
    """The connector: the mean of a token's patches, normalised and projected."""

    norm: Norm
    projection: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return ops.linear(normed(ops, ops.pool_rows(rows, "mean"), self.norm), self.projection)


def build(hf_config: Mapping[str, Any], text_width: int) -> Tower:
    config = read_config(SiglipConfig, vision_config_of(hf_config))
    num_tokens = read_config(_ConnectorConfig, hf_config).mm_tokens_per_image
    tokens_per_side = isqrt(num_tokens)
    if tokens_per_side**2 != num_tokens or config.image_size % (tokens_per_side * config.patch_size):
        raise CheckpointError(f"an image_size of {config.image_size} cannot make {num_tokens} mm_tokens_per_image")
    width = config.hidden_size
    norm = rms_norm("multi_modal_projector.mm_soft_emb_norm", width, config.layer_norm_eps)
    matrix = Source("multi_modal_projector.mm_input_projection_weight", (text_width,), transposed=True)
    connector = PooledProjection(replace(norm, offset=1.0), Linear(Weight((matrix,), width)))
    tower = siglip_tower(config, _SIGLIP, config.patches_per_side // tokens_per_side, connector)
    return replace(tower, other_prefixes=_OTHER_PREFIXES)
