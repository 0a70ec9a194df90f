"""A safetensors checkpoint whose matrices one of the methods reads."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from treadle.checkpoint.hub import Repository
from treadle.checkpoint.quantised import read_method
from treadle.checkpoint.quantised.method import Method, QuantisedMatrix, Shape
from treadle.checkpoint.safetensors import SafetensorsFiles
from treadle.checkpoint.tensors import Tensor, TensorFinder
from treadle.checkpoint.versions import FileVersion
from treadle.errors import CheckpointError
from treadle.pooling_recipe import PoolingRecipe
from treadle.weights import Source, Weight

Opened = TypeVar("Opened")


@dataclass(frozen=True)
class QuantisedModel:
    """A `Checkpoint`."""

    repository: Repository
    method: Method

    @property
    def config(self) -> dict[str, Any]:
        return self.repository.config

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.repository.generation_config

    def declared_pooling(self, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
        return self.repository.declared_pooling(hf_config)

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        files = self.repository.weight_versions(wanted)
        return _QuantisedFiles(files, self.method).find, files


def with_quantisation(checkpoint: Opened, hf_config: Mapping[str, Any]) -> Opened | QuantisedModel:
    """Safetensors files are read through the method that their configuration names, if it names one."""
    if isinstance(checkpoint, Repository) and (method := read_method(hf_config)):
        return QuantisedModel(checkpoint, method)
    return checkpoint


class _QuantisedFiles(SafetensorsFiles):
    def __init__(self, files: Iterable[FileVersion], method: Method) -> None:
        super().__init__(files)
        self._method = method

    def _named(self, weight: Weight, source: Source, name: str) -> Tensor | None:
        matrix = self._matrix(weight, source, name)
        if matrix is None:
            return super()._named(weight, source, name)
        keeps_order = matrix.groups is None or self._can_keep_order(weight, source, name, matrix)
        shape = _shape(weight, source)
        stored_type = matrix.scheme.stored_type(shape.inputs, keeps_order)
        return Tensor(stored_type, lambda expert, rows: matrix.read(expert if shape.stack else 0, rows))

    def _matrix(self, weight: Weight, source: Source, name: str) -> QuantisedMatrix | None:
        if not weight.inputs or weight.role == "taps":
            return None
        # Only GPTQ and AWQ have one layout however the floats lay, and they store nothing under these names.
        if source.transposed and any(name + suffix in self._stored for suffix in ("_scale", "_scale_inv")):
            raise CheckpointError(f"{name} is quantised with its inputs first, which cannot be read")
        return self._method.find(self._stored, name, _shape(weight, source))

    def _can_keep_order(self, weight: Weight, source: Source, name: str, matrix: QuantisedMatrix) -> bool:
        """A packed matrix of 4-bit codes takes one order for all its sources, unless it is an expert's or a share."""
        assert matrix.groups is not None
        if matrix.scheme.code_type != "uint4" or weight.num_experts or any(weight.skipped_inputs):
            return False
        even_groups = np.arange(len(matrix.groups)) // (matrix.scheme.group_size or len(matrix.groups))
        if not np.array_equal(np.sort(matrix.groups), even_groups):
            return False
        # The sources are modules of one parent, which may have another prefix in these files.
        parent = name.rsplit(".", 2)[0]
        others = [
            self._matrix(weight, each, ".".join([parent, *each.name.split(".")[-2:]]))
            for each in weight.sources
            if each != source
        ]
        return all(
            each is None or (each.groups is not None and np.array_equal(each.groups, matrix.groups)) for each in others
        )


def _shape(weight: Weight, source: Source) -> Shape:
    stack = (weight.num_experts,) if weight.is_stacked_in(source) else ()
    return Shape(sum(source.sections), (weight.inputs or 0) + sum(weight.skipped_inputs), stack)
