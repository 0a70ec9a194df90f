"""Says which mmproj files belong to a GGUF model, under the names that publishers give their files.

Two fine-tunes of one model have encoders of the same shapes, so nothing later would notice a wrong choice.
"""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

from treadle.checkpoint.hub.gguf_names import model_names, without_type

# Floats can be quantised to suit the model, and F32 is twice the download for no gain.
_TYPES_BY_PREFERENCE = (r"(?<!b)fp?16", "bf16", "q8_0", "fp?32", "")
_SAYING_NOTHING = {"", "mmproj", "model", "ggml"}


def mmproj_files(names: Iterable[str]) -> list[str]:
    """The best type first."""

    def rank(name: str) -> tuple[int, str]:
        found = (re.search(pattern, PurePosixPath(name).name.lower()) for pattern in _TYPES_BY_PREFERENCE)
        return next(index for index, each in enumerate(found) if each), name

    files = (name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    # macOS leaves a hidden file beside each one that it copies.
    return sorted((name for name in files if not PurePosixPath(name).name.startswith(".")), key=rank)


def mmprojs_in_folder(model: str, names: Collection[str], has_same_origin: Callable[[str], bool]) -> list[str]:
    """The types of the model's own, the best first. A folder may hold anything, so a name must fit no other model."""
    rivals = {_words(name) for name in model_names(names) if not name.startswith(".")} - {_words(model)}

    def is_own(name: str) -> bool:
        return not any(_are_akin(_words(name), rival) for rival in rivals) or has_same_origin(name)

    akin = [name for name in mmproj_files(names) if _are_akin(_words(name), _words(model))]
    return _named_as(model, akin) or _of_one_model([name for name in akin if is_own(name)])


def mmprojs_in_repository(model: str, names: Collection[str]) -> list[str]:
    """The same for a repository, whose files are meant to go together."""
    own_folders = PurePosixPath(model).parents
    others_folders = {PurePosixPath(name).parent for name in model_names(names)}.difference(own_folders)
    candidates = [name for name in mmproj_files(names) if PurePosixPath(name).parent not in others_folders]
    for folder in own_folders:
        if nearest := [name for name in candidates if PurePosixPath(name).parent == folder]:
            candidates = nearest
            break
    has_one_model = len({_words(name) for name in model_names(names)}) == 1
    akin = [name for name in candidates if _are_akin(_words(name), _words(model))]
    return _named_as(model, akin) or _of_one_model(akin or (candidates if has_one_model else []))


def _words(name: str) -> frozenset[str]:
    return frozenset(re.split(r"[\W_]", without_type(PurePosixPath(name).name))) - _SAYING_NOTHING


def _are_akin(first: frozenset[str], second: frozenset[str]) -> bool:
    """One name says less than the other, and nothing else."""
    return first <= second or second <= first


def _named_as(model: str, names: list[str]) -> list[str]:
    return [name for name in names if _words(name) and _words(name) == _words(model)]


def _of_one_model(names: list[str]) -> list[str]:
    return names if len({_words(name) for name in names}) == 1 else []
