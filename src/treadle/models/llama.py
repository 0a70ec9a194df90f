"""Llama, and the models that share its architecture, such as SmolLM2."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import activation_named, layer_range, read_config
from treadle.models.layers import Attention, DecoderLayer, FeedForward, linear, rms_norm, vocabulary
from treadle.models.model import Model
from treadle.models.rope import read_rope
from treadle.ops import AttentionSpec, Rope
from treadle.weights import Split


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        if not self.head_dim and self.hidden_size < self.num_attention_heads:
            raise CheckpointError("config.json has more attention heads than hidden dimensions")
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _attention(config: LlamaConfig, name: str, rope: Rope) -> Attention:
    heads, size, bias = config.num_attention_heads, config.head_size, config.attention_bias
    kv_heads = config.num_key_value_heads or heads
    projections = {f"{name}.q_proj": heads * size, f"{name}.k_proj": kv_heads * size, f"{name}.v_proj": kv_heads * size}
    return Attention(
        linear(projections, config.hidden_size, Split("outputs", kv_heads), bias=bias),
        AttentionSpec(heads, kv_heads, size, size**-0.5, rope),
        linear({f"{name}.o_proj": config.hidden_size}, heads * size, Split("inputs", kv_heads), bias=bias),
    )


def _feed_forward(config: LlamaConfig, name: str) -> FeedForward:
    width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    return FeedForward(
        linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, Split("outputs"), bias=bias, gated=True),
        activation_named(config.hidden_act),
        linear({f"{name}.down_proj": width}, inner, Split("inputs"), bias=bias),
    )


def _layer(config: LlamaConfig, name: str, rope: Rope) -> DecoderLayer:
    return DecoderLayer(
        rms_norm(f"{name}.input_layernorm", config.hidden_size, config.rms_norm_eps),
        _attention(config, f"{name}.self_attn", rope),
        rms_norm(f"{name}.post_attention_layernorm", config.hidden_size, config.rms_norm_eps),
        _feed_forward(config, f"{name}.mlp"),
    )


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(LlamaConfig, hf_config)
    rope = read_rope(hf_config, config.head_size)
    embedding = vocabulary("model.embed_tokens", config.vocab_size, config.hidden_size)
    return Model(
        embedding,
        tuple(_layer(config, f"model.layers.{index}", rope) for index in layer_range(config.num_hidden_layers)),
        rms_norm("model.norm", config.hidden_size, config.rms_norm_eps),
        embedding if config.tie_word_embeddings else vocabulary("lm_head", config.vocab_size, config.hidden_size),
        config.max_position_embeddings,
        base_prefix="model.",
    )
