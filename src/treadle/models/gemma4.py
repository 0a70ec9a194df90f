"""Gemma 4's text model.

Its global layers have larger heads than its windowed ones. The small sizes let their last layers read the keys and
values of earlier ones, and give every layer an embedding of its own; one of the large sizes has experts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import Index, activation_named, read_config
from treadle.models.decoder import (
    DecoderConfig,
    decoder_model,
    gated_feed_forward,
    layer_type,
    self_attention,
    stacked_experts,
)
from treadle.models.layers import Attention, FeedForward, linear, normed, vector, vocabulary
from treadle.models.model import Model
from treadle.models.rope import read_rope
from treadle.ops import Activation, AttentionSpec, Experts, Linear, Norm, Ops, Rows
from treadle.weights import Weight

# Without `layer_types`, one layer in so many is global.
_GLOBAL_INTERVAL = 6
_USUAL_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(DecoderConfig):
    """Gemma 4's fields of config.json. Those named "global" are for the layers with full attention."""

    head_dim: int | None = 256
    max_position_embeddings: int = 131072
    hidden_act: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: int = 512
    layer_types: list[str] | None = None
    final_logit_softcapping: float | None = None
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: Index = 256
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None
    # With "vision", the windowed layers see whole images. Any other value is for settings.py to judge.
    use_bidirectional_attention: bool | str | None = None


@dataclass(frozen=True)
class LayerInputs:
    """The two ingredients of the per-layer embeddings: a projection of the token's embedding, and a row of a table.

    Each holds the columns of all layers side by side, so it is computed once in a step.
    """

    embedding: Weight
    projection: Linear
    table: Weight

    def __call__(self, ops: Ops[Rows]) -> tuple[Rows, Rows]:
        # The reference multiplies the embedding by sqrt(hidden_size) and divides the projection by it, which cancels.
        # An image's vectors are only divided.
        embedded = ops.place_images(ops.all_reduce(ops.embed(self.embedding)), (self.embedding.inputs or 1) ** -0.5)
        return ops.linear(embedded, self.projection), ops.embed(self.table)


@dataclass(frozen=True)
class LayerEmbedding:
    """One layer's own embedding of the token, gated by the hidden state and projected to the hidden size."""

    inputs: LayerInputs
    columns: range
    input_norm: Norm
    gate: Linear
    activation: Activation
    output: Linear
    output_norm: Norm

    def __call__(self, ops: Ops[Rows], hidden: Rows) -> Rows:
        all_projected, all_looked_up = ops.once(self.inputs)
        projected = ops.take_columns(all_projected, self.columns)
        looked_up = ops.take_columns(all_looked_up, self.columns)
        projected = normed(ops, projected, self.input_norm)
        looked_up = ops.scale(looked_up, len(self.columns) ** 0.5)
        embedded = ops.add(projected, looked_up)
        gates = ops.linear(hidden, self.gate, self.activation)
        # Dividing by sqrt(2) gives the sum of the two the variance of one.
        gated = ops.multiply(gates, ops.scale(embedded, 0.5**0.5))
        return normed(ops, ops.linear(gated, self.output), self.output_norm)


@dataclass(frozen=True)
class SideExperts:
    """Experts that run beside the dense feed-forward network. They read the residual, and the two outputs are added."""

    experts: Experts
    router_norm: Norm
    input_norm: Norm
    output_norm: Norm
    dense_norm: Norm

    def __call__(self, ops: Ops[Rows], dense: Rows, residual: Rows) -> Rows:
        width = self.router_norm.weight.rows
        for_router = ops.scale(normed(ops, residual, self.router_norm), width**-0.5)
        for_experts = normed(ops, residual, self.input_norm)
        mixed = ops.all_reduce(ops.experts(for_experts, self.experts, for_router))
        return ops.add(normed(ops, dense, self.dense_norm), normed(ops, mixed, self.output_norm))


