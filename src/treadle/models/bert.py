"""BERT, which MiniLM, E5 and the smaller BGE models are too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.models.config import read_config
from treadle.models.encoder import EncoderConfig, LayerNames, encoder_model
from treadle.models.model import Model
from treadle.models.pooler import Pooler, dense
from treadle.models.pooling import LABELS_KEY

LAYER_NAMES = LayerNames(
    layer="encoder.layer.{}",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
)


def build(hf_config: Mapping[str, Any]) -> Model:
    config = read_config(EncoderConfig, hf_config)
    model = encoder_model(config, LAYER_NAMES, "bert.")
    if num_labels := hf_config.get(LABELS_KEY):
        width = config.hidden_size
        steps = dense("pooler.dense", width, width, "tanh"), dense("classifier", num_labels, width)
        return replace(model, pooler=Pooler(("first",), steps))
    return model
