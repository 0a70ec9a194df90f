"""compressed-tensors, which LLM Compressor writes.

Either `weight` has a byte for each code, or `weight_packed` is [row, word], where a word of 32 bits holds the codes of
neighbouring inputs, the earliest lowest. Codes and zero points are signed, but in words half their range is added.
"""

import re
from collections.abc import Sequence
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.quantised.fp8 import FP8_CODES
from treadle.checkpoint.quantised.method import ModuleKind, QuantisedMatrix, Scheme, Shape, Stored
from treadle.checkpoint.quantised.scales import Grid, companion, read_groups
from treadle.checkpoint.quantised.settings import Settings, compile_pattern
from treadle.checkpoint.safetensors import StoredTensor
from treadle.codes import CodeType, ScaledCodes, decode, pair_nibbles, transposed
from treadle.errors import CheckpointError

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_BYTE_CODES: dict[str, CodeType] = {"I8": "int8", **FP8_CODES}
# What is added to signed codes to make these.
_OFFSETS: dict[CodeType, int] = {"uint4": 8, "uint8": 128}


def _scheme(group: Settings, usual_format: str) -> Scheme:
    Settings({"format": group.get("format", usual_format)}).choice("format", "", _FORMATS)
    weights = group.section("weights")
    code_type: CodeType
    if weights.choice("type", "int", ["int", "float"]) == "int":
        code_type = "uint4" if weights.choice("num_bits", 8, [4, 8]) == 4 else "int8"
    else:
        weights.choice("num_bits", 8, [8])
        code_type = "e4m3"
    weights.choice("strategy", "tensor", ["tensor", "channel", "group", "block"])
    weights.forbid("dynamic")
    block_rows, group_size = weights.block_shape("block_structure") or (1, weights.group_size("group_size", None))
    # Its other orders only guide the rounding, and leave groups as runs of neighbours.
    has_order = weights.values.get("actorder") in (True, "group", "dynamic")
    return Scheme(code_type, group_size, weights.get("symmetric", True), block_rows, has_order)


class _Targets:
    """Names modules in three ways: in full, by a pattern after "re:", and by their class."""

    def __init__(self, settings: Settings, name: str) -> None:
        targets = settings.names(name)
        self._names = set(targets)
        self._patterns = [compile_pattern(name, each.removeprefix("re:")) for each in targets if each.startswith("re:")]
        self._classes = [each for each in targets if re.fullmatch(r"[A-Z]\w*", each)]

    def closeness(self, names: Sequence[str], kind: ModuleKind) -> int:
        """0 if the module is not among them. Of several groups, the closest has it."""
        if self._names.intersection(names):
            return 3
        if any(pattern.match(name) for pattern in self._patterns for name in names):
            return 2
        return int(any(each.endswith("Embedding") == (kind == "embedding") for each in self._classes))


