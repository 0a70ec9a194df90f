"""What the headers of some families say beyond the usual keys."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from treadle.checkpoint import IMPLIED_KEY
from treadle.checkpoint.gguf.keys import Keys
from treadle.errors import CheckpointError

Values = Mapping[str, Any]

# A file does not say which size of Gemma 3 it is, but its number of layers does: 4B, 12B or 27B.
GEMMA3_LARGER_LAYERS = (34, 48, 62)
# Nor does it say whether Gemma 4 reads an image in both directions. As in llama.cpp, all do but E2B and E4B.
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)
_USUAL_ROPE_SECTIONS = [11, 11, 10, 0]
_HUGE_DIVISOR = 1e20


def _by_layer(keys: Keys, key: str) -> list[Any]:
    """A key's list with an entry for each layer or, if it has one value for all layers, a list of that one."""
    value = keys.get(key)
    return value if isinstance(value, list) and value else [value]


def layer_types(flags: Any, kind: str = "sliding_attention") -> list[str] | None:
    """From a list that says which layers are of this kind. The others have full attention."""
    if not isinstance(flags, list):
        return None
    return [kind if each else "full_attention" for each in flags]


def _gemma3(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    pattern = keys.get("attention.sliding_window_pattern")
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    is_27b = config.get("num_hidden_layers") == GEMMA3_LARGER_LAYERS[-1]
    return {
        "query_pre_attn_scalar": width // heads if is_27b else config["head_dim"],
        "rope_local_base_freq": keys.get("rope.freq_base_swa"),
        "layer_types": layer_types(pattern),
        "sliding_window_pattern": None if isinstance(pattern, list) else pattern,
    }


def _gemma_embedding(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    # It sees in both directions whatever the key says, as in llama.cpp.
    keys.ignore("attention.causal")
    return {**_gemma3(keys, config, tensors), "use_bidirectional_attention": True}


def _gpt_oss(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    key = "attention.sliding_window_pattern"
    # A number is the distance between layers of full attention.
    pattern = keys.get(key, 2)
    if pattern != 2 and not isinstance(pattern, list):
        raise CheckpointError(f"the GGUF file has no usable {key}")
    return {"layer_types": layer_types(pattern)}


def _lfm2(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    # A layer without KV heads is a convolution.
    kv_heads = _by_layer(keys, "attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": next((count for count in kv_heads if count), None),
        "conv_L_cache": keys.get("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen35(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    num_layers = keys.size("block_count")
    value_heads = keys.size("ssm.time_step_rank")
    inner_size = keys.size("ssm.inner_size")
    # The last layers may be for multi-token prediction.
    num_predicting = keys.size("nextn_predict_layers") if keys.get("nextn_predict_layers") else 0
    is_recurrent = keys.get("attention.recurrent_layers")
    if not isinstance(is_recurrent, list | None):
        raise CheckpointError("the GGUF file has no usable attention.recurrent_layers")
    scaling = config["rope_scaling"]
    if (sections := keys.get("rope.dimension_sections", _USUAL_ROPE_SECTIONS)) != _USUAL_ROPE_SECTIONS:
        scaling = scaling | {"mrope_section": sections}
    return {
        "rope_scaling": scaling,
        "num_hidden_layers": num_layers - num_predicting,
        "mtp_num_hidden_layers": num_predicting,
        "layer_types": layer_types(is_recurrent, "linear_attention"),
        "full_attention_interval": keys.get("full_attention_interval"),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_key_head_dim": keys.get("ssm.state_size"),
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": inner_size // value_heads,
        "linear_value_heads_tiled": keys.get("ssm.v_head_reordered", True),
        "num_experts": config.get("num_local_experts"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


def _gemma4(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    is_windowed = _by_layer(keys, "attention.sliding_window_pattern")
    inner = _by_layer(keys, "feed_forward_length")
    # The first layer is windowed and the last is global, so the two ends of a list give both kinds' sizes.
    kv_heads = _by_layer(keys, "attention.head_count_kv")
    first_global = next((index for index, each in enumerate(is_windowed) if not each), 0)
    keys.expect("rope.dimension_count_swa", keys.get("attention.key_length_swa"))
    is_causal = config.get("hidden_size") in _CAUSAL_GEMMA4_WIDTHS
    return {
        IMPLIED_KEY: {} if is_causal else {"use_bidirectional_attention": "vision"},
        "layer_types": layer_types(is_windowed),
        "head_dim": keys.get("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {"all": {"head_dim": config.get("head_dim"), "num_key_value_heads": kv_heads[-1]}},
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(config.get("num_local_experts")),
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": _proportional_rope(config["rope_scaling"]) | {"rope_theta": config.get("rope_theta")},
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa")},
        },
    }


def _proportional_rope(scaling: dict[str, Any]) -> dict[str, Any]:
    """The file has a divisor for each frequency: 1 if its pair turns, and a huge one if it does not."""
    divisors = scaling.get("long_factor")
    if not divisors:
        return scaling
    num_turned = divisors.count(1)
    if min(divisors[num_turned:], default=_HUGE_DIVISOR) < _HUGE_DIVISOR:
        raise CheckpointError("Gemma 4's rope_freqs.weight may only stop the slowest pairs from turning")
    # The quarter keeps the count right when the share is multiplied out and rounded down.
    return {"rope_type": "proportional", "partial_rotary_factor": (num_turned + 0.25) / len(divisors)}


def _mistral3(keys: Keys, config: Values, tensors: Container[str]) -> Values:
    scaling = dict(config["rope_scaling"])
    if scaling["rope_type"] == "yarn":
        scaling |= {"mscale": 1.0, "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier")}
    if beta := keys.get("attention.temperature_scale"):
        scaling["llama_4_scaling_beta"] = beta
        scaling["original_max_position_embeddings"] = keys.get("rope.scaling.original_context_length")
    return {"rope_scaling": scaling}


# Each takes the architecture's own keys, the configuration so far and the tensors' names, and returns more of it.
FURTHER_CONFIG: dict[str, Callable[[Keys, Values, Container[str]], Values]] = {
    "gemma-embedding": _gemma_embedding,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "mistral3": _mistral3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
