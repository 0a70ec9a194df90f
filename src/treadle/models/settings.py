"""Refuses a setting that can change the arithmetic, if the family does not read it.

A config.json collects the notes of every tool that touched it, so a name that is unknown at the top level is let be.
Among the rope's parameters and a GGUF file's keys, every name is about arithmetic, so there an unknown one is refused.
"""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.checkpoint.unread import UNREAD_KEY
from treadle.errors import CheckpointError
from treadle.models.config import Index, read_config
from treadle.models.rope import PARAMETER_NAMES

_OFF = (0,)
_ONE = (1,)
# Settings that some models of this kind have, and the values at which they change nothing. So does a null.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    # Which positions a token sees.
    "attention_chunk_size": _OFF,
    "interleaved_sliding_window": _OFF,
    "is_causal": (True,),
    "layer_types": (),
    "sliding_window": _OFF,
    "use_bidirectional_attention": (False, "vision"),
    # Attention's scores.
    "attention_k_eq_v": _OFF,
    "attention_logit_cap": _OFF,
    "attention_multiplier": (),
    "attention_scale": (),
    "attn_logit_softcapping": _OFF,
    "attn_output_gate": _OFF,
    "attn_temperature_tuning": _OFF,
    "clip_qkv": _OFF,
    "key_multiplier": _ONE,
    "num_kv_shared_layers": _OFF,
    "qk_layernorm": _OFF,
    "qk_norm": _OFF,
    "query_pre_attn_scalar": (),
    "use_qk_norm": _OFF,
    # Positions.
    "alibi": _OFF,
    "layer_rope_theta": (),
    "no_rope_layer_interval": _OFF,
    "no_rope_layers": (),
    "position_embedding_type": ("rope", "rotary"),
    "rope_interleave": _OFF,
    "rope_interleaved": _OFF,
    "rope_local_base_freq": (),
    "rope_ratio": _ONE,
    "rope_traditional": _OFF,
    "rotary_dim": (),
    "rotary_pct": _ONE,
    "use_alibi": _OFF,
    "use_pos_enc": (True,),
    # The form of a layer.
    "attention_bias": _OFF,
    "block_use_swiglu": (True,),
    "mlp_bias": _OFF,
    "n_recurrent_loops": _ONE,
    "num_loops": _ONE,
    "output_gate_type": ("silu", "swish"),
    "parallel_attn": _OFF,
    "per_layer_config": (),
    "residual_multiplier": _ONE,
    "scale_depth": (),
    "swiglu_alpha": (),
    "swiglu_limit": _OFF,
    "use_parallel_residual": _OFF,
    "use_post_norm": _OFF,
    "use_sandwich_norm": _OFF,
    # The embedding and the head.
    "dim_model_base": (),
    "embedding_multiplier": _ONE,
    "embedding_scale": _ONE,
    "final_logit_softcapping": _OFF,
    "lm_head_bias": _OFF,
    "lm_head_multiplier": _ONE,
    "logit_scale": _ONE,
    "logits_scaling": _ONE,
    "logits_soft_cap": _OFF,
    "scale_emb": _ONE,
}
_NEUTRAL_FOR_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_router_logit_softcapping": _OFF,
    "n_group": (0, 1),
    "norm_topk_prob": (True,),
    "routed_scaling_factor": _ONE,
    "scoring_func": ("softmax",),
}
# These take the place of a decoder's.
_NEUTRAL_FOR_ENCODERS: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": _OFF,
    "alibi_starting_size": (),
    "attention_window": _OFF,
    "feed_forward_type": ("original",),
    "is_causal": (False,),
    "is_decoder": _OFF,
    "lora_adaptations": (),
    "position_embedding_type": ("absolute",),
    "pre_layer_norm": _OFF,
    "use_bidirectional_attention": (True,),
}
# And these in a vision_config. No tower reads any of them.
_NEUTRAL_FOR_SIGHT: dict[str, tuple[Any, ...]] = {
    "attention_bias": _OFF,
    "attn_logit_softcapping": _OFF,
    "deepstack_visual_indexes": (),
    "fullatt_block_indexes": (),
    "in_channels": (3,),
    "is_causal": (False,),
    "num_channels": (3,),
    "partial_rotary_factor": _ONE,
    "sliding_window": _OFF,
    "window_size": _OFF,
}
_AXIAL = ("axial", "default")
_NEUTRAL_IN_AXIAL_ROPE = {"partial_rotary_factor": _ONE, "rope_type": _AXIAL, "type": _AXIAL}

