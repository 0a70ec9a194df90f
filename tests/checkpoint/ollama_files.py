"""Writes a checkpoint as the converter in Ollama's `convert` package does, but for the vocabulary.

Each function below takes a text model's configuration and its tensors, under Ollama's names. It changes the tensors,
and returns the architecture's keys. Where the converter has changed, `early` gives the layout of the published blobs.
"""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

_NAMES = {
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.embed_tokens": "token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.norm": "output_norm",
    "model.embedding_norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate.": "ffn_gate_inp.",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}
_GEMMA_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection.": "proj.",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "layer_scalar": "layer_output_scale.weight",
}
_GPT_OSS_NAMES = {
    "self_attn.o_proj": "attn_out",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj_": "ffn_gate_up_exps.",
    "mlp.experts.down_proj_": "ffn_down_exps.",
}
_LFM2_NAMES = {
    "operator_norm": "attn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{each}_layernorm": f"attn_{each}_norm" for each in "qk"},
    **{f"conv.{each}": f"shortconv.{each}" for each in ("conv", "in_proj", "out_proj")},
    **{f"feed_forward.w{number}": f"ffn_{each}" for number, each in enumerate(("gate", "down", "up"), 1)},
}
_QWEN35_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
}
_SIGHT = {"vision.block_count": 1, "vision.embedding_length": 8, "vision.attention.layer_norm_epsilon": 1e-6}


def _sizes(config):
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps") or config["norm_eps"],
    }


def _head_sizes(size):
    return {"attention.key_length": size, "attention.value_length": size}


def _usual(config):
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return _sizes(config) | _head_sizes(size) | {"rope.freq_base": config["rope_parameters"]["rope_theta"]}


def _kv_heads_by_layer(config):
    return [config["num_key_value_heads"] * (kind == "full_attention") for kind in config["layer_types"]]


def _ending(tensors, *endings):
    return [name for name in tensors if name.endswith(endings)]


def _add_sight(tensors):
    tensors |= {name: torch.ones(8, 8) for name in ("v.blk.0.attn_q.weight", "v.patch_embd.weight", "mm.0.weight")}
    tensors["v.blk.0.attn_q.bias"] = torch.ones(8)


def _pair_rotated_rows(config, tensors):
    for name in _ending(tensors, "attn_q.weight", "attn_k.weight"):
        halves = tensors[name].unflatten(0, (-1, 2, config["head_dim"] // 2))
        tensors[name] = halves.transpose(1, 2).flatten(0, 2)


def _stack_experts(tensors):
    """From a tensor for each expert, or from transformers' two stacks."""
    for name in _ending(tensors, "mlp.experts.gate_up_proj"):
        for projection, half in zip(("gate", "up"), tensors.pop(name).chunk(2, 1), strict=True):
            tensors[name.replace("mlp.experts.gate_up_proj", f"ffn_{projection}_exps.weight")] = half
    for name in _ending(tensors, "mlp.experts.down_proj"):
        tensors[name.replace("mlp.experts.down_proj", "ffn_down_exps.weight")] = tensors.pop(name)
    for name in list(tensors):
        if first := re.fullmatch(r"(blk\.\d+)\.mlp\.experts\.0\.(\w+)_proj\.weight", name):
            count = len(tensors[f"{first[1]}.ffn_gate_inp.weight"])
            each = [tensors.pop(name.replace("experts.0.", f"experts.{index}.")) for index in range(count)]
            tensors[f"{first[1]}.ffn_{first[2]}_exps.weight"] = torch.stack(each)


def _llama(config, tensors, early):
    _pair_rotated_rows(config, tensors)
    rope = config["rope_parameters"]
    count = config["hidden_size"] // config["num_attention_heads"]
    if rope["rope_type"] == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, count, 2) / count)
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        tensors["rope_freqs.weight"] = torch.tensor(1 / (kept + (1 - kept) / rope["factor"]))
    own = {"vocab_size": config["vocab_size"], "rope.dimension_count": count, "attention.head_dim": config["head_dim"]}
    return _usual(config) | own


