"""Fetches what a model needs for images without waiting for the first one, such as before going offline."""

from pathlib import Path

from treadle.checkpoint import open_checkpoint, repository_of
from treadle.checkpoint.vision import open_vision
from treadle.config import EngineArgs
from treadle.executor.parameters import tower_parameters
from treadle.images.families import build_vision
from treadle.models import build_model, with_overrides


def download_vision(args: EngineArgs) -> list[Path]:
    """Returns the files of the encoder's weights, or none if the model cannot see. It loads no weights."""
    if args.max_images == 0:
        return []
    checkpoint = open_checkpoint(repository_of(args))
    hf_config = with_overrides(checkpoint.config, args.hf_overrides)
    files = open_vision(checkpoint, hf_config, args.mmproj)
    if isinstance(files, str) or isinstance(vision := build_vision(files, build_model(hf_config).width), str):
        return []
    _, versions = files.tensors.open_tensors(tower_parameters(vision.tower))
    return [version.path for version in versions]