_BIASES = {"attention_bias", "mlp_bias"}
_HEAD_NORMS = {"qk_layernorm", "qk_norm", "use_qk_norm"}
_WINDOWS = {"layer_types", "sliding_window"}
_GEMMA = {"attention_bias", "final_logit_softcapping", *_HEAD_NORMS, *_WINDOWS}
_GEMMA4 = {"attention_k_eq_v", "num_kv_shared_layers", "per_layer_config", *_GEMMA}
_QWEN35 = {"attention_bias", "attn_output_gate", "layer_types", *_HEAD_NORMS}
# Which of those settings each family reads, or has by its nature.
_READ_BY_ENCODERS = {
    **dict.fromkeys(("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"), _BIASES),
    # Its files name a type of position embedding, mostly "absolute", but it always has rope.
    "modernbert": {"layer_types", "position_embedding_type", *_BIASES},
}
_READ = {
    **_READ_BY_ENCODERS,
    "gemma3_text": {"query_pre_attn_scalar", "rope_local_base_freq", *_GEMMA},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt2": _BIASES,
    "gpt_oss": {"attention_bias", "mlp_bias", "swiglu_alpha", "swiglu_limit", *_WINDOWS},
    "lfm2": {"layer_types", *_HEAD_NORMS},
    "llama": _BIASES,
    "ministral3": {"attention_bias", "sliding_window"},
    "mistral": {"attention_bias", *_WINDOWS},
    "phi3": {"sliding_window"},
    "qwen2": {"attention_bias", *_WINDOWS},
    "qwen3": {"attention_bias", *_HEAD_NORMS, *_WINDOWS},
    "qwen3_5_moe_text": _QWEN35,
    "qwen3_5_text": _QWEN35,
    "qwen3_moe": {"attention_bias", "norm_topk_prob", *_HEAD_NORMS, *_WINDOWS},
    "smollm3": {"attention_bias", "mlp_bias", "no_rope_layer_interval", "no_rope_layers", *_WINDOWS},
}

_READ_IN_ANY_ROPE = {"original_max_position_embeddings", "partial_rotary_factor", "rope_theta"}
# Qwen3.5 reads the sections, and always interleaves them. In any other family, all axes have the same position.
_HARMLESS_IN_ROPE = {"finetuned", "mrope_interleaved", "mrope_section"}
_NEUTRAL_IN_ROPE = {"apply_yarn_scaling": (True,), "extrapolation_factor": _ONE, "llama_4_scaling_beta": _OFF}
_KINDS_OF_LAYER = ("full_attention", "sliding_attention")
_MAX_QUOTED = 99


@dataclass(frozen=True)
class _DualChunks:
    """The parameters of dual chunk attention, which Qwen's models for a million tokens have."""

    chunk_size: int
    local_size: Index = 0


def plain_context(hf_config: Mapping[str, Any]) -> int | None:
    """Dual chunk attention is plain attention within its first chunk, so a model that has it stops there."""
    given = hf_config.get("dual_chunk_attention_config")
    if not given:
        return None
    config = read_config(_DualChunks, given if isinstance(given, Mapping) else {})
    return max(1, config.chunk_size - config.local_size)


def refuse_unread_gguf_keys(hf_config: Mapping[str, Any]) -> None:
    names = hf_config.get(UNREAD_KEY)
    if isinstance(names, list):
        _refuse({name: hf_config[name] for name in map(str, names) if hf_config.get(name) is not None})


