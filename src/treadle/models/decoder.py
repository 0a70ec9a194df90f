"""The pre-norm decoder that most families are, under the tensor names that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import activation_named, layer_range
from treadle.models.layers import (
    MAX_HEAD_SIZE,
    Attention,
    DecoderLayer,
    FeedForward,
    Sublayer,
    linear,
    rms_norm,
    router,
    vocabulary,
)
from treadle.models.model import Layer, Model
from treadle.ops import AttentionSpec, Experts, Linear, Norm, Rope
from treadle.weights import Source, Split, Weight

_MAX_EXPERTS = 1 << 16
_OTHER_PREFIXES = (
    # Checkpoints that were saved without a head.
    ("model.", ""),
    # Multimodal checkpoints, in their three layouts.
    ("", "language_model."),
    ("model.", "model.language_model."),
    ("model.", "model.text_model."),
)
# Keywords of `self_attention` that were released under another name than their field of `AttentionSpec` has.
_SPEC_FIELD_ALIASES = {"lender": "kv_source", "growth": "query_scaling"}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The fields of config.json that decoders share. A family subclasses it to add fields and to change defaults."""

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
            raise CheckpointError(f"cannot run attention heads of size {size}; the limit is {MAX_HEAD_SIZE}")
        return size

    def layer_name(self, index: int) -> str:
        """What the names of that layer's tensors begin with."""
        return f"model.layers.{index}"

    def norm(self, module: str, size: int | None = None) -> Norm:
        """The RMSNorm whose weight is `{module}.weight`, of the hidden size unless `size` is given."""
        return rms_norm(module, size or self.hidden_size, self.rms_norm_eps)


def layer_type(layer_types: list[str] | None, index: int, kind: str, usually: bool) -> bool:
    """Whether a layer is of this kind, and not full attention. Without `layer_types`, the answer is `usually`."""
    if layer_types is None:
        return usually
    if index >= len(layer_types) or layer_types[index] not in ("full_attention", kind):
        raise CheckpointError(f"layer_types must say full_attention or {kind} for every layer")
    return layer_types[index] == kind


def layer_window(window: int | None, layer_types: list[str] | None, index: int, usually: bool) -> int | None:
    """`window` for a layer with sliding attention, and None for one with full attention."""
    return window if layer_type(layer_types, index, "sliding_attention", usually) else None


def check_num_experts(config: DecoderConfig, num_experts: int, top_k: int) -> None:
    if not 0 < top_k <= num_experts:
        raise CheckpointError(f"cannot choose {top_k} of {num_experts} experts")
    if (total := num_experts * config.num_hidden_layers) > _MAX_EXPERTS:
        raise CheckpointError(f"the model has {total} experts in all layers; the limit is {_MAX_EXPERTS}")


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
    gated: bool = False,
    projections: str = "qkv",
    names: tuple[str, str, str] = ("o_proj", "q_norm", "k_norm"),
    **spec_fields: Any,
) -> Attention:
    """The attention of layer `index`, under Llama's tensor names.

    `fused` reads Q, K and V from one tensor. Otherwise `projections` says which of them the checkpoint has: "qkv", "qk"
    or "q". `qkv_bias` gives them a bias even if the output has none. `names` are those of the output projection, the
    queries' norm and the keys' norm. Further keywords are fields of `AttentionSpec`.
    """
    name = f"{config.layer_name(index)}.self_attn"
    output_name, *norm_names = names
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_size

    query_rows = heads * head_size
    if gated:
        # The queries' projection also holds their gates.
        query_rows *= 2
    sections = (query_rows, kv_heads * head_size, kv_heads * head_size)
    modules: dict[str, int | tuple[int, ...]]
    if fused:
        modules = {f"{name}.qkv_proj": sections}
    else:
        modules = {f"{name}.{letter}_proj": rows for letter, rows in zip(projections, sections, strict=False)}

    norms: tuple[Norm, ...] = ()
    if head_norms:
        # A layer that projects no keys has no norm for them.
        norms = tuple(config.norm(f"{name}.{each}", head_size) for each in norm_names[: len(projections)])
    # A window as long as the context hides nothing, so it is full attention.
    if not window or window >= config.max_position_embeddings:
        window = None
    spec_fields = {_SPEC_FIELD_ALIASES.get(keyword, keyword): value for keyword, value in spec_fields.items()}

    width = config.hidden_size
    bias = config.attention_bias
    return Attention(
        qkv=linear(modules, width, Split("outputs", kv_heads), bias=bias or qkv_bias),
        spec=AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=scale or head_size**-0.5,
            rope=rope,
            window=window,
            head_norms=norms,
            gated=gated,
            **spec_fields,
        ),
        output=linear({f"{name}.{output_name}": width}, heads * head_size, Split("inputs", kv_heads), bias=bias),
    )


