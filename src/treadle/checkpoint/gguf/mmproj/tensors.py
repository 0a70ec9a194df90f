"""Undoes what llama.cpp's converter did to the names of a vision encoder's tensors, and to their layouts."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from math import isqrt

import numpy as np

from treadle.checkpoint.gguf.finder import floats_of, rows_of
from treadle.checkpoint.gguf.header import StoredTensor
from treadle.checkpoint.tensors import Tensor, array_tensor, check_shape
from treadle.checkpoint.unread import Inventory
from treadle.errors import CheckpointError
from treadle.ops import Floats
from treadle.values import DTYPES
from treadle.weights import Source, Weight

_NUM_CHANNELS = 3
_PATCHES = "v.patch_embd.weight"
# Qwen's convolution is split into one for each of its two frames.
_SECOND_FRAME = "v.patch_embd.weight.1"
_FOR_SOUND = ("a.", "mm.a.")
_IN_A_LAYER = re.compile(r".*\.(?:layers|blocks)\.(?P<layer>\d+)\.(?P<module>.*?)(?:\.linear)?\.(?P<ending>\w+)")
# From the families' names for the modules of a layer to GGUF's.
_LAYER_MODULES = {
    **dict.fromkeys(("layer_norm1", "norm1", "input_layernorm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "pre_feedforward_layernorm"), "ln2"),
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **dict.fromkeys(("self_attn.out_proj", "self_attn.o_proj", "attn.proj"), "attn_out"),
    **dict.fromkeys(("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj"), "ffn_up"),
    **dict.fromkeys(("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj"), "ffn_down"),
    "attn.qkv": "attn_qkv",
    "mlp.gate_proj": "ffn_gate",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
}
# The same for the other modules, by the ends of their names.
_OTHER_MODULES = {
    **dict.fromkeys(("patch_embedding", "patch_embed.proj", "input_proj", "patch_dense"), "v.patch_embd"),
    **dict.fromkeys(("position_embedding", "pos_embed"), "v.position_embd"),
    **dict.fromkeys(("post_layernorm", "merger.norm"), "v.post_ln"),
    "patch_ln1": "v.patch_norm.1",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
    "modality_projection.proj": "mm.model.fc",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
    "embedding_projection": "mm.input_projection",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_WITHOUT_A_MODULE = {
    **dict.fromkeys(("position_embedding_table", "pos_embedding"), "v.position_embd.weight"),
    "mm_input_projection_weight": "mm.input_projection.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
}


def _channels_last(values: Floats) -> Floats:
    """On the last axis, from [channel, row, column] to [row, column, channel]."""
    *others, length = values.shape
    side = isqrt(length // _NUM_CHANNELS)
    return np.moveaxis(values.reshape(*others, _NUM_CHANNELS, side, side), -3, -1).reshape(values.shape)


# By projector and GGUF's name, what gives a tensor's original values.
_ORIGINALS: dict[tuple[str, str], Callable[..., Floats]] = {
    ("gemma3", "mm.soft_emb_norm.weight"): lambda norm: norm - np.float32(1),
    ("gemma4v", _PATCHES): lambda kernel: _channels_last(kernel.reshape(len(kernel), -1)),
    ("gemma4uv", _PATCHES): _channels_last,
    ("gemma4uv", "v.patch_norm.1.weight"): _channels_last,
    ("gemma4uv", "v.patch_norm.1.bias"): _channels_last,
    ("gemma4uv", "v.position_embd.weight"): lambda table: table.swapaxes(0, 1),
    ("qwen3vl_merger", _PATCHES): lambda *frames: np.stack(frames, axis=2),
}


def vision_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Under the names that today's converter gives them."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(_FOR_SOUND)}
    up, norm = tensors.get("v.blk.0.ffn_up.weight"), tensors.get("v.blk.0.ln2.weight")
    # The first files of Gemma 3 and SmolVLM have the two names the wrong way round, which only their shapes show.
    if up and norm and up.shape[-1] != norm.shape[-1]:
        opposite = {".ffn_up.": ".ffn_down.", ".ffn_down.": ".ffn_up."}
        return {re.sub(r"\.ffn_(up|down)\.", lambda found: opposite[found[0]], name): tensors[name] for name in tensors}
    return tensors


class TowerTensors:
    """Finds an mmproj file's tensors by their names in safetensors files."""

    def __init__(self, tensors: Mapping[str, StoredTensor], projector: str) -> None:
        self._tensors = tensors
        self._projector = projector

    def find(self, weight: Weight, source: Source, names: list[str]) -> Tensor:
        gguf_names = self._gguf_names(source.name)
        for name in gguf_names:
            if name not in self._tensors:
                raise CheckpointError(f"the mmproj file has no tensor {name}")
        stored = [self._tensors[name] for name in gguf_names]
        first, shape = stored[0], weight.shape_of(source)
        original = _ORIGINALS.get((self._projector, gguf_names[0]))
        if weight.is_quantisable and not (original or source.transposed or source.stored_shape):
            check_shape(first.name, first.shape, shape)
            return Tensor(first.type_name, lambda _, rows: rows_of(first, rows))

        @cache
        def whole() -> Floats:
            try:
                floats = original(*map(floats_of, stored)) if original else floats_of(first)
            except ValueError:
                raise CheckpointError(f"{first.name} has the unusable shape {first.shape}") from None
            # A single number is stored with an axis.
            check_shape(first.name, floats.shape, shape or (1,))
            return floats

        # Quantised groups do not survive another layout.
        return array_tensor(weight, source, first.type_name if first.type_name in DTYPES else "F32", whole)

    def inventory(self, wanted: Iterable[str]) -> Inventory:
        read = {gguf_name for name in wanted for gguf_name in self._gguf_names(name)}
        return Inventory(
            self._tensors, read.__contains__, lambda name: not self._tensors[name].map().any(), is_all_needed=True
        )

    def _gguf_names(self, name: str) -> list[str]:
        gguf_name = _gguf_name(name)
        is_split = gguf_name == _PATCHES and self._projector == "qwen3vl_merger"
        return [gguf_name, _SECOND_FRAME] if is_split else [gguf_name]


def _gguf_name(name: str) -> str:
    if found := _IN_A_LAYER.fullmatch(name):
        return f"v.blk.{found['layer']}.{_LAYER_MODULES.get(found['module'], found['module'])}.{found['ending']}"
    module, _, ending = name.rpartition(".")
    if ending in _WITHOUT_A_MODULE:
        return _WITHOUT_A_MODULE[ending]
    return next((f"{own}.{ending}" for end, own in _OTHER_MODULES.items() if module.endswith(f".{end}")), name)