def refuse_unread_settings(hf_config: Mapping[str, Any], max_positions: int, applied: Mapping[str, Any]) -> None:
    """For our own families: there is no telling what a user's reads. The caller sees to the values in `applied`."""
    hf_config = {name: value for name, value in hf_config.items() if name not in applied or value is not applied[name]}
    model_type = hf_config["model_type"]
    has_experts = hf_config.get("num_experts") or hf_config.get("num_local_experts")
    known = _NEUTRAL | _NEUTRAL_FOR_EXPERTS if has_experts else _NEUTRAL
    if model_type in _READ_BY_ENCODERS:
        known = known | _NEUTRAL_FOR_ENCODERS
    unread = sorted((hf_config.keys() & known.keys()) - _READ[model_type])
    _refuse({name: hf_config[name] for name in unread if not _is_neutral(name, known, hf_config, max_positions)})
    for key in ("rope_parameters", "rope_scaling"):
        _refuse(dict(_unread_in_rope(hf_config.get(key), model_type)), key, f"give {key} without that")


def refuse_unread_vision_settings(vision_config: Mapping[str, Any]) -> None:
    given = {name: value for name, value in vision_config.items() if name in _NEUTRAL_FOR_SIGHT}
    unread = {name: value for name, value in given.items() if value not in (None, [], *_NEUTRAL_FOR_SIGHT[name])}
    _refuse(unread, "vision_config", "set that to null under vision_config")
    for key in ("rope_parameters", "rope_scaling"):
        rope = vision_config.get(key)
        unread = {
            name: value
            for name, value in (rope.items() if isinstance(rope, Mapping) else ())
            if name != "rope_theta" and value not in (None, *_NEUTRAL_IN_AXIAL_ROPE.get(name, ()))
        }
        _refuse(unread, "vision_config", f"give its {key} without that")


def refuse_own_code(hf_config: Mapping[str, Any]) -> None:
    """Embedders often keep their base's model_type, and change its attention in code that comes with the checkpoint."""
    classes = hf_config.get("auto_map")
    if not isinstance(classes, Mapping):
        return
    if hf_config["model_type"] in _READ_BY_ENCODERS:
        has_own_code = any(str(name).startswith("AutoModel") for name in classes)
    else:
        # A decoder's own code is there to see in both directions, which is_causal says as well.
        has_own_code = "AutoModel" in classes and hf_config.get("is_causal") is None
    if has_own_code:
        _refuse({"auto_map": classes})


def _is_neutral(
    name: str, known: Mapping[str, tuple[Any, ...]], hf_config: Mapping[str, Any], max_positions: int
) -> bool:
    value = hf_config.get(name)
    if value in (None, [], {}, *known[name]):
        return True
    if name == "sliding_window":
        return hf_config.get("use_sliding_window") is False or (type(value) is int and value >= max_positions)
    if name == "layer_types" and type(value) is list:
        has_window = not _is_neutral("sliding_window", known, hf_config, max_positions)
        return all(each == "sliding_attention" if has_window else each in _KINDS_OF_LAYER for each in value)
    return name == "no_rope_layers" and type(value) is list and all(value)


def _unread_in_rope(parameters: Any, model_type: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(parameters, Mapping):
        return
    # With no kind of rope named, a factor would be passed over.
    has_kind = parameters.get("rope_type") or parameters.get("type")
    read = {"type", *PARAMETER_NAMES} if has_kind else set(_READ_IN_ANY_ROPE)
    read |= _HARMLESS_IN_ROPE
    if model_type == "ministral3":
        read.add("llama_4_scaling_beta")
    # Only these have a rope for each kind of layer.
    has_two_ropes = model_type.startswith(("gemma", "modernbert"))
    for name, value in parameters.items():
        if name in _KINDS_OF_LAYER and (has_two_ropes or value == parameters.get("full_attention")):
            yield from _unread_in_rope(value, model_type)
        elif name not in read and value not in (None, *_NEUTRAL_IN_ROPE.get(name, ())):
            yield name, value


def _refuse(unread: Mapping[str, Any], place: str = "configuration", remedy: str = "set that to null") -> None:
    if not unread:
        return
    listed = ", ".join(f"{name!r:.{_MAX_QUOTED}} = {reprlib.repr(value)}" for name, value in unread.items())
    raise CheckpointError(
        f"the model's {place} has {listed}, which can change the arithmetic and cannot be applied;"
        f" to run the model all the same, {remedy} in hf_overrides"
    )
