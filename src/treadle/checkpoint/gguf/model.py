"""A model in one GGUF file or several."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from treadle.checkpoint.gguf import config
from treadle.checkpoint.gguf.header import StoredTensor, read_header
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import Tensor, TensorFinder, check_shape
from treadle.errors import CheckpointError
from treadle.values import DTYPES, Blocks, Values, to_floats
from treadle.weights import Source, Weight

_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(?:\d+\.)?(gate|up|down|gate_up)_proj[._]?(weight|bias|)")


def _split_paths(path: Path) -> list[Path]:
    """Any part of a split model names them all."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    count = int(found[2]) if found else 0
    return [path.with_name(f"{found[1]}-{part + 1:05}-of-{count:05}.gguf") for part in range(count) if found] or [path]


@dataclass(frozen=True)
class GgufModel:
    repository: Repository

    @cached_property
    def _paths(self) -> list[Path]:
        paths = _split_paths(self.repository.gguf_file())
        for path in paths:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing, and is a part of the model")
        return paths

    def __reduce__(self) -> tuple[Any, ...]:
        # Another host has the files in another place.
        return GgufModel, (self.repository,)

    @property
    def metadata(self) -> dict[str, Any]:
        return read_header(self._paths[0]).metadata

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = {name: each for path in self._paths[::-1] for name, each in read_header(path).tensors.items()}
        if self.metadata.get("split.count") not in (None, 0, len(self._paths)):
            raise CheckpointError(f"{self._paths[0]} is one of several parts, which must keep their numbered names")
        return tensors

    @cached_property
    def config(self) -> dict[str, Any]:
        tensors = self._tensors
        return config.model_config(self.metadata, tensors)

    @property
    def generation_config(self) -> dict[str, Any]:
        return config.generation_config(self.metadata)

    def open_tensors(self, wanted: Container[str]) -> TensorFinder:
        return _Finder(self._tensors, config.architecture_of(self.metadata), self.config).find


class _Finder:
    """Undoes what llama.cpp's converter did to the names and to the order of rows."""

    def __init__(self, tensors: dict[str, StoredTensor], architecture: str, hf_config: dict[str, Any]) -> None:
        self._tensors, self._architecture, self._config = tensors, architecture, hf_config
        (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._names = gguf.get_tensor_name_map(kind, 1)

    def find(self, weight: Weight, source: Source, names: list[str]) -> Tensor:
        parts = [self._stored(name) for name in self._gguf_names(source.name)]
        sizes = source.sections if len(parts) > 1 else (sum(source.sections),)
        stack = (weight.num_experts,) if weight.num_experts else ()
        columns = (weight.inputs + sum(weight.skipped_inputs),) if weight.inputs else ()
        for part, size in zip(parts, sizes, strict=True):
            check_shape(part.name, part.shape, (*stack, size, *columns))

        def read(expert: int, rows: range) -> Values:
            index, first = divmod(rows.start, sizes[0])
            part, picked = parts[index], self._row_order(source.name, range(first, first + len(rows)))
            stored = part.map()[expert] if stack else part.map()
            if weight.inputs:
                return _typed(stored[picked], part.type_name)
            # Gemma's norms multiply by one plus their weight, and the file has that sum.
            offset = self._architecture == "gemma3" and source.name.endswith("norm.weight")
            return np.asarray(to_floats(_typed(stored[None], part.type_name))[0, picked] - np.float32(offset))

        # Of two projections in different types, neither can be kept as it is.
        return Tensor("/".join(dict.fromkeys(part.type_name for part in parts)), read)

    def _gguf_names(self, name: str) -> list[str]:
        if found := _EXPERT.fullmatch(name):
            return [f"blk.{found[1]}.ffn_{part}_exps.{found[3] or 'weight'}" for part in found[2].split("_")]
        # The library's table is made for one layer, since one for all takes a while.
        layer = re.search(r"\.\d+\.", name)
        first = name.replace(layer[0], ".0.", 1) if layer else name
        translated = self._names.get_name(first + ".weight" * name.endswith(".sinks"), (".weight", ".bias")) or name
        return [translated.replace(".0.", layer[0], 1) if layer else translated]

    def _stored(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise CheckpointError(f"the GGUF file has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.type_name not in DTYPES and not _can_decode(tensor.type_name):
            readable = ", ".join(kind.name for kind in gguf.GGML_QUANT_SIZES if _can_decode(kind.name))
            raise CheckpointError(f"{name} has the type {tensor.type_name}; these can be read: {readable}")
        return tensor

    def _row_order(self, name: str, rows: range) -> Any:
        """llama.cpp turns neighbouring dimensions of these heads together, where we turn i and i + half."""
        if self._architecture not in ("llama", "smollm3") or not re.search(r"\.[qk]_proj\.", name):
            return slice(rows.start, rows.stop)
        size = self._config["head_dim"]
        head, place = np.divmod(np.arange(rows.start, rows.stop), size)
        return head * size + place % (size // 2) * 2 + place // (size // 2)


@cache
def _can_decode(type_name: str) -> bool:
    kind = gguf.GGMLQuantizationType[type_name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _typed(data: Any, type_name: str) -> Values:
    return data.view(DTYPES[type_name]) if type_name in DTYPES else Blocks(data, type_name)
