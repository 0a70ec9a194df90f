"""Ministral 3: Mistral, with queries that are scaled up as a sequence passes multiples of the original context."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.models.config import read_config
from treadle.models.decoder import DecoderConfig, decoder_layer, decoder_model, self_attention
from treadle.models.layers import DecoderLayer
from treadle.models.model import Model
from treadle.models.rope import read_rope, rope_parameters, with_usual_rope
from treadle.ops import NO_QUERY_SCALING

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(DecoderConfig):
    """Ministral 3's fields of config.json."""

    head_dim: int | None = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None


@dataclass(frozen=True)
class _QueryScaling:
    """The rope parameters that scale the queries."""

    llama_4_scaling_beta: float
    original_max_position_embeddings: int


def build(hf_config: Mapping[str, Any]) -> Model:
    hf_config = with_usual_rope(hf_config, _USUAL_ROPE)
    config = read_config(Ministral3Config, hf_config)
    rope = read_rope(hf_config, config.head_size)
    parameters = rope_parameters(hf_config)
    query_scaling = NO_QUERY_SCALING
    if parameters.get("llama_4_scaling_beta"):
        given = read_config(_QueryScaling, parameters)
        query_scaling = (given.llama_4_scaling_beta, given.original_max_position_embeddings)

    def layer(index: int) -> DecoderLayer:
        attention = self_attention(config, index, rope, window=config.sliding_window, query_scaling=query_scaling)
        return decoder_layer(config, index, attention)

    return decoder_model(config, layer)
