"""The keywords of vLLM that Treadle accepts and has no use for, or that newer ones have replaced."""

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("treadle")

# These cannot change a result here, so any value is ignored. Each has the type of its flag.
_IGNORED_VLLM_ARGS = {
    "async_scheduling": bool,
    "compilation_config": str,
    "disable_chunked_mm_input": bool,
    "disable_custom_all_reduce": bool,
    "disable_log_requests": bool,
    "disable_log_stats": bool,
    "disable_mm_preprocessor_cache": bool,
    "enable_log_requests": bool,
    "enable_mixed_moe_lora_format": bool,
    "enable_mm_embeds": bool,
    "enable_mm_processor_stats": bool,
    "enable_sleep_mode": bool,
    "enforce_eager": bool,
    "fully_sharded_loras": bool,
    "interleave_mm_strings": bool,
    "lora_extra_vocab_size": int,
    "lora_split_k_reduction": str,
    "max_expert_lora_rank": int,
    "max_lora_cls_labels": int,
    "max_seq_len_to_capture": int,
    "mm_device_do_normalize": bool,
    "mm_encoder_attn_backend": str,
    "mm_encoder_tp_mode": str,
    "mm_hasher_algorithm": str,
    "mm_ipc_gpu_memory_gb": float,
    "mm_processor_cache_gb": float,
    "mm_processor_cache_type": str,
    "mm_processor_device": str,
    "mm_shm_cache_buffer_name": str,
    "mm_shm_cache_max_object_size_mb": int,
    "mm_tensor_ipc": str,
    "skip_mm_profiling": bool,
    "specialize_active_lora": bool,
    "swap_space": float,
    "trust_remote_code": bool,
    "use_tqdm_on_load": bool,
    "video_pruning_method": str,
    "video_pruning_rate": float,
}
# These could change a result, so only the values that leave the feature off or at its default are accepted.
_NEUTRAL_VLLM_ARGS: dict[str, tuple[object, ...]] = {
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0.0,),
    "enable_lora_bias": (False,),
    "enable_lora_embedding_modules": (True,),
    "enable_moe_shared_loras": (False,),
    "enable_tower_connector_lora": (False,),
    "load_format": ("auto", "safetensors", "gguf"),
    "lora_dtype": ("auto",),
    "media_io_kwargs": ({},),
    "mm_encoder_only": (False,),
    "skip_tokenizer_init": (False,),
    "task": ("auto",),
    "tokenizer_mode": ("auto", "hf"),
}
# The other values of `task`, as the arguments that have replaced it.
_ARGS_BY_TASK = {
    "classify": {"convert": "classify"},
    "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"},
    "generate": {"runner": "generate"},
    "score": {"runner": "pooling"},
}
# Mistral publishes its models in a format of its own too, which these choose with the value "mistral".
_MISTRAL_FORMAT_ARGS = ("config_format", "load_format", "tokenizer_mode")
# vLLM's names for how a checkpoint is quantised already, which the checkpoint says for itself.
_STORED_QUANTIZATIONS = (
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fbgemm_fp8",
    "fp8",
    "gguf",
    "gptq",
    "gptq_marlin",
    "moe_wna16",
    "mxfp4",
)
# All of them, with the types of their flags.
VLLM_ARGS = _IGNORED_VLLM_ARGS | {name: type(values[0]) for name, values in _NEUTRAL_VLLM_ARGS.items()}


def with_newer_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that is also given by its newer name keeps that value."""
    options = dict(given)
    implied = {"pooler_config": options.pop("override_pooler_config", None)}
    if str(options.get("task")) in _ARGS_BY_TASK:
        implied |= _ARGS_BY_TASK[options.pop("task")]
    return options | {name: value for name, value in implied.items() if options.get(name) in (None, "auto")}


def is_unused_vllm_arg(name: str, value: object) -> bool:
    if name in _MISTRAL_FORMAT_ARGS and value == "mistral":
        logger.warning("%s='mistral' is ignored: the model's files in Hugging Face's format are used", name)
        return True
    if name == "quantization" and value in _STORED_QUANTIZATIONS:
        logger.warning("quantization=%r is ignored: the weights are read as they are stored", value)
        return True
    if name == "media_io_kwargs" and isinstance(value, Mapping):
        # Other media are refused when they come.
        return not value.get("image")
    return name in _IGNORED_VLLM_ARGS or value in _NEUTRAL_VLLM_ARGS.get(name, ())
