"""One mmproj file, checked against the model that is to see through it."""

import reprlib
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint.gguf.header import MAX_QUOTED, read_header
from treadle.checkpoint.gguf.keys import Keys, own_values
from treadle.checkpoint.gguf.mmproj.projectors import PROJECTORS, describe
from treadle.checkpoint.gguf.mmproj.tensors import TowerTensors, vision_tensors
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.unread import Inventory
from treadle.checkpoint.versions import FileVersion, confirm_version, note_versions
from treadle.errors import CheckpointError

# These are about the file's other halves.
_NOT_FOR_IMAGES = ("audio.", "gen.", "has_audio_encoder", "has_gen_audio_encoder")


class Mmproj:
    """It looks like the vision half of the checkpoint that it was converted from."""

    def __init__(self, path: Path, architecture: str, text_config: Mapping[str, Any]) -> None:
        """`architecture` and `text_config` are the model's, the latter with the user's overrides."""
        (self.version,) = note_versions([path])
        header = read_header(self.version.path)
        if header.metadata.get("general.architecture") != "clip":
            raise CheckpointError(f"{path.name} is a GGUF file, but not an mmproj file")
        values = own_values(header.metadata, "clip")
        if values.pop("has_vision_encoder", None) is not True:
            raise CheckpointError(f"{path.name} has no vision encoder")
        # A file that also hears has a type for each sense.
        kinds = values.pop("projector_type", None), values.pop("vision.projector_type", None)
        kind = str(kinds[0] or kinds[1])[:MAX_QUOTED]
        if kind not in PROJECTORS:
            known = ", ".join(PROJECTORS)
            raise CheckpointError(f"{path.name} has the projector {kind!r}, which is not supported; these are: {known}")
        if architecture not in PROJECTORS[kind].architectures:
            raise CheckpointError(
                f"{path.name} is for another model: its projector {kind!r} does not go with {architecture!r}"
            )
        width, text_width = values.pop("vision.projection_dim", None), text_config.get("hidden_size")
        if width != text_width:
            raise CheckpointError(
                f"{path.name} is for another model: one of the width {width!r:.20}, where this one has {text_width}"
            )

        tensors = vision_tensors(header.tensors)
        # Without their prefix, since `Keys` takes all that is about vision for harmless.
        keys = Keys({key.removeprefix("vision."): value for key, value in values.items()})
        try:
            self.config, self.image_settings = describe(kind, keys, tensors)
        except CheckpointError as error:
            raise CheckpointError(f"{path.name} {error}") from None
        unread = keys.unread()
        _refuse_keys(path, {key: values[key] for key in values if key.removeprefix("vision.") in unread}, text_config)
        self._tensors = TowerTensors(tensors, kind)

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        if not confirm_version(self.version).stamp:
            raise CheckpointError(f"{self.version.path.name} has changed since the engine opened it")
        return self._tensors.find, [self.version]

    def inventory(self, wanted: Collection[str]) -> Inventory:
        return self._tensors.inventory(wanted)


def _refuse_keys(path: Path, unread: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, value in unread.items():
        name = f"clip.{key}"
        is_empty = isinstance(value, list) and not any(value)
        if not (is_empty or key.startswith(_NOT_FOR_IMAGES) or overrides.get(name, value) is None):
            raise CheckpointError(
                f"{path.name} has {name!r:.{MAX_QUOTED}} = {reprlib.repr(value)}, which can change the arithmetic and"
                " cannot be applied; to use the file all the same, set that to null in hf_overrides"
            )
