"""Translates the header of an encoder's file into the fields of config.json."""

from collections.abc import Callable, Mapping
from typing import Any

from gguf import PoolingType

from treadle.checkpoint.gguf.families import layer_types
from treadle.checkpoint.gguf.header import StoredTensor
from treadle.checkpoint.gguf.keys import Keys
from treadle.errors import CheckpointError

Tensors = Mapping[str, StoredTensor]

# From the fields of config.json to GGUF's keys.
_SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
}
_DISTILBERT_SIZES = {
    "max_position_embeddings": "context_length",
    "dim": "embedding_length",
    "hidden_dim": "feed_forward_length",
    "n_layers": "block_count",
    "n_heads": "attention.head_count",
}
_MODERN_BERT_KEYS = {
    "hidden_activation": "hidden_activation",
    "global_rope_theta": "rope.freq_base",
    "local_rope_theta": "rope.freq_base_swa",
    "local_attention": "attention.sliding_window",
    "classifier_activation": "classifier.activation",
}
_CLASSIFIER_POOLING: dict[int, str] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls"}


def _bert(keys: Keys, tensors: Tensors) -> dict[str, Any]:
    """RoBERTa and XLM-R are BERT here, since the converter has cut off the positions that they skip."""
    token_types = tensors.get("token_types.weight")
    # Only DistilBERT has no token types. Its head has ReLU where the others have tanh, which no key says.
    if token_types is None and "cls.weight" in tensors:
        return keys.pick(_DISTILBERT_SIZES) | {"model_type": "distilbert"}
    return keys.pick(_SIZES) | {
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "type_vocab_size": token_types.num_rows if token_types else 0,
    }


def _modern_bert(keys: Keys, tensors: Tensors) -> dict[str, Any]:
    pattern = keys.get("attention.sliding_window_pattern") if keys.get("attention.sliding_window") else 1
    # Early files lack the key, and llama.cpp then takes the mean.
    pooling = keys.get("classifier.pooling_type", PoolingType.MEAN)
    pooling_name = _CLASSIFIER_POOLING.get(pooling) if isinstance(pooling, int) else None
    return keys.pick(_SIZES | _MODERN_BERT_KEYS) | {
        # The converter takes the field that the model reads, `norm_eps`, for an RMS norm's.
        "norm_eps": keys.get("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon")),
        "layer_types": layer_types(pattern),
        "global_attn_every_n_layers": None if isinstance(pattern, list) else pattern,
        "norm_bias": "output_norm.bias" in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
        "classifier_pooling": pooling_name or pooling,
    }


ENCODERS: dict[str, Callable[[Keys, Tensors], dict[str, Any]]] = {"bert": _bert, "modern-bert": _modern_bert}


def encoder_fields(architecture: str, keys: Keys, tensors: Tensors) -> dict[str, Any]:
    if keys.get("attention.causal"):
        raise CheckpointError(f"the GGUF architecture {architecture!r} is not supported with attention.causal")
    heads = keys.get("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    if type(heads) is int:
        keys.expect("attention.key_length", tensors["token_embd.weight"].shape[-1] // heads)
    return ENCODERS[architecture](keys, tensors)
