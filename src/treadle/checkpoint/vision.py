"""Finds the half of a checkpoint that sees. Nothing here runs until there is an image, unless an mmproj is named."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.quantised.model import with_quantisation
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.versions import FileVersion
from treadle.config.images import TEXT_ONLY
from treadle.errors import ConfigError


class TensorFiles(Protocol):
    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        """As in `Checkpoint`."""


@dataclass(frozen=True)
class VisionFiles:
    # As config.json has it, with its `model_type` and its `vision_config`.
    config: Mapping[str, Any]
    # As preprocessor_config.json has them.
    image_settings: Mapping[str, Any]
    tensors: TensorFiles
    # Only a GGUF model has one.
    mmproj: FileVersion | None = None


def open_vision(checkpoint: Checkpoint, hf_config: Mapping[str, Any], mmproj: str | None = None) -> VisionFiles | str:
    """Returns the files, or why the model cannot see. `hf_config` is the checkpoint's, with the user's overrides."""
    if mmproj:
        return open_named_mmproj(checkpoint, hf_config, mmproj)
    if isinstance(checkpoint, Repository):
        return _open_safetensors(checkpoint, hf_config)
    from treadle.checkpoint.gguf.mmproj import find_mmproj
    from treadle.checkpoint.gguf.model import GgufModel

    assert isinstance(checkpoint, GgufModel)
    found = find_mmproj(checkpoint, hf_config)
    return found if isinstance(found, str) else VisionFiles(found.config, found.image_settings, found, found.version)


def open_named_mmproj(checkpoint: Checkpoint, hf_config: Mapping[str, Any], name: str) -> VisionFiles:
    """Only its header is read."""
    from treadle.checkpoint.gguf.mmproj import named_mmproj
    from treadle.checkpoint.gguf.model import GgufModel

    if not isinstance(checkpoint, GgufModel):
        raise ConfigError("mmproj goes with a GGUF model; one in safetensors has its vision encoder in its own files")
    found = named_mmproj(checkpoint, hf_config, name)
    return VisionFiles(found.config, found.image_settings, found, found.version)


def _open_safetensors(repository: Repository, hf_config: Mapping[str, Any]) -> VisionFiles | str:
    if not hf_config.get("vision_config"):
        return TEXT_ONLY
    settings = repository.image_settings()
    if settings is None:
        # As in transformers. A guess at the sizes and the means would give worse answers without a sign.
        return "the model has no preprocessor_config.json; a fine-tune can take that of the model it was made from"
    return VisionFiles(hf_config, settings, with_quantisation(repository, hf_config))
