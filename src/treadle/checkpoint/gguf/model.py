"""A model in one GGUF file or several."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint.gguf import config
from treadle.checkpoint.gguf.finder import Finder
from treadle.checkpoint.gguf.header import StoredTensor, read_header
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import TensorFinder
from treadle.errors import CheckpointError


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
        return Finder(self._tensors, config.architecture_of(self.metadata), self.config).find
