"""The pre-norm decoder that most families are, under the tensor names that they share."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.errors import CheckpointError
from treadle.models.config import activation_named, layer_range
from treadle.models.layers import (
    MAX_HEAD_SIZE,
    Attention,
    DecoderLayer,
    FeedForward,
    Mixture,
    linear,
    rms_norm,
    vocabulary,
)
from treadle.models.model import Layer, Model
from treadle.ops import AttentionSpec, Norm, Rope
from treadle.weights import Split, Weight

_MAX_EXPERTS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A family subclasses it, to add fields and to give those that its files may leave out their defaults."""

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
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        if not 0 < size <= MAX_HEAD_SIZE:
            raise CheckpointError(f"cannot run attention heads of size {size}")
        return size

    def norm(self, module: str, size: int | None = None) -> Norm:
        return rms_norm(module, size or self.hidden_size, self.rms_norm_eps)


def layer_window(window: int | None, layer_types: list[str] | None, index: int, usually: bool) -> int | None:
    """`usually` says whether the layer has the window if the configuration lists no types."""
    if layer_types is None:
        return window if usually else None
    if index >= len(layer_types) or layer_types[index] not in ("full_attention", "sliding_attention"):
        raise CheckpointError("layer_types must say full_attention or sliding_attention for every layer")
    return window if layer_types[index] == "sliding_attention" else None


def check_num_experts(config: DecoderConfig, num_experts: int, top_k: int) -> None:
    if top_k > num_experts or num_experts * config.num_hidden_layers > _MAX_EXPERTS:
        raise CheckpointError(f"cannot choose {top_k} of {num_experts} experts in {config.num_hidden_layers} layers")


def self_attention(
    config: DecoderConfig,
    index: int,
    rope: Rope | None,
    *,
    window: int | None = None,
    scale: float | None = None,
    head_norms: bool = False,
    qkv_bias: bool = False,
    fused: bool = False,
    sinks: Weight | None = None,
) -> Attention:
    """`fused` reads Q, K and V from one tensor. `qkv_bias` gives them a bias even if the output has none."""
    name, width, bias = f"model.layers.{index}.self_attn", config.hidden_size, config.attention_bias
    heads, kv_heads, size = (
        config.num_attention_heads,
        config.num_key_value_heads or config.num_attention_heads,
        config.head_size,
    )
    sizes = heads * size, kv_heads * size, kv_heads * size
    apart = {f"{name}.{letter}_proj": each for letter, each in zip("qkv", sizes, strict=True)}
    norms = (config.norm(f"{name}.q_norm", size), config.norm(f"{name}.k_norm", size)) if head_norms else None
    window = window if window and window < config.max_position_embeddings else None
    return Attention(
        linear(
            {f"{name}.qkv_proj": sizes} if fused else apart, width, Split("outputs", kv_heads), bias=bias or qkv_bias
        ),
        AttentionSpec(heads, kv_heads, size, scale or size**-0.5, rope, window, norms, sinks),
        linear({f"{name}.o_proj": width}, heads * size, Split("inputs", kv_heads), bias=bias),
    )


def gated_feed_forward(config: DecoderConfig, index: int, *, bias: bool = False, fused: bool = False) -> FeedForward:
    """`fused` reads the gate and the up projection from one tensor."""
    name, width, inner = f"model.layers.{index}.mlp", config.hidden_size, config.intermediate_size
    apart = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    return FeedForward(
        linear(
            {f"{name}.gate_up_proj": (inner, inner)} if fused else apart, width, Split("outputs"), bias=bias, gated=True
        ),
        activation_named(config.hidden_act),
        linear({f"{name}.down_proj": width}, inner, Split("inputs"), bias=bias),
    )


def decoder_layer(
    config: DecoderConfig, index: int, attention: Attention, feed_forward: FeedForward | Mixture | None = None
) -> DecoderLayer:
    """The feed-forward network is the usual gated one, unless another is given."""
    return DecoderLayer(
        config.norm(f"model.layers.{index}.input_layernorm"),
        attention,
        config.norm(f"model.layers.{index}.post_attention_layernorm"),
        feed_forward or gated_feed_forward(config, index),
    )


def decoder_model(config: DecoderConfig, make_layer: Callable[[int], Layer]) -> Model:
    embedding = vocabulary("model.embed_tokens", config.vocab_size, config.hidden_size)
    return Model(
        embedding,
        tuple(map(make_layer, layer_range(config.num_hidden_layers))),
        config.norm("model.norm"),
        embedding if config.tie_word_embeddings else vocabulary("lm_head", config.vocab_size, config.hidden_size),
        config.max_position_embeddings,
        other_prefixes=(("model.", ""),),
    )
