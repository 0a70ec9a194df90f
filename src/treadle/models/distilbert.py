"""DistilBERT: BERT under other names, and without token types."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.models.config import read_config
from treadle.models.encoder import EncoderConfig, LayerNames, encoder_model
from treadle.models.model import Model
from treadle.models.pooler import Pooler, dense
from treadle.models.pooling import LABELS_KEY

_LAYER_NAMES = LayerNames(
    layer="transformer.layer.{}",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
)


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig:
    """DistilBERT's fields of config.json. Sinusoidal positions need none, since their table is stored."""

    vocab_size: int = 30522
    dim: int = 768
    hidden_dim: int = 3072
    n_layers: int = 6
    n_heads: int = 12
    max_position_embeddings: int = 512
    activation: str = "gelu"


def build(hf_config: Mapping[str, Any]) -> Model:
    own = read_config(DistilBertConfig, hf_config)
    config = EncoderConfig(
        vocab_size=own.vocab_size,
        hidden_size=own.dim,
        intermediate_size=own.hidden_dim,
        num_hidden_layers=own.n_layers,
        num_attention_heads=own.n_heads,
        max_position_embeddings=own.max_position_embeddings,
        type_vocab_size=0,
        hidden_act=own.activation,
    )
    model = encoder_model(config, _LAYER_NAMES, "distilbert.")
    if num_labels := hf_config.get(LABELS_KEY):
        steps = dense("pre_classifier", own.dim, own.dim, "relu"), dense("classifier", num_labels, own.dim)
        return replace(model, pooler=Pooler(("first",), steps))
    return model
