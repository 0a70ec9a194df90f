"""Undoes what llama.cpp's converter did to the names of tensors, to the order of their rows and to some values."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np

from treadle.checkpoint.gguf.encoders import ENCODERS
from treadle.checkpoint.gguf.header import StoredTensor
from treadle.checkpoint.tensors import Tensor, check_shape
from treadle.checkpoint.unread import Inventory
from treadle.errors import CheckpointError
from treadle.ops import Floats
from treadle.values import DTYPES, QuantisedRows, Values, to_floats
from treadle.weights import Source, Weight

_EXPERT = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.(?:mlp\.)?experts\.(?:\d+\.)?"
    r"(?P<projection>gate|up|down|gate_up)_proj[._]?(?P<suffix>weight|bias|)"
)
_USUAL_PREFIXES = ("dense_", "lm_head.", "model.", "mtp.", "score.")
_ALIKE = re.compile(r"\.language_model\.|\.experts\.[1-9]")
# GGUF's names for the tensors that the library's table lacks, by the last part of our name.
_RENAMED = {
    "sinks": "attn_sinks.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
# The modules of the heads for classifying. The library's table takes `classifier` for the dense layer.
_HEAD_MODULES = {
    **dict.fromkeys(("pooler.dense", "pre_classifier", "head.dense"), "cls"),
    "head.norm": "cls.norm",
    **dict.fromkeys(("classifier", "score"), "cls.output"),
}
# A file numbers the layer for multi-token prediction after the others, and keeps the tensors around it there too.
_AROUND_PREDICTOR = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
# Newer files join these tensors in pairs, row after row. For each: the pair's name, and whether it is the second.
_JOINED = {
    "attn_qkv": ("attn_qkv_gate", False),
    "attn_gate": ("attn_qkv_gate", True),
    "ssm_beta": ("ssm_beta_alpha", False),
    "ssm_alpha": ("ssm_beta_alpha", True),
}
# Architectures whose norms multiply by one plus their weight. The file holds that sum.
_OFFSET_NORMS = ("gemma-embedding", "gemma3", "qwen35", "qwen35moe")
# Architectures for which the converter reorders the rows of the queries' and the keys' projections.
PERMUTED_HEADS = ("llama", "mistral3", "smollm3")


class _Part(NamedTuple):
    """Where the rows of a source, or of one of its sections, are stored."""

    tensor: StoredTensor
    first_row: int


class Finder:
    """Finds a GGUF file's tensors by their Hugging Face names, and reads their rows in the declared order."""

    def __init__(self, tensors: dict[str, StoredTensor], architecture: str, hf_config: dict[str, Any]) -> None:
        self._tensors = tensors
        self._architecture = architecture
        self._config = hf_config
        (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        # The table is made for layer 0 only, since one for all layers takes a while.
        self._names = gguf.get_tensor_name_map(kind, n_blocks=1)

    def find(self, weight: Weight, source: Source, names: list[str]) -> Tensor:
        gguf_names = self.gguf_names(source.name)
        # A source is either one tensor of the file, or a tensor for each of its equal sections.
        sizes = source.sections if len(gguf_names) > 1 else (sum(source.sections),)
        stack = (weight.num_experts,) if weight.num_experts else ()
        columns = (weight.inputs + sum(weight.skipped_inputs),) if weight.inputs else ()
        parts = [self._locate(name, stack, size, columns) for name, size in zip(gguf_names, sizes, strict=True)]

        def read(expert: int, rows: range) -> Values:
            index, first = divmod(rows.start, sizes[0])
            tensor, first_row = parts[index]
            start = first_row + first
            picked = self.row_order(source.name, range(start, start + len(rows)))
            stored = tensor.map()[expert] if stack else tensor.map()
            if weight.inputs:
                return _typed(np.atleast_2d(stored)[picked], tensor)
            # A vector is stored as one row, which is decoded whole.
            (vector,) = to_floats(_typed(stored[None], tensor))
            return self._original(source.name, vector[picked])

        # Parts of different types give a name like "Q4_K/Q6_K". That is no format's name, so neither is kept as it is.
        type_names = dict.fromkeys(part.tensor.type_name for part in parts)
        return Tensor("/".join(type_names), read)

    def inventory(self, wanted: Iterable[str]) -> Inventory:
        # One name for each tensor will do, and the first expert stands for its stack.
        prefixes = "" if self._architecture in ENCODERS else _USUAL_PREFIXES
        usual = (name for name in wanted if name.startswith(prefixes) and not _ALIKE.search(name))
        read = {self._holder(gguf_name) for name in usual for gguf_name in self.gguf_names(name)}
        return Inventory(self._tensors, read.__contains__, lambda name: not self._tensors[name].map().any())

    def gguf_names(self, name: str) -> list[str]:
        """One name or, for experts' gate and up projections that the file keeps apart, two."""
        module, _, ending = name.rpartition(".")
        if module in _HEAD_MODULES:
            return [f"{_HEAD_MODULES[module]}.{ending}"]
        if name.startswith("mtp."):
            num_layers = self._config["num_hidden_layers"]
            if name in _AROUND_PREDICTOR:
                return [f"blk.{num_layers}.{_AROUND_PREDICTOR[name]}"]
            name = name.replace("mtp.layers.0.", f"model.layers.{num_layers}.")
        if expert := _EXPERT.fullmatch(name):
            suffix = expert["suffix"] or "weight"
            whole = f"blk.{expert['layer']}.ffn_{expert['projection']}_exps.{suffix}"
            if whole in self._tensors:
                return [whole]
            return [f"blk.{expert['layer']}.ffn_{each}_exps.{suffix}" for each in expert["projection"].split("_")]
        found = re.search(r"\.(\d+)\.", name)
        if not found:
            return [self._translated(name) or name]
        layer = found[1]
        if ending in _RENAMED:
            return [f"blk.{layer}.{_RENAMED[ending]}"]
        in_first_layer = self._translated(name.replace(f".{layer}.", ".0.", 1)) or name
        return [in_first_layer.replace(".0.", f".{layer}.", 1)]

    def _translated(self, name: str) -> str | None:
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def _locate(self, name: str, stack: tuple[int, ...], rows: int, columns: tuple[int, ...]) -> _Part:
        """Finds a tensor, alone or in its pair, and checks its shape. `stack` and `columns` are an axis or none."""
        tensor = self._stored(holder := self._holder(name))
        is_joined = holder != name
        # A matrix of one row may have lost that axis.
        shape = (1, *tensor.shape) if columns and len(tensor.shape) == 1 else tensor.shape
        all_rows = max(rows, shape[0]) if is_joined else rows
        check_shape(tensor.name, shape, (*stack, all_rows, *columns))
        is_second = is_joined and _JOINED[_stem(name)][1]
        return _Part(tensor, first_row=all_rows - rows if is_second else 0)

    def _holder(self, name: str) -> str:
        """The name itself, or that of its pair if the file has it joined."""
        if name in self._tensors or _stem(name) not in _JOINED:
            return name
        pair, _ = _JOINED[_stem(name)]
        joined_name = name.replace(_stem(name), pair)
        return joined_name if joined_name in self._tensors else name

    def _stored(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise CheckpointError(f"the GGUF file has no tensor {name}")
        return _readable(self._tensors[name])

    def row_order(self, name: str, rows: range) -> Any:
        """The index of these rows in the file.

        In some architectures llama.cpp's rope turns dimensions 2i and 2i + 1 together, where ours turns i and i + half.
        """
        if self._architecture not in PERMUTED_HEADS or not re.search(r"\.[qk]_proj\.", name):
            return slice(rows.start, rows.stop)
        size = self._config["head_dim"]
        head, dimension = np.divmod(np.arange(rows.start, rows.stop), size)
        half, pair = np.divmod(dimension, size // 2)
        return head * size + 2 * pair + half

    def _original(self, name: str, vector: Floats) -> Floats:
        """Undoes what the converter computed from a vector."""
        is_norm = _AROUND_PREDICTOR.get(name, name).endswith("norm.weight")
        is_offset = self._architecture in _OFFSET_NORMS and is_norm and "linear_attn" not in name
        offset = np.float32(1 if is_offset else 0)
        # A damaged value gives NaN, as it would in any other weight, and no warning.
        with np.errstate(all="ignore"):
            if name.endswith(".A_log"):
                # The file holds -exp(A_log).
                return np.log(-vector)
            return vector - offset


def floats_of(tensor: StoredTensor) -> Floats:
    return to_floats(_typed(_readable(tensor).map(), tensor))


def rows_of(matrix: StoredTensor, rows: range) -> Values:
    return _typed(_readable(matrix).map()[rows.start : rows.stop], matrix)


def _readable(tensor: StoredTensor) -> StoredTensor:
    if tensor.type_name not in DTYPES and not _can_decode(tensor.type_name):
        readable = ", ".join(kind.name for kind in gguf.GGML_QUANT_SIZES if _can_decode(kind.name))
        raise CheckpointError(f"{tensor.name} has the type {tensor.type_name}; these can be read: {readable}")
    return tensor


def _stem(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


@cache
def _can_decode(type_name: str) -> bool:
    kind = gguf.GGMLQuantizationType[type_name]
    _, gguf_block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf_block_bytes), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _typed(data: Any, tensor: StoredTensor) -> Values:
    name = tensor.type_name
    return data.view(DTYPES[name]) if name in DTYPES else QuantisedRows(data, name, tensor.paired_nibbles)
