"""Opens a model's files, whether they are safetensors beside a config.json, or GGUF."""

from collections.abc import Container
from typing import Any, Protocol

from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import TensorFinder


class Checkpoint(Protocol):
    @property
    def config(self) -> dict[str, Any]:
        """As config.json has it."""

    @property
    def generation_config(self) -> dict[str, Any]: ...

    def open_tensors(self, wanted: Container[str]) -> TensorFinder:
        """Fetches the files that hold the tensors of these names."""


def open_checkpoint(repository: Repository) -> Checkpoint:
    if not repository.is_gguf:
        return repository
    from treadle.checkpoint.gguf.model import GgufModel

    return GgufModel(repository)
