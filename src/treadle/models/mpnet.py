"""MPNet: RoBERTa, with a bias on attention's scores for the distance between two tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models import bert, roberta
from treadle.models.config import read_config
from treadle.models.encoder import EncoderConfig, encoder_model
from treadle.models.model import Model
from treadle.models.pooling import LABELS_KEY
from treadle.ops import DistanceBias
from treadle.weights import Source, Weight

_LAYER_NAMES = bert.LAYER_NAMES._replace(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# transformers has these two whatever the configuration says.
_PADDING_ID = 1
_NUM_BUCKETS = 32
# The distance at which each bucket after the first begins. From 8 on, each is wider than the last by the root of 2.
_BUCKET_STARTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


@dataclass(frozen=True, kw_only=True)
class MPNetConfig(EncoderConfig):
    """MPNet's fields of config.json."""

    vocab_size: int = 30527
    relative_attention_num_buckets: int = _NUM_BUCKETS


def _bucket(distance: int) -> int:
    """Keys after the query have the second half of the buckets."""
    return sum(abs(distance) >= start for start in _BUCKET_STARTS) + (_NUM_BUCKETS // 2 if distance > 0 else 0)


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(MPNetConfig, {**hf_config, "type_vocab_size": 0})
    if config.relative_attention_num_buckets < _NUM_BUCKETS:
        raise CheckpointError(f"the model's relative_attention_num_buckets must be at least {_NUM_BUCKETS}")
    source = Source("encoder.relative_attention_bias.weight", (config.relative_attention_num_buckets,))
    reach = _BUCKET_STARTS[-1]
    bias = DistanceBias(
        table=Weight((source,), config.num_attention_heads, role="distances"),
        buckets=tuple(map(_bucket, range(-reach, reach + 1))),
    )
    model = encoder_model(config, _LAYER_NAMES, "mpnet.", padding_id=_PADDING_ID, distance_bias=bias)
    if num_labels := hf_config.get(LABELS_KEY):
        return replace(model, pooler=roberta.classifier(config.hidden_size, num_labels))
    return model
