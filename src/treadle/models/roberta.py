"""RoBERTa, XLM-R and CamemBERT: BERT, with positions that count on from the id of the padding token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.models.bert import LAYER_NAMES
from treadle.models.config import Index, read_config
from treadle.models.encoder import EncoderConfig, encoder_model
from treadle.models.model import Model
from treadle.models.pooler import Pooler, dense
from treadle.models.pooling import LABELS_KEY


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(EncoderConfig):
    """RoBERTa's fields of config.json."""

    vocab_size: int = 50265
    pad_token_id: Index = 1


def classifier(width: int, num_labels: int) -> Pooler:
    steps = dense("classifier.dense", width, width, "tanh"), dense("classifier.out_proj", num_labels, width)
    return Pooler(("first",), steps)


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(RobertaConfig, hf_config)
    model = encoder_model(config, LAYER_NAMES, "roberta.", padding_id=config.pad_token_id)
    if num_labels := hf_config.get(LABELS_KEY):
        return replace(model, pooler=classifier(config.hidden_size, num_labels))
    return model
