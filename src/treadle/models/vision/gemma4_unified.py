"""The tower of Gemma 4's unified models. It has no layers, and only embeds large patches for the text model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.models.config import read_config
from treadle.models.layers import layer_norm, linear, normed
from treadle.models.vision.gemma4 import AxisPositions
from treadle.models.vision.tower import Patching, Tower, position_table, vision_config_of
from treadle.ops import Linear, Norm, Ops, Rows

_MODULE = "model.vision_embedder"
_PROJECTION = "model.embed_vision.embedding_projection"
_OTHER_PREFIXES = (
    ("model.", ""),
    # As transformers names them in memory.
    (_MODULE, "model.embed_vision"),
    (_PROJECTION, "model.embed_vision.multimodal_embedder.embedding_projection"),
)
# Its LayerNorms have torch's default, whatever `rms_norm_eps` says.
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedVisionConfig:
    """The fields of vision_config, with transformers' defaults."""

    patch_size: int = 16
    pooling_kernel_size: int = 3
    mm_embed_dim: int = 3840
    mm_posemb_size: int = 1120
    rms_norm_eps: float = 1e-6


@dataclass(frozen=True)
class NormedPatchProjection:
    """The embedding of patches, with a norm before its product and one after it."""

    input_norm: Norm
    projection: Linear
    output_norm: Norm

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return normed(ops, ops.linear(normed(ops, rows, self.input_norm), self.projection), self.output_norm)


@dataclass(frozen=True)
class Embedder:
    """The connector: each patch is one token, and is normalised and projected."""

    epsilon: float
    projection: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return ops.linear(ops.normalise(ops.join_rows(rows, 1), self.epsilon), self.projection)


def build(hf_config: Mapping[str, Any], text_width: int) -> Tower:
    config = read_config(Gemma4UnifiedVisionConfig, vision_config_of(hf_config))
    width = config.mm_embed_dim
    max_side = config.mm_posemb_size
    patching = Patching(config.patch_size * config.pooling_kernel_size, 1, channels_last=True, max_side=max_side)
    dense = linear({f"{_MODULE}.patch_dense": width}, patching.values_per_patch, None, bias=True)
    table = position_table(f"{_MODULE}.pos_embedding", 2 * max_side, width, (max_side, 2, width))
    return Tower(
        patching=patching,
        embedding=NormedPatchProjection(
            input_norm=layer_norm(f"{_MODULE}.patch_ln1", patching.values_per_patch, _LAYER_NORM_EPSILON),
            projection=Linear(replace(dense.weight, role="patches"), dense.bias),
            output_norm=layer_norm(f"{_MODULE}.patch_ln2", width, _LAYER_NORM_EPSILON),
        ),
        positions=AxisPositions(table, are_interleaved=True),
        layers=(),
        final_norm=layer_norm(f"{_MODULE}.pos_norm", width, _LAYER_NORM_EPSILON),
        connector=Embedder(config.rms_norm_eps, linear({_PROJECTION: text_width}, width, None, bias=False)),
        other_prefixes=_OTHER_PREFIXES,
    )
