"""Translates a GGUF header into the fields of config.json, so that a family reads both in the same way."""

import math
from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.gguf.encoders import ENCODERS, encoder_fields
from treadle.checkpoint.gguf.families import FURTHER_CONFIG
from treadle.checkpoint.gguf.finder import PERMUTED_HEADS
from treadle.checkpoint.gguf.header import MAX_QUOTED, StoredTensor
from treadle.checkpoint.gguf.keys import Keys, own_values
from treadle.checkpoint.gguf.ollama import ARCHITECTURES, Contents, standardised
from treadle.checkpoint.gguf.pooling import declares_pooling, label_fields, with_one_score
from treadle.checkpoint.gguf.strays import check_tensor_names
from treadle.checkpoint.unread import UNREAD_KEY
from treadle.errors import CheckpointError
from treadle.values import DTYPES

# From GGUF's architectures to model types. Mistral's files say "llama".
MODEL_TYPES = {
    "bert": "bert",
    "gemma-embedding": "gemma3_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "lfm2": "lfm2",
    "llama": "llama",
    "mistral3": "ministral3",
    "modern-bert": "modernbert",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_WITH_EXPERTS = ("gemma4", "gpt-oss", "qwen35moe", "qwen3moe")
_WITH_WINDOWS = ("gemma-embedding", "gemma3", "gemma4", "gpt-oss", "mistral3", "phi3")
# From the fields of config.json to GGUF's keys.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "no_rope_layers": "attention.rope_pattern",
    "rope_theta": "rope.freq_base",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "attn_factor": "rope.scaling.attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_LONGROPE_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.attn_factor",
}
# Far more than a head has frequencies.
_MAX_ROPE_FACTORS = 1024


def contents_of(metadata: Mapping[str, Any], tensors: dict[str, StoredTensor]) -> Contents:
    architecture = str(metadata.get("general.architecture"))[:MAX_QUOTED]
    if ARCHITECTURES.get(architecture, architecture) not in MODEL_TYPES:
        raise CheckpointError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    return with_one_score(standardised(architecture, own_values(metadata, architecture), tensors))


def model_config(contents: Contents) -> dict[str, Any]:
    architecture, tensors = contents.architecture, contents.tensors
    if "token_embd.weight" not in tensors:
        raise CheckpointError("the GGUF file has no tensor token_embd.weight")
    check_tensor_names(contents)
    keys = Keys(contents.values)
    config = {"model_type": MODEL_TYPES[architecture], "vocab_size": tensors["token_embd.weight"].shape[0]}
    if architecture in ENCODERS:
        config |= encoder_fields(architecture, keys, tensors)
    else:
        config = _decoder_config(contents, keys, config)
    # They are refused only when the model is built, so that hf_overrides can waive them.
    unread = {f"{architecture}.{key}": value for key, value in keys.unread().items()}
    return config | label_fields(contents) | unread | {UNREAD_KEY: list(unread)}


def _decoder_config(contents: Contents, keys: Keys, common: dict[str, Any]) -> dict[str, Any]:
    architecture, tensors = contents.architecture, contents.tensors
    config = common | keys.pick(_KEYS)
    if config.get("num_local_experts") and architecture not in _WITH_EXPERTS:
        raise CheckpointError(f"the GGUF architecture {architecture!r} is not supported with experts")
    config |= _head_fields(keys, architecture, config)
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    keys.expect("attention.sliding_window", config.get("max_position_embeddings"))
    keys.expect("rope.freq_base_swa", config.get("rope_theta"))
    config |= {
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": keys.get("attention.sliding_window") if architecture in _WITH_WINDOWS else None,
        "norm_topk_prob": keys.get("expert_weights_norm", True) or architecture not in _WITH_EXPERTS,
        "rope_scaling": _rope_scaling(keys, tensors, architecture),
    }
    if further := FURTHER_CONFIG.get(architecture):
        config |= further(keys, config, tensors)
    if declares_pooling(contents) and keys.get("attention.causal") is False:
        config["is_causal"] = False
    return config


def _head_fields(keys: Keys, architecture: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that follow from the size of a head. Unusable values are left for the family to refuse by name."""
    width = config.get("hidden_size")
    heads = config.get("num_attention_heads")
    if type(width) is not int or type(heads) is not int:
        return {}
    head_size = config.get("head_dim", width // heads)
    fields = {"head_dim": head_size}
    # Where rows are reordered, or a tensor says which pairs turn, rope has to span the whole head.
    if architecture in (*PERMUTED_HEADS, "gemma4"):
        keys.expect("rope.dimension_count", head_size)
    elif type(num_rotated := keys.get("rope.dimension_count")) is int and type(head_size) is int and head_size:
        # The half keeps the count right when the share is multiplied out and rounded down.
        fields["partial_rotary_factor"] = (num_rotated + 0.5) / head_size
    return fields


def _rope_scaling(keys: Keys, tensors: Mapping[str, StoredTensor], architecture: str) -> dict[str, Any]:
    def factors(name: str) -> list[float] | None:
        tensor = tensors.get(f"{name}.weight")
        if tensor is None:
            return None
        if tensor.type_name != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_ROPE_FACTORS:
            raise CheckpointError(f"{tensor.name} is not a short vector of F32")
        return [float(factor) for factor in tensor.map().view(DTYPES["F32"])]

    # Llama 3's scaling comes as a divisor for each frequency, which is what longrope's factors are.
    if divisors := factors("rope_freqs"):
        return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
    lists = {"short_factor": factors("rope_factors_short"), "long_factor": factors("rope_factors_long")}
    if any(lists.values()):
        return keys.pick(_LONGROPE_KEYS) | lists | {"rope_type": "longrope"}
    # Early files have another key for the factor, and name no kind.
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    kind = keys.get("rope.scaling.type", "linear" if factor else "none")
    if kind in ("none", "default"):
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling |= {"truncate": architecture != "gpt-oss"} | keys.pick(_YARN_KEYS)
        if _cancels_yarns_factor(scaling.get("attention_factor"), factor):
            scaling["attention_factor"] = 1.0
    return scaling


def _cancels_yarns_factor(given: Any, stretch: Any) -> bool:
    """The converter has one key for `attention_factor` and for `attn_factor`, which models set to cancel YaRN's."""
    if type(given) is not float or type(stretch) is not float:
        return False
    return math.isclose(given * (1 + 0.1 * math.log(max(1, stretch))), 1, rel_tol=1e-4)
