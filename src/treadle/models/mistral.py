"""Mistral: Llama with a sliding window: in every layer of its first version, and in most of Ministral 8B's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.models.config import read_config
from treadle.models.decoder import (
    DecoderConfig,
    decoder_layer,
    decoder_model,
    layer_window,
    self_attention,
)
from treadle.models.layers import DecoderLayer
from treadle.models.model import Model
from treadle.models.rope import read_rope


@dataclass(frozen=True, kw_only=True)
class MistralConfig(DecoderConfig):
    """Mistral's fields of config.json."""

    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(MistralConfig, hf_config)
    rope = read_rope(hf_config, config.head_size)

    def layer(index: int) -> DecoderLayer:
        window = layer_window(config.sliding_window, config.layer_types, index, usually=True)
        return decoder_layer(config, index, self_attention(config, index, rope, window=window))

    return decoder_model(config, layer)
