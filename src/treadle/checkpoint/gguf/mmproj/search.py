"""Finds the mmproj file of a GGUF model: the one that the user names, or else the one that lies with it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.mmproj.file import Mmproj
from treadle.checkpoint.gguf.mmproj.projectors import PROJECTORS
from treadle.checkpoint.gguf.model import GgufModel
from treadle.checkpoint.hub.fetch_vision import UnknownFilesError
from treadle.checkpoint.hub.mmproj_names import mmproj_files, mmprojs_in_folder
from treadle.config.images import TEXT_ONLY
from treadle.errors import CheckpointError

_HOW_TO_NAME = "give its path as the engine argument mmproj (--mmproj)"
_MAX_LISTED = 8


def named_mmproj(model: GgufModel, hf_config: Mapping[str, Any], name: str) -> Mmproj:
    """`name` is a path, or a file in the model's folder or repository."""
    path = Path(name).expanduser()
    if not path.is_file() and model.repository.is_local:
        path = model.path.parent / name
        if not path.is_file():
            raise CheckpointError(f"the mmproj {name!r} is not a file, here or beside the model")
    elif not path.is_file():
        path = model.repository.fetch_named_mmproj(model.path, name)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise CheckpointError(f"the mmproj {name!r} is not a GGUF file")
    return Mmproj(path, model.architecture, hf_config)


def find_mmproj(model: GgufModel, hf_config: Mapping[str, Any]) -> Mmproj | str:
    """Or else, why the model cannot see."""
    if not any(model.architecture in projector.architectures for projector in PROJECTORS.values()):
        return TEXT_ONLY
    if (ollamas := model.repository.ollama_model) and (projectors := ollamas.blobs("projector")):
        return Mmproj(projectors[0], model.architecture, hf_config)
    if model.repository.is_local:
        others = [path.name for path in model.path.parent.glob("*") if path.is_file()]
        choices = mmprojs_in_folder(model.path.name, others, lambda name: _has_same_origin(model, name))
        if choices:
            return Mmproj(model.path.with_name(choices[0]), model.architecture, hf_config)
        place = "beside it"
    else:
        try:
            path, others = model.repository.fetch_mmproj(model.path)
        except UnknownFilesError as error:
            return f"{TEXT_ONLY} without an mmproj file, and {error}; if it has one, {_HOW_TO_NAME}"
        if path:
            return Mmproj(path, model.architecture, hf_config)
        place = "in its repository"
    if model.has_encoder_inside:
        return (
            "the vision encoder that Ollama keeps inside this model's file cannot be read; get an mmproj file of the"
            f" same model, and {_HOW_TO_NAME}"
        )
    if doubtful := ", ".join(mmproj_files(others)[:_MAX_LISTED]):
        lack = f"none of those {place} is clearly its own ({doubtful})"
    else:
        lack = f"there is none {place}"
    return f"{TEXT_ONLY} without an mmproj file, and {lack}; if it has one, {_HOW_TO_NAME}"


def _has_same_origin(model: GgufModel, file_name: str) -> bool:
    """The converter writes the name of the checkpoint into both files."""
    own_name = model.metadata.get("general.name")
    with contextlib.suppress(CheckpointError):
        return bool(own_name) and read_header(model.path.with_name(file_name)).metadata.get("general.name") == own_name
    return False
