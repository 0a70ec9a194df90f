"""What the headers of the hybrid families, Gemma 4 and Ministral 3 say beyond the usual keys."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from treadle.errors import CheckpointError

Values = Mapping[str, Any]


def _by_layer(values: Values, key: str) -> list[Any]:
    """A key's list with an entry for each layer or, if it has one value for all layers, a list of that one."""
    value = values.get(key)
    return value if isinstance(value, list) and value else [value]


def _positive_integer(values: Values, key: str) -> int:
    value = values.get(key)
    if type(value) is not int or value < 1:
        raise CheckpointError(f"the GGUF file has no usable {key}")
    return value


def _lfm2(values: Values, config: Values, tensors: Container[str]) -> Values:
    # A layer without KV heads is a convolution.
    kv_heads = _by_layer(values, "attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": next((count for count in kv_heads if count), None),
        "conv_L_cache": values.get("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen35(values: Values, config: Values, tensors: Container[str]) -> Values:
    num_layers = _positive_integer(values, "block_count")
    value_heads = _positive_integer(values, "ssm.time_step_rank")
    inner_size = _positive_integer(values, "ssm.inner_size")
    # The last layers may be for multi-token prediction.
    num_predicting = values.get("nextn_predict_layers")
    if type(num_predicting) is not int:
        num_predicting = 0
    is_recurrent = values.get("attention.recurrent_layers")
    layer_types = None
    if isinstance(is_recurrent, list):
        layer_types = ["linear_attention" if each else "full_attention" for each in is_recurrent]
    return {
        "num_hidden_layers": num_layers - num_predicting,
        "mtp_num_hidden_layers": num_predicting,
        "layer_types": layer_types,
        "full_attention_interval": values.get("full_attention_interval"),
        "linear_conv_kernel_dim": values.get("ssm.conv_kernel"),
        "linear_key_head_dim": values.get("ssm.state_size"),
        "linear_num_key_heads": values.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": inner_size // value_heads,
        "linear_value_heads_tiled": True,
        "num_experts": config.get("num_local_experts"),
        "shared_expert_intermediate_size": values.get("expert_shared_feed_forward_length"),
    }


def _gemma4(values: Values, config: Values, tensors: Container[str]) -> Values:
    is_windowed = _by_layer(values, "attention.sliding_window_pattern")
    inner = _by_layer(values, "feed_forward_length")
    # The first layer is windowed and the last is global, so the two ends of a list give both kinds' sizes.
    kv_heads = _by_layer(values, "attention.head_count_kv")
    first_global = next((index for index, each in enumerate(is_windowed) if not each), 0)
    # The file has a divisor for each frequency: 1 if its pair turns, and a huge one if it does not. The quarter keeps
    # the count right when the share is multiplied out and rounded down.
    divisors = config["rope_scaling"].get("long_factor", [1])
    turned = {"rope_type": "proportional", "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors)}
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_windowed],
        "head_dim": values.get("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {"all": {"head_dim": config.get("head_dim"), "num_key_value_heads": kv_heads[-1]}},
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": values.get("attention.shared_kv_layers"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": values.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(config.get("num_local_experts")),
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
        "partial_rotary_factor": None,
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": turned | {"rope_theta": config.get("rope_theta")},
            "sliding_attention": {"rope_theta": config.get("rope_local_base_freq")},
        },
    }


def _mistral3(values: Values, config: Values, tensors: Container[str]) -> Values:
    own = {
        "llama_4_scaling_beta": values.get("attention.temperature_scale"),
        "mscale_all_dim": values.get("rope.scaling.yarn_log_multiplier") or None,
    }
    return {"rope_scaling": config["rope_scaling"] | own | {"mscale": 1.0}}


# Each takes the architecture's own keys, the configuration so far and the tensors' names, and returns more of it.
FURTHER_CONFIG: dict[str, Callable[[Values, Values, Container[str]], Values]] = {
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "mistral3": _mistral3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
