"""Reads safetensors files one tensor at a time."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from treadle.checkpoint.tensors import Tensor, array_tensor, check_shape, select_rows
from treadle.checkpoint.versions import FileVersion
from treadle.errors import CheckpointError
from treadle.values import DTYPES, QuantisedRows, Values
from treadle.weights import GROUP_SIZE, Source, Weight

# A file begins with its header's length, in so many bytes.
_LENGTH_BYTES = 8
_MAX_REASON_LENGTH = 200
# A type that is missing here is read as bytes.
_NUMPY_TYPES = {**DTYPES, "I32": np.int32, "I64": np.int64}
# How the tensors of a quantised matrix are named: in place of its "weight", or after its whole name.
_IN_PLACE_OF_WEIGHT = re.compile(r"\.(qweight|qzeros|scales|g_idx)$")
_AFTER_NAME = re.compile(r"_(blocks|scales|packed|scale|scale_inv|zero_point|g_idx)$")


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file, and its type and shape."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def require(self, shape: tuple[int, ...], dtypes: Iterable[str]) -> None:
        if self.dtype not in dtypes:
            raise CheckpointError(f"{self.name} is stored as {self.dtype}; {', '.join(dtypes)} can be read")
        check_shape(self.name, self.shape, shape)

    def map(self) -> NDArray[Any]:
        dtype = _NUMPY_TYPES.get(self.dtype, np.uint8)
        # A single number has no axes, which a mapping needs. NumPy would resolve a Path again for every tensor.
        return np.asarray(np.memmap(str(self.path), dtype, "r", self.offset, self.shape or (1,)))

    def map_rows(self, expert: int, rows: range) -> NDArray[Any]:
        """Of a matrix, for which `expert` is 0, or of a stack of them."""
        return self.map().reshape(-1, *self.shape[-2:])[expert, rows.start : rows.stop]


def read_header(path: Path, prefix: str = "") -> list[StoredTensor]:
    # The library checks the file, but it would copy each tensor and keep the whole file resident.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_bytes))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        # The library's message may quote any part of the file.
        raise CheckpointError(f"{path} is truncated or damaged: {str(error)[:_MAX_REASON_LENGTH]!r}") from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        offset, _ = entry["data_offsets"]
        tensors.append(
            StoredTensor(prefix + name, path, offset=start + offset, dtype=entry["dtype"], shape=tuple(entry["shape"]))
        )
    return tensors


def tensors_in(files: Iterable[FileVersion]) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for file in files for tensor in read_header(file.path, file.prefix)}


def expert_names(stack: str, expert: int) -> list[str]:
    """The names of one expert's tensors, where the stack of this name is stored as a tensor for each projection."""
    module, _, projections = stack.removesuffix("_proj").rpartition(".")
    return [f"{module}.{expert}.{each}_proj.weight" for each in projections.split("_")]


def names_answered_by(stored: str) -> set[str]:
    """The names for which `find` may read this stored tensor: its own, its matrix's, and that of a stack of experts."""
    matrix = _AFTER_NAME.sub("", _IN_PLACE_OF_WEIGHT.sub(".weight", stored))
    stacked = re.sub(
        r"\.\d+\.(gate|up|down)_proj\.weight$",
        lambda found: ".down_proj" if found[1] == "down" else ".gate_up_proj",
        matrix,
    )
    return {stored, matrix, stacked}


class SafetensorsFiles:
    """The tensors of a checkpoint's safetensors files. Only the headers are read until rows are asked for."""

    def __init__(self, files: Iterable[FileVersion]) -> None:
        self._stored = tensors_in(files)

    def find(self, weight: Weight, source: Source, names: list[str]) -> Tensor:
        for name in names:
            if tensor := self._named(weight, source, name):
                return tensor
            if weight.is_stacked_in(source) and (tensor := self._restacked(weight, source, name)):
                return tensor
        for name in names:
            if parts := [each for each in self._stored if name in names_answered_by(each)]:
                raise CheckpointError(
                    f"the checkpoint has no tensor {source.name}, but has {', '.join(sorted(parts)[:4])},"
                    " which its quantization_config does not account for"
                )
        raise CheckpointError(f"the checkpoint has no tensor {source.name}")

    def _named(self, weight: Weight, source: Source, name: str) -> Tensor | None:
        if stored := self._stored.get(name):
            stored.require(weight.shape_of(source), DTYPES)
            return array_tensor(weight, source, stored.dtype, stored.map)
        if weight.inputs and {f"{name}_blocks", f"{name}_scales"} <= self._stored.keys():
            return self._mxfp4(weight, source, self._stored[f"{name}_blocks"], self._stored[f"{name}_scales"])
        return None

    def _restacked(self, weight: Weight, source: Source, name: str) -> Tensor | None:
        """transformers may save a stack as a tensor for each projection of each expert."""
        first_name = expert_names(name, 0)[0]
        if not self._named(weight, Source(first_name, source.sections[:1], expert=0), first_name):
            return None
        parts = [
            [
                self.find(weight, Source(each, source.sections[:1], expert=expert), [each])
                for each in expert_names(name, expert)
            ]
            for expert in range(weight.num_experts)
        ]
        types = {each.type_name for projections in parts for each in projections}

        def read(expert: int, rows: range) -> Values:
            section, first = divmod(rows.start, source.sections[0])
            return parts[expert][section].read(0, range(first, first + len(rows)))

        # A stack has one format, so experts that are quantised in several ways all have to be converted.
        return Tensor(parts[0][0].type_name if types <= DTYPES.keys() else " with ".join(sorted(types)), read)

    def _mxfp4(self, weight: Weight, source: Source, nibbles: StoredTensor, scales: StoredTensor) -> Tensor:
        """An MXFP4 matrix is two tensors. Its groups run along the inputs, even if the source is a transposed one."""
        untransposed = Source(source.name, source.sections, expert=source.expert)
        *stack, rows, inputs = weight.shape_of(untransposed)
        if inputs % GROUP_SIZE:
            raise CheckpointError(f"{nibbles.name} cannot hold rows of {inputs} inputs")
        nibbles.require((*stack, rows, inputs // GROUP_SIZE, GROUP_SIZE // 2), ["U8"])
        scales.require((*stack, rows, inputs // GROUP_SIZE), ["U8"])

        def read(expert: int, picked: range) -> QuantisedRows:
            # As in a GGUF block, each group becomes its scale and then its nibbles.
            picked_scales = select_rows(weight, source, scales.map()[..., None], expert, picked)
            picked_nibbles = select_rows(weight, source, nibbles.map(), expert, picked)
            groups = np.concatenate([picked_scales, picked_nibbles], axis=2)
            return QuantisedRows(groups.reshape(len(picked), -1), "MXFP4", paired_nibbles=True)

        return Tensor("MXFP4", read)
