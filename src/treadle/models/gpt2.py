"""GPT-2: learned positions, LayerNorm, and matrices stored transposed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import activation_named, layer_range, read_config
from treadle.models.layers import Attention, DecoderLayer, FeedForward, layer_norm, linear, vocabulary
from treadle.models.model import Model
from treadle.ops import AttentionSpec
from treadle.weights import Source, Split, Weight

# GPT-2's name for a linear layer whose matrix is stored transposed.
_conv1d = partial(linear, bias=True, transposed=True)
# From the usual names of fields to GPT-2's. Where a file has both, transformers goes by the usual one.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class GPT2Config:
    """GPT-2's fields of config.json."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def _layer(config: GPT2Config, index: int) -> DecoderLayer:
    name = f"transformer.h.{index}"
    width = config.n_embd
    heads = config.n_head
    head_size = width // heads
    inner = config.n_inner or 4 * width
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    return DecoderLayer(
        attention_norm=layer_norm(f"{name}.ln_1", width, config.layer_norm_epsilon),
        attention=Attention(
            qkv=_conv1d({f"{name}.attn.c_attn": (width, width, width)}, width, Split("outputs", heads)),
            spec=AttentionSpec(heads=heads, kv_heads=heads, head_size=head_size, scale=scale),
            output=_conv1d({f"{name}.attn.c_proj": width}, width, Split("inputs", heads)),
        ),
        feed_forward_norm=layer_norm(f"{name}.ln_2", width, config.layer_norm_epsilon),
        feed_forward=FeedForward(
            up=_conv1d({f"{name}.mlp.c_fc": inner}, width, Split("outputs")),
            activation=activation_named(config.activation_function),
            down=_conv1d({f"{name}.mlp.c_proj": width}, inner, Split("inputs")),
        ),
    )


def build(hf_config: Mapping[str, Any]) -> Model:
    renamed = {own: hf_config[usual] for usual, own in _ALIASES.items() if usual in hf_config}
    config = read_config(GPT2Config, {**hf_config, **renamed})
    if config.n_embd % config.n_head:
        raise CheckpointError(f"the model's n_head ({config.n_head}) does not divide n_embd ({config.n_embd})")
    embedding = vocabulary("transformer.wte", config.vocab_size, config.n_embd)
    positions = Source("transformer.wpe.weight", (config.n_positions,))
    return Model(
        embedding=embedding,
        layers=tuple(_layer(config, index) for index in layer_range(config.n_layer)),
        final_norm=layer_norm("transformer.ln_f", config.n_embd, config.layer_norm_epsilon),
        head=embedding if config.tie_word_embeddings else vocabulary("lm_head", config.vocab_size, config.n_embd),
        max_positions=config.n_positions,
        other_prefixes=(("transformer.", ""),),
        position_embedding=Weight((positions,), config.n_embd, role="positions"),
    )
