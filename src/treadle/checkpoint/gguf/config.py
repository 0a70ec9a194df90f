"""Translates a GGUF header into the fields of config.json, so that a family reads both in the same way."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.gguf.families import FURTHER_CONFIG
from treadle.checkpoint.gguf.generation import eos_ids
from treadle.checkpoint.gguf.header import MAX_QUOTED, StoredTensor
from treadle.errors import CheckpointError
from treadle.values import DTYPES

# From GGUF's architectures to model types. Mistral's files say "llama".
MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "lfm2": "lfm2",
    "llama": "llama",
    "mistral3": "ministral3",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_WITH_EXPERTS = ("gemma4", "gpt-oss", "qwen35moe", "qwen3moe")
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
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# Far more than a head has frequencies.
_MAX_ROPE_FACTORS = 1024
# A file does not say which size of Gemma 3 it is, but its number of layers does.
_GEMMA_27B_LAYERS = 62
_GEMMA_LONG_CONTEXT_LAYERS = (34, 48, _GEMMA_27B_LAYERS)


def _picked(metadata: Mapping[str, Any], prefix: str, keys: Mapping[str, str]) -> dict[str, Any]:
    return {name: metadata[f"{prefix}.{key}"] for name, key in keys.items() if f"{prefix}.{key}" in metadata}


def architecture_of(metadata: Mapping[str, Any]) -> str:
    architecture = str(metadata.get("general.architecture"))[:MAX_QUOTED]
    if architecture not in MODEL_TYPES:
        raise CheckpointError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    return architecture


def model_config(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    architecture = architecture_of(metadata)
    if "token_embd.weight" not in tensors:
        raise CheckpointError("the GGUF file has no tensor token_embd.weight")
    config = _picked(metadata, architecture, _KEYS)
    if config.get("num_local_experts") and architecture not in _WITH_EXPERTS:
        raise CheckpointError(f"the GGUF architecture {architecture!r} is not supported with experts")
    # Ollama's Gemma 3 files, which have this key, give a cap that the model was not trained with.
    if "gemma3.rope.global.freq_base" in metadata:
        config.pop("final_logit_softcapping", None)
    config |= _head_fields(metadata, architecture, config)
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    config |= {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": metadata.get(f"{architecture}.attention.sliding_window") or None,
        "norm_topk_prob": True,
        "rope_scaling": _rope_scaling(metadata, tensors, architecture),
        "eos_token_id": eos_ids(metadata),
    }
    if further := FURTHER_CONFIG.get(architecture):
        own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
        config |= further(own, config, tensors)
    return config


def _head_fields(metadata: Mapping[str, Any], architecture: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that follow from the size of a head. Unusable values are left for the family to refuse by name."""
    width = config.get("hidden_size")
    heads = config.get("num_attention_heads")
    if type(width) is not int or type(heads) is not int or heads == 0:
        return {}
    head_size = config.get("head_dim", width // heads)
    fields = {"head_dim": head_size}
    num_rotated = metadata.get(f"{architecture}.rope.dimension_count")
    if type(num_rotated) is int and type(head_size) is int and head_size:
        # The half keeps the count right when the share is multiplied out and rounded down.
        fields["partial_rotary_factor"] = (num_rotated + 0.5) / head_size
    if architecture == "gemma3":
        is_27b = config.get("num_hidden_layers") == _GEMMA_27B_LAYERS
        fields["query_pre_attn_scalar"] = width // heads if is_27b else head_size
    return fields


def _rope_scaling(
    metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], architecture: str
) -> dict[str, Any]:
    def factors(name: str) -> list[float] | None:
        tensor = tensors.get(f"{name}.weight")
        if tensor is None:
            return None
        if tensor.type_name != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_ROPE_FACTORS:
            raise CheckpointError(f"{tensor.name} is not a short vector of F32")
        return [float(factor) for factor in tensor.map().view(DTYPES["F32"])]

    scaling = _picked(metadata, architecture, _SCALING_KEYS)
    # Llama 3's scaling comes as a divisor for each frequency, which is what longrope's factors are.
    if divisors := factors("rope_freqs"):
        return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
    if long := factors("rope_factors_long"):
        magnitude = metadata.get(f"{architecture}.rope.scaling.attn_factor")
        lists = {"short_factor": factors("rope_factors_short"), "long_factor": long}
        return scaling | lists | {"rope_type": "longrope", "attention_factor": magnitude}
    # Ollama's files of Gemma 3's larger sizes leave their scaling out.
    if architecture == "gemma3" and not scaling and metadata.get("gemma3.block_count") in _GEMMA_LONG_CONTEXT_LAYERS:
        return {"rope_type": "linear", "factor": 8.0}
    if scaling.get("rope_type", "none") == "none":
        return {"rope_type": "default"}
    return {"truncate": architecture != "gpt-oss"} | scaling