@dataclass(frozen=True)
class Gemma4Layer:
    """Attention and a feed-forward network, each between two norms, and then any per-layer embedding."""

    attention: Attention
    feed_forward: FeedForward
    input_norm: Norm
    post_attention_norm: Norm
    pre_feed_forward_norm: Norm
    post_feed_forward_norm: Norm
    experts: SideExperts | None
    embedding: LayerEmbedding | None
    # One number, which multiplies the whole hidden state.
    scale: Weight

    def __call__(self, ops: Ops[Rows], rows: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        rows, residual = ops.add_norm(rows, residual, self.input_norm)
        rows = normed(ops, self.attention(ops, rows), self.post_attention_norm)
        rows, residual = ops.add_norm(rows, residual, self.pre_feed_forward_norm)
        rows = self.feed_forward(ops, rows)
        if self.experts:
            rows = self.experts(ops, rows, residual)
        rows = normed(ops, rows, self.post_feed_forward_norm)
        if self.embedding:
            residual = ops.add(rows, residual)
            rows = self.embedding(ops, residual)
        return ops.scale(rows, self.scale), ops.scale(residual, self.scale)


def _global_sizes(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """The head size and the KV heads of the global layers. Newer files list these by layer, in `per_layer_config`."""
    listed = hf_config.get("per_layer_config")
    if listed is None:
        # In older files, num_global_key_value_heads counts only where the keys serve as values.
        return {} if hf_config.get("attention_k_eq_v") else {"num_global_key_value_heads": None}
    sizes: Any = next(iter(listed.values()), {}) if isinstance(listed, Mapping) else None
    if not isinstance(sizes, Mapping) or any(each != sizes for each in listed.values()):
        raise CheckpointError("per_layer_config is supported only with the same sizes for every global layer")
    if others := sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise CheckpointError(f"per_layer_config is not supported with {min(others)!r}")
    return {
        "global_head_dim": {**hf_config, **sizes}.get("head_dim"),
        "num_global_key_value_heads": sizes.get("num_key_value_heads"),
    }


def _layer_inputs(config: Gemma4Config, embedding: Weight) -> LayerInputs:
    num_columns = config.num_hidden_layers * config.hidden_size_per_layer_input
    table = vocabulary("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, num_columns)
    return LayerInputs(
        embedding=embedding,
        projection=linear({"model.per_layer_model_projection": num_columns}, config.hidden_size, None, bias=False),
        # The table is huge and a step reads few of its rows, so it stays in its file.
        table=replace(table, split=None, role="mapped"),
    )


def _layer_embedding(config: Gemma4Config, index: int, inputs: LayerInputs, input_norm: Norm) -> LayerEmbedding:
    name = f"model.layers.{index}"
    width = config.hidden_size
    size = config.hidden_size_per_layer_input
    return LayerEmbedding(
        inputs=inputs,
        columns=range(index * size, (index + 1) * size),
        input_norm=input_norm,
        gate=linear({f"{name}.per_layer_input_gate": size}, width, None, bias=False),
        activation=activation_named(config.hidden_act),
        output=linear({f"{name}.per_layer_projection": width}, size, None, bias=False),
        output_norm=config.norm(f"{name}.post_per_layer_input_norm"),
    )


def _side_experts(config: Gemma4Config, index: int) -> SideExperts:
    name = f"model.layers.{index}"
    count = config.num_experts or 0
    experts = stacked_experts(
        config,
        f"{name}.experts",
        f"{name}.router.proj",
        count=count,
        top_k=config.top_k_experts or 0,
        inner=config.moe_intermediate_size or 0,
    )
    return SideExperts(
        experts=replace(experts, scales=vector(f"{name}.router.per_expert_scale", count)),
        router_norm=Norm(vector(f"{name}.router.scale", config.hidden_size), config.rms_norm_eps),
        input_norm=config.norm(f"{name}.pre_feedforward_layernorm_2"),
        output_norm=config.norm(f"{name}.post_feedforward_layernorm_2"),
        dense_norm=config.norm(f"{name}.post_feedforward_layernorm_1"),
    )


def _is_windowed(config: Gemma4Config, index: int) -> bool:
    """The last layer is global, whatever `layer_types` says."""
    usually = (index + 1) % _GLOBAL_INTERVAL != 0
    return layer_type(config.layer_types, index, "sliding_attention", usually) and index < config.num_hidden_layers - 1


def _attention(
    config: Gemma4Config, hf_config: Mapping[str, Any], index: int, is_windowed: bool, kv_source: AttentionSpec | None
) -> Attention:
    if not is_windowed:
        kv_heads = config.num_global_key_value_heads or config.num_key_value_heads
        config = replace(config, head_dim=config.global_head_dim, num_key_value_heads=kv_heads)
    if kv_source:
        projections = "q"
    elif config.attention_k_eq_v and not is_windowed:
        projections = "qk"
    else:
        projections = "qkv"
    with_ropes = {**hf_config, "rope_parameters": hf_config.get("rope_parameters") or _USUAL_ROPES}
    return self_attention(
        config,
        index,
        read_rope(with_ropes, config.head_size, "sliding_attention" if is_windowed else "full_attention"),
        window=config.sliding_window if is_windowed else None,
        scale=1.0,
        head_norms=True,
        projections=projections,
        value_norm=True,
        kv_source=kv_source,
        sees_whole_images=is_windowed and config.use_bidirectional_attention == "vision",
    )


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(
        Gemma4Config, {**hf_config, "hidden_act": hf_config.get("hidden_activation"), **_global_sizes(hf_config)}
    )
    has_layer_embeddings = config.hidden_size_per_layer_input > 0
    if has_layer_embeddings and config.vocab_size_per_layer_input < config.vocab_size:
        raise CheckpointError("the per-layer embeddings do not cover the vocabulary")
    embedding = vocabulary("model.embed_tokens", config.vocab_size, config.hidden_size)
    inputs = _layer_inputs(config, embedding)
    input_norm = config.norm("model.per_layer_projection_norm", config.hidden_size_per_layer_input)
    # By whether it is windowed, the latest layer that has a cache of its own.
    kv_sources: dict[bool, AttentionSpec] = {}

    def layer(index: int) -> Gemma4Layer:
        name = f"model.layers.{index}"
        is_windowed = _is_windowed(config, index)
        shares_kv = index >= config.num_hidden_layers - config.num_kv_shared_layers
        if shares_kv and is_windowed not in kv_sources:
            raise CheckpointError("num_kv_shared_layers leaves a layer with no keys and values to read")
        kv_source = kv_sources[is_windowed] if shares_kv else None
        attention = _attention(config, hf_config, index, is_windowed, kv_source)
        if not shares_kv:
            kv_sources[is_windowed] = attention.spec
        inner = config.intermediate_size
        if shares_kv and config.use_double_wide_mlp:
            inner *= 2
        return Gemma4Layer(
            attention=attention,
            feed_forward=gated_feed_forward(replace(config, intermediate_size=inner), index),
            input_norm=config.norm(f"{name}.input_layernorm"),
            post_attention_norm=config.norm(f"{name}.post_attention_layernorm"),
            pre_feed_forward_norm=config.norm(f"{name}.pre_feedforward_layernorm"),
            post_feed_forward_norm=config.norm(f"{name}.post_feedforward_layernorm"),
            experts=_side_experts(config, index) if config.enable_moe_block else None,
            embedding=_layer_embedding(config, index, inputs, input_norm) if has_layer_embeddings else None,
            scale=vector(f"{name}.layer_scalar", 1),
        )

    return replace(
        decoder_model(config, layer, embedding),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def build_unified(hf_config: Mapping[str, Any]) -> Model:
    """The text model of `gemma4_unified` checkpoints, which differs only in its defaults."""
    defaults = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262144}
    return build({**defaults, "use_bidirectional_attention": "vision", **hf_config})
