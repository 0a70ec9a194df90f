"""Finds the half of a checkpoint that sees. Nothing here runs until there is an image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.files import read_json
from treadle.checkpoint.hub import Repository


@dataclass(frozen=True)
class VisionFiles:
    # As config.json has it, with its `model_type` and its `vision_config`.
    config: Mapping[str, Any]
    # As preprocessor_config.json has them.
    image_settings: Mapping[str, Any]
    tensors: Checkpoint


def open_vision(checkpoint: Checkpoint, hf_config: Mapping[str, Any]) -> VisionFiles | None:
    """None if the model has only its text half. `hf_config` is the checkpoint's, with the user's overrides."""
    if not isinstance(checkpoint, Repository) or not hf_config.get("vision_config"):
        return None
    folder = checkpoint.folder_with("config.json")
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return VisionFiles(hf_config, nested or read_json(folder / "preprocessor_config.json"), checkpoint)
