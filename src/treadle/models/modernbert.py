"""ModernBERT: a pre-norm encoder with rope and a gated feed-forward network. Most of its layers have a window."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.config import activation_named, layer_range, read_config
from treadle.models.decoder import layer_window
from treadle.models.encoder import head_size_of
from treadle.models.layers import Attention, DecoderLayer, FeedForward, layer_norm, linear, normed, vocabulary
from treadle.models.model import Layer, Model
from treadle.models.pooler import Pooler, dense
from treadle.models.pooling import LABELS_KEY
from treadle.models.rope import read_rope
from treadle.ops import AttentionSpec, Norm, Ops, PoolingMode, Rows
from treadle.weights import Split

_CLASSIFIER_MODES: dict[str, PoolingMode] = {"cls": "first", "mean": "mean"}


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig:
    """ModernBERT's fields of config.json. Newer files have `layer_types` and `rope_parameters`."""

    vocab_size: int = 50368
    hidden_size: int = 768
    intermediate_size: int = 1152
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    max_position_embeddings: int = 8192
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    # Half of it lies on each side of the query.
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: list[str] | None = None
    global_rope_theta: float = 160000.0
    # None is the global layers' value.
    local_rope_theta: float | None = 10000.0
    classifier_pooling: str = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    def norm(self, module: str) -> Norm:
        norm = layer_norm(module, self.hidden_size, self.norm_eps)
        return norm if self.norm_bias else replace(norm, bias=None)


@dataclass(frozen=True)
class FirstLayer:
    """ModernBERT's first layer.

    Its attention has no norm of its own. The embedding's stands there, so its output is the residual too.
    """

    embedding_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def __call__(self, ops: Ops[Rows], rows: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        embedded = normed(ops, rows, self.embedding_norm)
        rows, residual = ops.add_norm(self.attention(ops, embedded), embedded, self.feed_forward_norm)
        return self.feed_forward(ops, rows), residual


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(ModernBertConfig, hf_config)
    width, heads, inner = config.hidden_size, config.num_attention_heads, config.intermediate_size
    head_size = head_size_of(width, heads)
    local_theta = config.local_rope_theta or config.global_rope_theta
    global_rope = read_rope({**hf_config, "rope_theta": config.global_rope_theta}, head_size, "full_attention")
    local_rope = read_rope({**hf_config, "rope_theta": local_theta}, head_size, "sliding_attention")

    def layer(index: int) -> Layer:
        name = f"layers.{index}"
        usually_local = index % config.global_attn_every_n_layers != 0
        window = layer_window(config.local_attention // 2 + 1, config.layer_types, index, usually_local)
        attention = Attention(
            qkv=linear({f"{name}.attn.Wqkv": (width,) * 3}, width, Split("outputs", heads), bias=config.attention_bias),
            spec=AttentionSpec(
                heads=heads,
                kv_heads=heads,
                head_size=head_size,
                scale=head_size**-0.5,
                rope=local_rope if window else global_rope,
                window=window,
                is_cached=False,
                is_bidirectional=True,
            ),
            output=linear({f"{name}.attn.Wo": width}, width, Split("inputs", heads), bias=config.attention_bias),
        )
        feed_forward = FeedForward(
            up=linear({f"{name}.mlp.Wi": (inner, inner)}, width, Split("outputs"), bias=config.mlp_bias, gated=True),
            activation=activation_named(config.hidden_activation),
            down=linear({f"{name}.mlp.Wo": width}, inner, Split("inputs"), bias=config.mlp_bias),
        )
        feed_forward_norm = config.norm(f"{name}.mlp_norm")
        if index == 0:
            return FirstLayer(config.norm("embeddings.norm"), attention, feed_forward_norm, feed_forward)
        return DecoderLayer(config.norm(f"{name}.attn_norm"), attention, feed_forward_norm, feed_forward)

    embedding = vocabulary("embeddings.tok_embeddings", config.vocab_size, width)
    num_labels = hf_config.get(LABELS_KEY)
    return Model(
        embedding=embedding,
        layers=tuple(layer(index) for index in layer_range(config.num_hidden_layers)),
        final_norm=config.norm("final_norm"),
        head=embedding,
        max_positions=config.max_position_embeddings,
        other_prefixes=(("", "model."),),
        is_encoder=True,
        pooler=_classifier(config, num_labels) if num_labels else None,
    )


def _classifier(config: ModernBertConfig, num_labels: int) -> Pooler:
    if config.classifier_pooling not in _CLASSIFIER_MODES:
        raise CheckpointError(
            f"the model's classifier_pooling must be cls or mean, not {config.classifier_pooling!r:.99}"
        )
    width = config.hidden_size
    activation = activation_named(config.classifier_activation)
    steps = (
        dense("head.dense", width, width, activation, bias=config.classifier_bias),
        config.norm("head.norm"),
        dense("classifier", num_labels, width),
    )
    return Pooler((_CLASSIFIER_MODES[config.classifier_pooling],), steps)