def gated_feed_forward(
    config: DecoderConfig,
    index: int,
    *,
    bias: bool = False,
    fused: bool = False,
    module: str = "mlp",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> FeedForward:
    """The feed-forward network of layer `index`. `fused` reads the gate and the up projection from one tensor."""
    name = f"{config.layer_name(index)}.{module}"
    gate_name, up_name, down_name = names
    width = config.hidden_size
    inner = config.intermediate_size
    modules: dict[str, int | tuple[int, ...]]
    if fused:
        modules = {f"{name}.gate_up_proj": (inner, inner)}
    else:
        modules = {f"{name}.{gate_name}": inner, f"{name}.{up_name}": inner}
    return FeedForward(
        up=linear(modules, width, Split("outputs"), bias=bias, gated=True),
        activation=activation_named(config.hidden_act),
        down=linear({f"{name}.{down_name}": width}, inner, Split("inputs"), bias=bias),
    )


def stacked_experts(
    config: DecoderConfig, module: str, router_module: str, *, count: int, top_k: int, inner: int
) -> Experts:
    """Experts that are stored stacked: one tensor has all their gate and up projections, and another all the down."""
    check_num_experts(config, count, top_k)
    width = config.hidden_size
    gate_up = Source(f"{module}.gate_up_proj", (inner, inner))
    down = Source(f"{module}.down_proj", (width,))
    return Experts(
        router=router(router_module, count, width, bias=False),
        up=Linear(Weight((gate_up,), width, Split("outputs"), gated=True, num_experts=count)),
        activation=activation_named(config.hidden_act),
        down=Linear(Weight((down,), inner, Split("inputs"), num_experts=count)),
        top_k=top_k,
        normalise=True,
    )


def decoder_layer(
    config: DecoderConfig, index: int, attention: Sublayer, feed_forward: Sublayer | None = None
) -> DecoderLayer:
    """The feed-forward network is the usual gated one, unless another is given."""
    return DecoderLayer(
        attention_norm=config.norm(f"{config.layer_name(index)}.input_layernorm"),
        attention=attention,
        feed_forward_norm=config.norm(f"{config.layer_name(index)}.post_attention_layernorm"),
        feed_forward=feed_forward or gated_feed_forward(config, index),
    )


def decoder_model(config: DecoderConfig, make_layer: Callable[[int], Layer], embedding: Weight | None = None) -> Model:
    """The model around the layers that `make_layer` builds, each from its index."""
    embedding = embedding or vocabulary("model.embed_tokens", config.vocab_size, config.hidden_size)
    head = embedding if config.tie_word_embeddings else vocabulary("lm_head", config.vocab_size, config.hidden_size)
    return Model(
        embedding=embedding,
        layers=tuple(make_layer(index) for index in layer_range(config.num_hidden_layers)),
        final_norm=config.norm("model.norm"),
        head=head,
        max_positions=config.max_position_embeddings,
        other_prefixes=_OTHER_PREFIXES,
    )
