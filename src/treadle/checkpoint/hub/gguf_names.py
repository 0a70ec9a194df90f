"""Finds the GGUF file that a label such as Q4_K_M means, under the names that publishers give their files."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

# What Ollama calls a model that was given no label.
DEFAULT_LABEL = "latest"
# As in llama.cpp.
_DEFAULT_TYPES = ("q4_k_m", "q8_0")
_SPELLINGS = ({"f16", "fp16"}, {"f32", "fp32"}, {"mxfp4", "mxfp4_moe"})

_FILE_NAME = re.compile(r"(?P<stem>.*?)(?:-\d{5}-of-(?P<num_parts>\d{5}))?\.gguf", re.IGNORECASE)
_START = r"(?<![^-._/])"
_END = r"(?![^-._/])"
# What makes Q4_K into Q4_K_M, or Q4_0 into Q4_0_4_4, as `_it` does not.
_MORE_OF_A_TYPE = rf"_(?:\d+|[a-z]|x+[sl]|nl|r\d+){_END}"
_ANY_TYPE = re.compile(rf"{_START}(?:[ipt]?q\d|b?fp?(?:16|32)|(?:mx|nv)fp4){_END}")
_WHOLE_TYPE = re.compile(rf"(?:{_START}(?:ud|i1)-)?{_ANY_TYPE.pattern}(?:{_MORE_OF_A_TYPE}|_moe)*")
# Files that go with a model: encoders of images or sound, drafters, and the statistics of a quantiser.
_DRAFTERS = "mtp|draft|dflash|dspark|eagle3"
_STATISTICS = r"(?:^|/)imatrix[^/]*$|^(?!.*q\d\w*[-_]imatrix$).*imatrix$"
_COMPANION = re.compile(rf"mmproj|(?:^|/)(?:{_DRAFTERS}){_END}|{_STATISTICS}")
# Elsewhere in a name, these words may also describe a whole model, as in IQ4_XS-imatrix.
_PERHAPS_COMPANION = re.compile(rf"{_START}(?:{_DRAFTERS}|imatrix|lora|vocab){_END}")


@dataclass(frozen=True)
class _Model:
    """The files of one model. `stem` is their path in lower case, without a part's number and the suffix."""

    stem: str
    parts: list[str]


def _models(names: Iterable[str]) -> list[_Model]:
    """Those that have all their parts."""
    parts_by_model: dict[tuple[str, int], list[str]] = {}
    for name in sorted(names):
        if found := _FILE_NAME.fullmatch(name):
            parts_by_model.setdefault((found["stem"], int(found["num_parts"] or 1)), []).append(name)
    return [_Model(stem.lower(), parts) for (stem, count), parts in parts_by_model.items() if len(parts) == count]


def _without_companions(models: list[_Model]) -> list[_Model]:
    """A repository of nothing but drafts is there to be asked for them."""
    proper = [model for model in models if not _COMPANION.search(model.stem)]
    return proper or [model for model in models if "mmproj" not in model.stem]


def _after_label(stem: str, label: str) -> str | None:
    """None if the model is not of this type, as in `qat-q4_0-unquantized.q8_0`, where a later type is the file's."""
    spellings = "|".join(map(re.escape, next((each for each in _SPELLINGS if label in each), {label})))
    found = re.fullmatch(rf".*{_START}(?:{spellings}){_END}(?!{_MORE_OF_A_TYPE})(?P<rest>.*)", stem)
    return found["rest"] if found and not _ANY_TYPE.search(found["rest"]) else None


def _labelled(models: list[_Model], label: str) -> list[_Model]:
    def plainness(model: _Model) -> tuple[bool, bool, int, int, int]:
        is_doubtful = bool(_PERHAPS_COMPANION.search(model.stem))
        has_suffix = bool(_after_label(model.stem, label))
        return is_doubtful, has_suffix, len(model.stem.rpartition("/")[2]), len(model.parts), len(model.stem)

    return sorted((model for model in models if _after_label(model.stem, label) is not None), key=plainness)


def matching_models(names: Iterable[str], label: str) -> list[list[str]]:
    """The parts of each model that the label could mean, the likeliest first. A file's own name is a label too."""
    label, models = label.lower(), _models(names)
    if label.endswith(".gguf"):
        named = [model for model in models if any(f"/{part.lower()}".endswith(f"/{label}") for part in model.parts)]
        return [model.parts for model in sorted(named, key=lambda model: len(model.stem))]
    models = _without_companions(models)
    found = _labelled(models, label)
    if not found and label == DEFAULT_LABEL:
        defaults = [_labelled(models, each) for each in _DEFAULT_TYPES]
        found = next(filter(None, defaults), models if len(models) == 1 else [])
    return [model.parts for model in found]


def without_type(name: str) -> str:
    """What all the files of one model have in common, in lower case."""
    found = _FILE_NAME.fullmatch(name)
    return _WHOLE_TYPE.sub("", (found["stem"] if found else name).lower())


def model_names(names: Iterable[str]) -> list[str]:
    """The first file of each model, to choose from."""
    return [model.parts[0] for model in _without_companions(_models(names))]


def model_parts(names: Iterable[str]) -> list[list[str]]:
    """The names of all the parts of each model that has some among these."""
    whole = set()
    for name in names:
        if (found := _FILE_NAME.fullmatch(name)) and not PurePosixPath(name).name.startswith("."):
            count, ending = int(found["num_parts"] or 0), name[-len(".gguf") :]
            parts = [f"{found['stem']}-{part:05}-of-{count:05}{ending}" for part in range(1, count + 1)]
            whole.update(parts or [name])
    return [model.parts for model in _without_companions(_models(whole))]


def label_of(first_part: str, names: Collection[str]) -> str:
    """The label that finds this model among these files: its type, or else its file's name."""
    for found in reversed(list(_WHOLE_TYPE.finditer(first_part.lower()))):
        if [parts[0] for parts in matching_models(names, found[0])[:1]] == [first_part]:
            return found[0].upper()
    return first_part


def gguf_hint(names: Iterable[str]) -> str:
    """The end of a message, for one who took these files for safetensors. Empty if they have no GGUF model."""
    choices = ", ".join(model_names(names))
    return choices and f"; for GGUF, give the file, or the Hub name with a type, as in NAME:Q4_K_M. It has: {choices}"