class CompressedTensors:
    """A `Method`."""

    def __init__(self, settings: Settings) -> None:
        settings.forbid("transform_config", "moe_sparsity_config")
        # Sparse weights that are stored with their zeros are like any others.
        sparsity = settings.section("sparsity_config").get("format", "dense")
        if sparsity != "dense":
            raise settings.refusal("sparsity_config", sparsity, ["dense"])
        groups = settings.section("config_groups")
        # A group without weights is about activations or the cache, for which the engine has its own formats.
        self._groups = [
            (_Targets(group, "targets"), _scheme(group, settings.get("format", "dense")))
            for group in map(groups.section, groups.values)
            if group.section("weights").values
        ]
        self._ignored = _Targets(settings, "ignore")

    def expected(self, names: Sequence[str], kind: ModuleKind) -> Scheme | None:
        # An ignored class is not Linear, and so is none of a layer's matrices.
        if self._ignored.closeness(names, kind) > 1:
            return None
        ranked = [(targets.closeness(names, kind), scheme) for targets, scheme in self._groups]
        closeness, scheme = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return scheme if closeness else None

    def find(self, stored: Stored, name: str, shape: Shape) -> QuantisedMatrix | None:
        codes = stored.get(f"{name}_packed") or stored.get(name)
        if not codes or not (codes.name != name or codes.dtype in _BYTE_CODES or f"{name}_scale" in stored):
            return None
        kind: ModuleKind = "embedding" if "embed" in name else "layer"
        declared = self.expected([name.removesuffix(".weight")], kind)
        code_type = _code_type(codes, shape, declared)
        scales = companion(stored, f"{name}_scale", codes)
        grid = Grid.of(scales, shape, [*filter(None, [declared]), *(scheme for _, scheme in self._groups)])
        zeros = stored.get(f"{name}_zero_point")
        if declared and not declared.is_symmetric:
            zeros = companion(stored, f"{name}_zero_point", codes)
        if zeros:
            _check_zeros(zeros, scales, grid, code_type)
        groups = read_groups(
            stored, f"{name}_g_idx", shape.inputs, grid.group_size, bool(declared and declared.has_order)
        )

        def read(expert: int, rows: range) -> ScaledCodes:
            own_codes = codes.map_rows(expert, rows).view(np.uint8)
            if code_type == "uint4" and codes.dtype == "I8":
                own_codes = pair_nibbles(_unsigned_nibbles(codes, own_codes))
            return ScaledCodes(
                code_type=code_type,
                codes=own_codes,
                scales=grid.read_scales(scales, expert, rows),
                zeros=_read_zeros(zeros, grid, code_type, expert, rows),
                inputs=shape.inputs,
                group_size=grid.group_size,
                groups=groups,
            )

        is_symmetric = declared.is_symmetric if declared else zeros is None
        return QuantisedMatrix(Scheme(code_type, grid.group_size, is_symmetric), read, groups)


def _code_type(codes: StoredTensor, shape: Shape, declared: Scheme | None) -> CodeType:
    """Also checks the tensor."""
    if codes.name.endswith("_packed"):
        bits = 8 if codes.shape[-1:] == (ceil(shape.inputs / 4),) else 4
        codes.require((*shape.stack, shape.rows, ceil(shape.inputs * bits / 32)), ["I32"])
        return "uint4" if bits == 4 else "uint8"
    codes.require((*shape.stack, shape.rows, shape.inputs), _BYTE_CODES)
    # Only the settings show that these bytes have four bits each.
    is_narrow = codes.dtype == "I8" and declared is not None and declared.code_type == "uint4"
    return "uint4" if is_narrow else _BYTE_CODES[codes.dtype]


def _unsigned_nibbles(tensor: StoredTensor, signed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    nibbles = signed + np.uint8(_OFFSETS["uint4"])
    if nibbles.max() > 15:
        raise CheckpointError(f"{tensor.name} has values that do not fit in the 4 bits of its settings")
    return nibbles


def _check_zeros(zeros: StoredTensor, scales: StoredTensor, grid: Grid, code_type: CodeType) -> None:
    """They lie as the scales do, or else a word holds those of neighbouring rows."""
    if zeros.dtype == "I32" and code_type in _OFFSETS:
        _, num_blocks, num_groups = grid.shape
        num_words = ceil(num_blocks / (8 if code_type == "uint4" else 4))
        zeros.require((*scales.shape[:-2], num_words, num_groups), ["I32"])
    else:
        shape = zeros.shape if prod(zeros.shape) == prod(scales.shape) == 1 else scales.shape
        zeros.require(shape, FP8_CODES if code_type in FP8_CODES.values() else ["I8"])


def _read_zeros(
    zeros: StoredTensor | None, grid: Grid, code_type: CodeType, expert: int, rows: range
) -> NDArray[np.float32]:
    num_experts, _, num_groups = grid.shape
    offset = _OFFSETS.get(code_type, 0)
    if zeros is None:
        return np.full((len(rows), num_groups), offset, np.float32)
    if zeros.dtype == "I32":
        words = transposed(zeros.map().reshape(num_experts, -1, num_groups)[expert])
        return decode(words.view(np.uint8), code_type).T[grid.blocks_of(rows)].astype(np.float32)
    signed = grid.by_row(zeros.map(), expert, rows).view(np.uint8)
    if code_type == "uint4":
        return _unsigned_nibbles(zeros, signed).astype(np.float32)
    return decode(signed, _BYTE_CODES[zeros.dtype]).astype(np.float32) + np.float32(offset)
