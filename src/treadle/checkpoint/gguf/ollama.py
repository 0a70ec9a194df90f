"""Makes a file of Ollama's converter look like one of llama.cpp's.

No key says who wrote a file, and Ollama's converter has changed over time. So each difference is known by itself, and
a file of llama.cpp's passes through unchanged.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.gguf.families import GEMMA3_LARGER_LAYERS
from treadle.checkpoint.gguf.header import StoredTensor
from treadle.errors import CheckpointError
from treadle.values import DTYPES

Values = dict[str, Any]
Tensors = dict[str, StoredTensor]

# From Ollama's names to llama.cpp's.
ARCHITECTURES = {"gptoss": "gpt-oss"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_DROPPED_KEYS = {
    # These are about images only.
    *("mrope_sections", "rope.mrope_interleaved", "rope.mrope_section", "spatial_merge_size"),
    # Ollama's server normalises whatever this says.
    "normalize_embeddings",
}
_EMBEDDING_GEMMA_TENSORS = {
    "dense.0.weight": "dense_2.weight",
    "dense.1.weight": "dense_3.weight",
    "norm.weight": "output_norm.weight",
}


@dataclass(frozen=True)
class Contents:
    """A model as llama.cpp's converter would have written it."""

    architecture: str
    # The architecture's own keys, without its name.
    values: Values
    tensors: Tensors


def standardised(architecture: str, values: Values, tensors: Tensors) -> Contents:
    values = {key: value for key, value in values.items() if key not in _DROPPED_KEYS}
    tensors = dict(tensors)
    if mend := _MENDERS.get(architecture):
        mend(values, tensors)
    if architecture == "gemma3" and "dense.0.weight" in tensors:
        architecture = "gemma-embedding"
        tensors = {_EMBEDDING_GEMMA_TENSORS.get(name, name): tensor for name, tensor in tensors.items()}
    renamed = {_KEYS.get(key, key): value for key, value in values.items()}
    return Contents(ARCHITECTURES.get(architecture, architecture), renamed, tensors)


def _llama(values: Values, tensors: Tensors) -> None:
    # Whole heads turn, but the count is worked out as if the heads together were as wide as the model.
    count, heads = values.get("rope.dimension_count"), values.get("attention.head_count")
    if type(count) is int and type(heads) is int and count * heads == values.get("embedding_length"):
        del values["rope.dimension_count"]


def _gemma3(values: Values, tensors: Tensors) -> None:
    # The files that have this key give a cap that the model was not trained with.
    if "rope.global.freq_base" in values:
        values.pop("final_logit_softcapping", None)
    # The larger sizes' linear scaling is never written.
    is_ollamas = "rope.local.freq_base" in values or "attention.layer_norm_rms_epsilon" not in values
    if is_ollamas and values.get("block_count") in GEMMA3_LARGER_LAYERS and "rope.scaling.type" not in values:
        values |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


def _gemma4(values: Values, tensors: Tensors) -> None:
    _rename(tensors, {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})


def _lfm2(values: Values, tensors: Tensors) -> None:
    if "token_embd_norm.weight" not in tensors and "output_norm.weight" in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        # The key has the width from before LFM2 adjusts it.
        if down := tensors.get("blk.0.ffn_down.weight"):
            values["feed_forward_length"] = down.shape[-1]


def _qwen3moe(values: Values, tensors: Tensors) -> None:
    if down := tensors.get("blk.0.ffn_down_exps.weight"):
        values.setdefault("expert_feed_forward_length", down.shape[-1])


def _qwen35(values: Values, tensors: Tensors) -> None:
    _rename(tensors, {"ssm_dt": "ssm_dt.bias"})
    kv_heads = values.get("attention.head_count_kv")
    if isinstance(kv_heads, list):
        # A layer without KV heads is recurrent.
        values["attention.recurrent_layers"] = [not count for count in kv_heads]
        values["attention.head_count_kv"] = max(kv_heads)


def _gptoss(values: Values, tensors: Tensors) -> None:
    values.setdefault("rope.scaling.type", "yarn")
    values.setdefault("rope.scaling.original_context_length", 4096)
    names = {"attn_out.weight": "attn_output.weight", "attn_out.bias": "attn_output.bias"}
    _rename(tensors, names | {"attn_sinks": "attn_sinks.weight", "ffn_norm.weight": "post_attention_norm.weight"})
    for name in list(tensors):
        if ".attn_qkv." in name:
            _split(tensors, name, "qkv", axis=0, parts=_qkv_rows(values))
        elif ".ffn_gate_up_exps." in name:
            # The gate's rows and the up projection's alternate, where in llama.cpp's files one follows the other.
            _split(tensors, name, "gate_up", axis=1, parts={"gate": slice(0, None, 2), "up": slice(1, None, 2)})


def _qkv_rows(values: Values) -> dict[str, slice]:
    heads, head_size = values.get("attention.head_count_kv"), values.get("attention.key_length")
    if type(heads) is not int or type(head_size) is not int:
        raise CheckpointError("the GGUF file has no usable attention.head_count_kv and attention.key_length")
    rows = heads * head_size
    return {"q": slice(-2 * rows), "k": slice(-2 * rows, -rows), "v": slice(-rows, None)}


# Each changes its arguments.
_MENDERS: dict[str, Callable[[Values, Tensors], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gptoss,
    "lfm2": _lfm2,
    "llama": _llama,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": _qwen3moe,
}


def _rename(tensors: Tensors, names: dict[str, str]) -> None:
    """Renames a tensor of each layer."""
    for name in list(tensors):
        found = re.fullmatch(r"(blk\.\d+\.)(.*)", name)
        if found and found[2] in names:
            tensors[found[1] + names[found[2]]] = tensors.pop(name)


@dataclass(frozen=True, kw_only=True)
class _Rows(StoredTensor):
    """Some rows of a stored matrix, or some values of a bias. Only `map` tells where they lie."""

    whole: StoredTensor
    index: tuple[slice, ...]

    def map(self) -> NDArray[np.uint8]:
        stored = self.whole.map()
        if len(self.index) < len(self.shape):
            return stored[self.index]
        values = stored.view(DTYPES[self.type_name])
        return np.ascontiguousarray(values[self.index]).view(np.uint8)


def _split(tensors: Tensors, name: str, joined: str, axis: int, parts: dict[str, slice]) -> None:
    """Replaces a tensor by its parts, each of which has its own word in the place of `joined`."""
    whole = tensors.pop(name)
    is_bias = len(whole.shape) == axis + 1
    if len(whole.shape) <= axis or (is_bias and whole.type_name not in DTYPES):
        raise CheckpointError(f"{name} cannot be split, as it is {whole.type_name} of the shape {whole.shape}")
    same = {each.name: getattr(whole, each.name) for each in fields(whole)}
    for word, rows in parts.items():
        shape = (*whole.shape[:axis], len(range(whole.shape[axis])[rows]), *whole.shape[axis + 1 :])
        part = _Rows(**same, whole=whole, index=(*[slice(None)] * axis, rows))
        tensors[name.replace(joined, word)] = replace(part, shape=shape)