def _mistral3(config, tensors, early):
    _pair_rotated_rows(config, tensors)
    _add_sight(tensors)
    rope = config["rope_parameters"]
    # Mistral Small has no scaling, and gets an empty type and zeros.
    keys = {f"rope.scaling.{name}": rope.get(name, 0.0) for name in ("factor", "beta_fast", "beta_slow")}
    keys["rope.scaling.type"] = "yarn" if "factor" in rope else ""
    optional = {
        "mscale": "rope.scaling.mscale",
        "mscale_all_dim": "rope.scaling.mscale_all_dim",
        "original_max_position_embeddings": "rope.scaling.original_context_length",
        "llama_4_scaling_beta": "rope.scaling_beta",
    }
    keys |= {key: rope[name] for name, key in optional.items() if name in rope}
    images = {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_hidden_act": "gelu"}
    return _usual(config) | keys | _SIGHT | images | {"rope.dimension_count": config["head_dim"]}


def _phi3(config, tensors, early):
    rope = config["rope_parameters"]
    original = config["original_max_position_embeddings"]
    tensors |= {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    stretch = config["max_position_embeddings"] / original
    return _sizes(config) | {
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": float(np.sqrt(1 + np.log(stretch) / np.log(original))),
        "attention.sliding_window": config["sliding_window"],
    }


def _qwen2(config, tensors, early):
    return _sizes(config) | {"rope.freq_base": config["rope_parameters"]["rope_theta"]}


def _qwen3(config, tensors, early):
    if "num_local_experts" not in config:
        return _usual(config)
    _stack_experts(tensors)
    return _usual(config) | {
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "norm_top_k_prob": config["norm_topk_prob"],
    }


def _gemma3(config, tensors, early):
    tensors |= {name: tensors[name].float() + 1 for name in _ending(tensors, "_norm.weight")}
    keys = _sizes(config) | _head_sizes(config["head_dim"]) | {"attention.sliding_window": config["sliding_window"]}
    # The sizes that can see get no key about rope, and no epsilon.
    if config["num_hidden_layers"] in (34, 48, 62):
        _add_sight(tensors)
        del keys["attention.layer_norm_rms_epsilon"]
        return keys | _SIGHT | {"mm.tokens_per_image": 256}
    rope, local_rope = (config["rope_parameters"][f"{each}_attention"] for each in ("full", "sliding"))
    keys["rope.local.freq_base"] = local_rope["rope_theta"]
    if early:
        return keys | {"rope.global.freq_base": rope["rope_theta"], "final_logit_softcapping": 30.0}
    if rope["rope_type"] == "yarn":
        keys |= {f"rope.scaling.{name}": rope[name] for name in ("factor", "beta_fast", "beta_slow")}
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.extrapolation_factor": 1.0}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if cap := config["final_logit_softcapping"]:
        keys["final_logit_softcapping"] = cap
    pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
    return keys | {"rope.freq_base": rope["rope_theta"], "attention.sliding_window_pattern": pattern}


def _gemma4(config, tensors, early):
    _add_sight(tensors)
    tensors["a.blk.0.attn_q.weight"] = torch.ones(8, 8)
    rope, local_rope = (config["rope_parameters"][f"{each}_attention"] for each in ("full", "sliding"))
    sizes = config | next(iter(config["per_layer_config"].values()))
    size, local_size = sizes["head_dim"], config["head_dim"]
    is_turned = torch.arange(size // 2) < int(size * rope["partial_rotary_factor"] / 2)
    tensors["rope_freqs.weight"] = torch.where(is_turned, 1.0, 1e30)
    pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
    first_shared = len(pattern) - config["num_kv_shared_layers"]
    # Google's checkpoints have projections that the layers with a shared cache never use.
    for index in range(first_shared, len(pattern)):
        for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
            tensors[f"blk.{index}.{name}"] = tensors[f"blk.0.{name}"]
    keys = _sizes(config) | _head_sizes(size) | _SIGHT
    keys |= {
        "audio.block_count": 1,
        "attention.key_length_swa": local_size,
        "attention.value_length_swa": local_size,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": pattern,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": size,
        "rope.freq_base_swa": local_rope["rope_theta"],
        "rope.dimension_count_swa": local_size,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
    }
    if config["use_double_wide_mlp"] and config["num_kv_shared_layers"]:
        inner = config["intermediate_size"]
        keys["feed_forward_length"] = [inner * (1 + (index >= first_shared)) for index in range(len(pattern))]
    if sizes["num_key_value_heads"] != config["num_key_value_heads"]:
        keys["attention.head_count_kv"] = [(config if each else sizes)["num_key_value_heads"] for each in pattern]
    if config["enable_moe_block"]:
        keys |= {"expert_count": config["num_experts"], "expert_used_count": config["top_k_experts"]}
        keys["expert_feed_forward_length"] = config["moe_intermediate_size"]
    if early:
        for name in _ending(tensors, "ffn_down_exps.scale"):
            tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
        for name in _ending(tensors, "ffn_gate_up_exps.weight"):
            for projection, half in zip(("gate", "up"), tensors.pop(name).chunk(2, 1), strict=True):
                tensors[name.replace("gate_up", projection)] = half
    return keys


def _lfm2(config, tensors, early):
    tensors |= {name: tensors[name].squeeze(1) for name in _ending(tensors, "shortconv.conv.weight")}
    own = {"attention.head_count_kv": _kv_heads_by_layer(config), "shortconv.l_cache": config["conv_L_cache"]}
    return _usual(config) | own | {"vocab_size": config["vocab_size"]}


def _qwen35(config, tensors, early):
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    num_values = value_heads * config["linear_value_head_dim"]

    def tiled(tensor, count):
        """Of the last `count` rows: first one value head of every key head, then the next."""
        grouped = tensor[-count:].unflatten(0, (key_heads, value_heads // key_heads, -1))
        return torch.cat([tensor[:-count], grouped.transpose(0, 1).flatten(0, 2)])

    _stack_experts(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_norm.weight") and "ssm_norm" not in name:
            tensors[name] = tensor.float() + 1
        elif name.endswith(("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")):
            tensors[name] = tiled(tensor.squeeze(1), num_values)
        elif name.endswith(("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt")):
            tensors[name] = tiled(tensor, value_heads)
        elif name.endswith("ssm_a"):
            tensors[name] = tiled(-tensor.float().exp(), value_heads)
        elif name.endswith("ssm_out.weight"):
            tensors[name] = tiled(tensor.T, num_values).T
    _add_sight(tensors)
    keys = _usual(config) | _SIGHT
    keys |= {
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]),
        **{key: [2, 1, 1] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")},
        "rope.mrope_interleaved": True,
        "ssm.inner_size": num_values,
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.v_head_reordered": True,
        "image_token_id": 5,
        "vision_start_token_id": 6,
    }
    if "num_experts" in config:
        keys |= {"expert_count": config["num_experts"], "expert_used_count": config["num_experts_per_tok"]}
        keys["expert_feed_forward_length"] = config["moe_intermediate_size"]
        keys["expert_shared_feed_forward_length"] = config["shared_expert_intermediate_size"]
    if early:
        tensors["mtp.layers.0.attn_q.weight"] = torch.ones(8, 8)
        return keys | {"attention.head_count_kv": _kv_heads_by_layer(config)}
    tensors |= {f"{name}.bias": tensors.pop(name) for name in _ending(tensors, "ssm_dt")}
    return keys | {"full_attention_interval": config["layer_types"].index("full_attention") + 1}


def _gptoss(config, tensors, early):
    for name in _ending(tensors, ".blocks"):
        codes, scales = tensors.pop(name), tensors.pop(name.replace("blocks", "scales"))
        if not early:
            # OpenAI has two neighbours in a byte, and ggml inputs i and i + 16.
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
            codes = nibbles[..., :16] | nibbles[..., 16:] << 4
        tensors[name.replace("blocks", "weight")] = torch.cat([scales[..., None], codes], -1).flatten(-2)
    if early:
        # From OpenAI's own checkpoint, which has one projection for Q, K and V.
        for name in _ending(tensors, "attn_q.weight", "attn_q.bias"):
            parts = [tensors.pop(name.replace("attn_q", f"attn_{each}")) for each in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    else:
        for name in _ending(tensors, "gate_up_exps.weight", "gate_up_exps.bias"):
            both = tensors.pop(name)
            tensors |= {name.replace("gate_up", "gate"): both[:, 0::2], name.replace("gate_up", "up"): both[:, 1::2]}
    rope = config["rope_parameters"]
    return _usual(config) | {
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "attention.sliding_window": config["sliding_window"],
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


_CONVERTERS = {
    "gemma3": (_gemma3, _GEMMA_NAMES),
    "gemma4": (_gemma4, _GEMMA_NAMES),
    "gptoss": (_gptoss, _GPT_OSS_NAMES),
    "lfm2": (_lfm2, _LFM2_NAMES),
    "llama": (_llama, {}),
    "mistral3": (_mistral3, {}),
    "phi3": (_phi3, {}),
    "qwen2": (_qwen2, {}),
    "qwen3": (_qwen3, {}),
    "qwen35": (_qwen35, _QWEN35_NAMES),
    "qwen35moe": (_qwen35, _QWEN35_NAMES),
    "qwen3moe": (_qwen3, {}),
}


def write_blob(folder, architecture, early=False, keys=None, tensors=None):
    """Converts the bfloat16 checkpoint in `folder`, and adds any further `keys` and `tensors`. Returns the path."""
    convert, own_names = _CONVERTERS[architecture]
    names = _NAMES | own_names
    pattern = "|".join(map(re.escape, names))
    stored = load_file(folder / "model.safetensors")
    stored = {re.sub(pattern, lambda found: names[found[0]], name): each for name, each in stored.items()}
    own_keys = convert(json.loads((folder / "config.json").read_text()), stored, early)

    path = folder / f"sha256-{'0123abcd' * 8}"
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in sorted((own_keys | (keys or {})).items()):
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (stored | (tensors or {})).items():
        if tensor.dtype == torch.uint8:
            writer.add_tensor(name, tensor.contiguous().numpy(), raw_dtype=gguf.GGMLQuantizationType.MXFP4)
            if early:
                writer.tensors[0][name].dtype = 4
        elif tensor.ndim == 1 or name.endswith(("ffn_gate_inp.weight", "conv.weight", "conv1d.weight")):
            writer.add_tensor(name, tensor.float().contiguous().numpy())
        else:
            bits = tensor.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
