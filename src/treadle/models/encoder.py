"""The post-norm encoder that BERT and its relatives are. They differ mostly in the names of their tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from treadle.errors import CheckpointError
from treadle.models.config import Index, activation_named, layer_range
from treadle.models.layers import Attention, FeedForward, layer_norm, linear, vocabulary
from treadle.models.model import Model
from treadle.ops import AttentionSpec, DistanceBias, Norm, Ops, Rows
from treadle.weights import Source, Split, Weight

# The first checkpoints of BERT have TensorFlow's names for a norm's tensors.
_OTHER_SUFFIXES = (("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The fields of config.json that these encoders share, with BERT's defaults."""

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    max_position_embeddings: int = 512
    type_vocab_size: Index = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"


class LayerNames(NamedTuple):
    """The modules of a layer. Each name follows that of the layer, which has a place for the layer's index."""

    layer: str
    qkv: tuple[str, str, str]
    attention_output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str


@dataclass(frozen=True)
class EncoderLayer:
    """Attention and then a feed-forward network, each with a norm after it.

    A norm adds up its input in the same pass. So a layer leaves its last norm to the next, and begins with the one that
    ends the previous layer, or the embedding.
    """

    input_norm: Norm
    attention: Attention
    attention_norm: Norm
    feed_forward: FeedForward

    def __call__(self, ops: Ops[Rows], rows: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        rows, _ = ops.add_norm(rows, residual, self.input_norm)
        rows, _ = ops.add_norm(self.attention(ops, rows), rows, self.attention_norm)
        return self.feed_forward(ops, rows), rows


def head_size_of(width: int, heads: int) -> int:
    if width % heads:
        raise CheckpointError(f"the model's {heads} attention heads do not divide its width of {width}")
    return width // heads


def encoder_model(
    config: EncoderConfig,
    names: LayerNames,
    prefix: str,
    *,
    padding_id: int | None = None,
    distance_bias: DistanceBias | None = None,
) -> Model:
    """A checkpoint that has a head puts `prefix` before the names of the encoder's tensors."""
    width, heads = config.hidden_size, config.num_attention_heads
    head_size = head_size_of(width, heads)
    max_positions = config.max_position_embeddings - (0 if padding_id is None else padding_id + 1)
    if max_positions < 1:
        raise CheckpointError(f"the model's pad_token_id of {padding_id} leaves it no positions")

    def norm(module: str) -> Norm:
        return layer_norm(module, width, config.layer_norm_eps)

    def norm_before(index: int) -> Norm:
        return norm(f"{names.layer.format(index - 1)}.{names.output_norm}" if index else "embeddings.LayerNorm")

    def layer(index: int) -> EncoderLayer:
        name = names.layer.format(index)
        inner = config.intermediate_size
        spec = AttentionSpec(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            scale=head_size**-0.5,
            is_cached=False,
            is_bidirectional=True,
            distance_bias=distance_bias,
        )
        return EncoderLayer(
            input_norm=norm_before(index),
            attention=Attention(
                qkv=linear({f"{name}.{each}": width for each in names.qkv}, width, Split("outputs", heads), bias=True),
                spec=spec,
                output=linear({f"{name}.{names.attention_output}": width}, width, Split("inputs", heads), bias=True),
            ),
            attention_norm=norm(f"{name}.{names.attention_norm}"),
            feed_forward=FeedForward(
                up=linear({f"{name}.{names.up}": inner}, width, Split("outputs"), bias=True),
                activation=activation_named(config.hidden_act),
                down=linear({f"{name}.{names.down}": width}, inner, Split("inputs"), bias=True),
            ),
        )

    embedding = vocabulary("embeddings.word_embeddings", config.vocab_size, width)
    positions = Source("embeddings.position_embeddings.weight", (config.max_position_embeddings,))
    token_types = Source("embeddings.token_type_embeddings.weight", (config.type_vocab_size,))
    return Model(
        embedding=embedding,
        layers=tuple(layer(index) for index in layer_range(config.num_hidden_layers)),
        final_norm=norm_before(config.num_hidden_layers),
        head=embedding,
        max_positions=max_positions,
        other_prefixes=(("", prefix),),
        other_suffixes=_OTHER_SUFFIXES,
        position_embedding=Weight((positions,), width, role="positions"),
        token_type_embedding=Weight((token_types,), width, role="token_types") if config.type_vocab_size else None,
        padding_id=padding_id,
        is_encoder=True,
    )
