"""A model in one GGUF file or several."""

import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint.gguf import config, generation, pooling
from treadle.checkpoint.gguf.finder import Finder
from treadle.checkpoint.gguf.header import StoredTensor, quoted, read_header
from treadle.checkpoint.gguf.ollama import Contents
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.unread import Inventory
from treadle.checkpoint.versions import FileVersion, note_versions
from treadle.errors import CheckpointError
from treadle.pooling_recipe import PoolingRecipe


def _split_paths(path: Path) -> list[Path]:
    """Any part of a split model names them all."""
    found = re.fullmatch(r"(?P<stem>.*)-\d{5}-of-(?P<num_parts>\d{5})\.gguf", path.name)
    if not found or int(found["num_parts"]) == 0:
        return [path]
    num_parts = int(found["num_parts"])
    return [path.with_name(f"{found['stem']}-{part:05}-of-{num_parts:05}.gguf") for part in range(1, num_parts + 1)]


@dataclass(frozen=True)
class GgufModel:
    """A `Checkpoint` whose configuration and tensors come from GGUF files."""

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
    def path(self) -> Path:
        """Of its first part."""
        return self._versions[0].path

    @property
    def architecture(self) -> str:
        return self._contents.architecture

    @property
    def has_encoder_inside(self) -> bool:
        """Ollama's converter writes no mmproj file."""
        return any(name.startswith("v.") for name in self._contents.tensors)

    @property
    def metadata(self) -> dict[str, Any]:
        return read_header(self.path).metadata

    @cached_property
    def _versions(self) -> list[FileVersion]:
        return note_versions(self._paths)

    @cached_property
    def _contents(self) -> Contents:
        tensors: dict[str, StoredTensor] = {}
        # The first part comes last, since only one header stays cached and that one has the metadata.
        for version in reversed(self._versions):
            own = read_header(version.path).tensors
            if repeated := own.keys() & tensors.keys():
                name = min(repeated)
                raise CheckpointError(f"{version.path} and {tensors[name].path} both have the tensor {quoted(name)}")
            tensors |= own
        if self.metadata.get("split.count") not in (None, 0, len(self._paths)):
            raise CheckpointError(f"{self._paths[0]} is one of several parts, which must keep their numbered names")
        return config.contents_of(self.metadata, tensors)

    @cached_property
    def config(self) -> dict[str, Any]:
        return config.model_config(self._contents) | {"eos_token_id": generation.eos_ids(self.metadata)}

    @property
    def generation_config(self) -> dict[str, Any]:
        return generation.generation_config(self.metadata)

    def declared_pooling(self, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
        return pooling.read_recipe(self._contents, hf_config)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._contents.tensors, self._contents.architecture, self.config)

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        pooling.require_whole_head(self._contents, wanted)
        return self._finder.find, self._versions

    def inventory(self, wanted: Collection[str]) -> Inventory:
        return self._finder.inventory(wanted)
