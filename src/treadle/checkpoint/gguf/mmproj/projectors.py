"""Translates an mmproj file's header into the fields of config.json and preprocessor_config.json.

What the converter does not write is left to the family's defaults, which are those of its published models.
"""

from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any, NamedTuple

from treadle.checkpoint.gguf.header import StoredTensor
from treadle.checkpoint.gguf.keys import Keys
from treadle.errors import CheckpointError

Fields = dict[str, Any]
Tensors = Mapping[str, StoredTensor]

_NUM_CHANNELS = 3


def describe(kind: str, keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    """The configuration and the image settings. An error's message is to follow the file's name."""
    config, settings = PROJECTORS[kind].describe(keys, tensors)
    statistics = keys.pick({"image_mean": "image_mean", "image_std": "image_std"})
    return config, settings | statistics | {"do_normalize": True}


def _size(keys: Keys, key: str, default: int | None = None) -> int:
    value = keys.get(key, default)
    if type(value) is not int or value < 1:
        raise CheckpointError(f"has no usable clip.vision.{key}")
    return value


def _shape(tensors: Tensors, name: str, num_axes: int) -> tuple[int, ...]:
    if name not in tensors or len(tensors[name].shape) != num_axes:
        raise CheckpointError(f"has no tensor {name} of {num_axes} axes")
    return tensors[name].shape


def _activation(keys: Keys) -> str:
    if keys.get("use_gelu"):
        return "gelu_pytorch_tanh"
    return "silu" if keys.get("use_silu") else "quick_gelu"


def _widths(keys: Keys, tensors: Tensors) -> Fields:
    # The converter guesses this one if config.json leaves it out.
    keys.ignore("feed_forward_length")
    inner, _ = _shape(tensors, "v.blk.0.ffn_up.weight", 2)
    return {
        "hidden_size": _size(keys, "embedding_length"),
        "intermediate_size": inner,
        "patch_size": _size(keys, "patch_size"),
    }


def _siglip(keys: Keys, tensors: Tensors) -> Fields:
    heads = _size(keys, "attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    return _widths(keys, tensors) | {
        "num_hidden_layers": _size(keys, "block_count"),
        "num_attention_heads": heads,
        "image_size": _size(keys, "image_size"),
        "hidden_act": _activation(keys),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
    }


def _idefics3(keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    vision = _siglip(keys, tensors)
    config = {"model_type": "idefics3", "vision_config": vision, "scale_factor": _size(keys, "projector.scale_factor")}
    size = keys.get("preproc_image_size")
    return config, {"size": size and {"longest_edge": size}}


def _gemma3(keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    vision = _siglip(keys, tensors)
    tokens_per_side = vision["image_size"] // vision["patch_size"] // _size(keys, "projector.scale_factor", 4)
    return {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": tokens_per_side**2}, {}


def _gemma4_common(keys: Keys) -> Fields:
    # Gemma 4 always has GELU, which its first files do not say. The size is there only for the converter's sake.
    keys.ignore("use_gelu", "image_size")
    return {"patch_size": _size(keys, "patch_size"), "rms_norm_eps": keys.get("attention.layer_norm_epsilon")}


def _gemma4(keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    heads = _size(keys, "attention.head_count")
    (head_size,) = _shape(tensors, "v.blk.0.attn_q_norm.weight", 1)
    kv_heads = _shape(tensors, "v.blk.0.attn_k.weight", 2)[0] // head_size
    keys.expect("attention.head_dim", head_size)
    keys.expect("attention.head_count_kv", kv_heads)
    vision = {
        **_gemma4_common(keys),
        **_widths(keys, tensors),
        "num_hidden_layers": _size(keys, "block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "pooling_kernel_size": _size(keys, "projector.scale_factor", 3),
        "position_embedding_size": _shape(tensors, "v.position_embd.weight", 3)[1],
        "standardize": "v.std_scale" in tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
    }
    return {"model_type": "gemma4", "vision_config": vision}, {}


def _gemma4_unified(keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    common = _gemma4_common(keys)
    _, values_per_token = _shape(tensors, "v.patch_embd.weight", 2)
    merge_side = isqrt(values_per_token // _NUM_CHANNELS) // common["patch_size"]
    keys.expect("projector.scale_factor", merge_side)
    vision = {
        **common,
        "pooling_kernel_size": merge_side,
        "mm_embed_dim": _size(keys, "embedding_length"),
        "mm_posemb_size": _shape(tensors, "v.position_embd.weight", 3)[1],
    }
    return {"model_type": "gemma4_unified", "vision_config": vision}, {}


def _qwen35(keys: Keys, tensors: Tensors) -> tuple[Fields, Fields]:
    # The first is the text model's, and the encoder's is fixed. The second follows from the table of positions.
    keys.ignore("attention.layer_norm_epsilon", "image_size")
    vision = _widths(keys, tensors) | {
        "depth": _size(keys, "block_count"),
        "num_heads": _size(keys, "attention.head_count"),
        "hidden_act": _activation(keys),
        "spatial_merge_size": _size(keys, "spatial_merge_size", 2),
        "num_position_embeddings": _shape(tensors, "v.position_embd.weight", 2)[0],
    }
    settings = keys.pick({"min_pixels": "image_min_pixels", "max_pixels": "image_max_pixels"})
    return {"model_type": "qwen3_5", "vision_config": vision}, settings


class Projector(NamedTuple):
    # Those of the text models that it goes with.
    architectures: tuple[str, ...]
    describe: Callable[[Keys, Tensors], tuple[Fields, Fields]]


# By llama.cpp's names.
PROJECTORS = {
    "gemma3": Projector(("gemma3",), _gemma3),
    "gemma4uv": Projector(("gemma4",), _gemma4_unified),
    "gemma4v": Projector(("gemma4",), _gemma4),
    "idefics3": Projector(("llama",), _idefics3),
    "qwen3vl_merger": Projector(("qwen35", "qwen35moe"), _qwen35),
}
