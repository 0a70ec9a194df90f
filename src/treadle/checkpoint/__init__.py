"""Opens a model's files, whether they are safetensors beside a config.json, or GGUF."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, Protocol

from treadle.checkpoint.hub import Repository
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.versions import FileVersion
from treadle.config import EngineArgs
from treadle.pooling_recipe import PoolingRecipe

# Under this key a GGUF model's configuration has settings that only images need, and that follow from the others.
IMPLIED_KEY = "implied_for_images"


class Checkpoint(Protocol):
    """A model's configuration and tensors, whatever kind of files they are in."""

    @property
    def config(self) -> dict[str, Any]:
        """As config.json has it."""

    @property
    def generation_config(self) -> dict[str, Any]: ...

    def declared_pooling(self, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
        """How the model pools, if its files say so. `hf_config` is `config` with the user's overrides."""

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        """Fetches the files that hold the tensors of these names. Their versions are from before they were read."""


def repository_of(args: EngineArgs) -> Repository:
    return Repository(args.model, args.revision, args.download_dir, args.hf_token)


def tokenizer_repository_of(args: EngineArgs) -> Repository:
    repository = repository_of(args)
    return replace(repository, name=str(args.tokenizer), revision=None) if args.tokenizer else repository


def open_checkpoint(repository: Repository) -> Checkpoint:
    if not repository.is_gguf:
        return repository
    from treadle.checkpoint.gguf.model import GgufModel

    return GgufModel(repository)
