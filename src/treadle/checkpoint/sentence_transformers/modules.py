"""Reads modules.json, which lists what a text goes through, and says which other files that needs."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from treadle.checkpoint.files import parse_json
from treadle.errors import CheckpointError

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# The first that is there counts. The first versions named the file for the family.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
# The torch module that holds a kind's weights.
_LAYERS = {"Dense": "linear", "LayerNorm": "norm"}
_KINDS_THAT_NEED_SETTINGS = ("Pooling", "LogitScore", *_LAYERS)
_FOLDER_NAME = re.compile(r"(\w[\w. -]*)?")


class Module(NamedTuple):
    """An entry of modules.json."""

    # The path of its class, which has moved between versions.
    type_name: str
    # Empty for the model's own folder.
    folder: str

    @property
    def kind(self) -> str | None:
        """None for a class that is not the library's own."""
        is_own = self.type_name.startswith("sentence_transformers.")
        return self.type_name.rpartition(".")[2] if is_own else None

    @property
    def settings_file(self) -> str:
        return f"{self.folder}/config.json"

    @property
    def needs_settings(self) -> bool:
        return self.kind in _KINDS_THAT_NEED_SETTINGS

    @property
    def layer(self) -> str | None:
        """Its tensors are `{layer}.weight` and `{layer}.bias`. Its folder's name tells them from other modules'."""
        return f"{self.folder}/{_LAYERS[self.kind]}" if self.kind in _LAYERS else None


def read_modules(folder: Path) -> list[Module]:
    """Empty without the file."""
    path = folder / MODULES
    if not path.exists():
        return []
    entries = parse_json(path)
    if not (entries and isinstance(entries, list) and all(isinstance(each, dict) for each in entries)):
        raise CheckpointError(f"{path} does not hold a list of modules")
    modules = []
    for entry in entries:
        type_name, place = entry.get("type"), entry.get("path")
        if not (isinstance(type_name, str) and isinstance(place, str)):
            raise CheckpointError(f"{path} has a module without a type or a path: {entry!r:.199}")
        name = place.removeprefix(".").strip("/") if place == "." or place.startswith("./") else place.rstrip("/")
        if not _FOLDER_NAME.fullmatch(name):
            raise CheckpointError(f"{path} has a module whose path is not a folder of the model's: {place!r:.99}")
        modules.append(Module(type_name, name))
    return modules


def modules_in_folders(folder: Path) -> list[Module]:
    """Those with files of their own. A damaged list has none: it is refused where it matters, by `read_modules`."""
    with contextlib.suppress(CheckpointError):
        return [module for module in read_modules(folder) if module.folder]
    return []


def settings_files(folder: Path) -> list[str]:
    """The names of all small files that can bear on how the model pools, as far as those in the folder show."""
    if not (folder / MODULES).is_file():
        return [MODULES]
    of_modules = [module.settings_file for module in modules_in_folders(folder)]
    return [MODULES, MODEL_SETTINGS, *TRANSFORMER_SETTINGS, *of_modules]
