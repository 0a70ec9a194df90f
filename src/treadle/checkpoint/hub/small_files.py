"""Says which of a repository's small files a model needs: its configuration, tokenizer, templates and pooling."""

import fnmatch
from collections.abc import Collection
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_json
from treadle.checkpoint.hub.weight_names import INDEX, SINGLE_FILE
from treadle.checkpoint.sentence_transformers.modules import (
    MODEL_SETTINGS,
    MODULES,
    TRANSFORMER_SETTINGS,
    modules_in_folders,
    settings_files,
)

# The first that is there counts.
TOKENIZERS = ("tokenizer.json", "tekken.json", "vocab.txt")
_QUANTISATION_FILES = ("quantize_config.json", "quant_config.json")
IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *IMAGE_SETTINGS,
    INDEX,
    *_QUANTISATION_FILES,
)
# A safetensors file begins with the names of its tensors.
_PEEKED_BYTES = 1 << 16


def small_files_among(names: Collection[str]) -> set[str]:
    return {name for name in SMALL_FILES if name in names} | set(fnmatch.filter(names, _MORE_TEMPLATES))


def is_read(name: str, folder: Path) -> bool:
    """Whether this small file would bear on answers, beside those that the folder has."""
    if name == "tekken.json":
        return not ((folder / "tokenizer.json").is_file() and _has_template(folder))
    if name == "vocab.txt":
        return not any((folder / other).is_file() for other in TOKENIZERS[:-1])
    if name == "added_tokens.json":
        return "added_tokens_decoder" not in read_json(folder / "tokenizer_config.json")
    if name == "chat_template.json":
        return not read_json(folder / "tokenizer_config.json").get("chat_template")
    if name in _QUANTISATION_FILES:
        return "quantization_config" not in read_json(folder / "config.json") and _may_be_quantised(folder)
    return True


def read_image_settings(folder: Path) -> dict[str, Any] | None:
    """In transformers' order: it now saves them within the processor's file, and used to give them their own."""
    own_file, processors_file = (folder / name for name in IMAGE_SETTINGS)
    nested = read_json(processors_file).get("image_processor")
    if isinstance(nested, dict):
        return nested
    return read_json(own_file) if own_file.is_file() else None


def _has_template(folder: Path) -> bool:
    stored = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    return (folder / "chat_template.jinja").is_file() or any(stored)


def _may_be_quantised(folder: Path) -> bool:
    def has_codes(path: Path) -> bool:
        with path.open("rb") as file:
            return b'.qweight"' in file.read(_PEEKED_BYTES)

    weights = [path for path in folder.glob("*.safetensors") if path.is_file()]
    return not weights or any(map(has_codes, weights))


def lacking(folder: Path, listing: Collection[str]) -> list[str]:
    """What the repository has, and a model in this folder cannot do without."""
    return sorted(name for name in small_files_among(listing) if _is_wanting(name, folder))


def perhaps_lacking(folder: Path, known_absent: Collection[str]) -> list[str]:
    """The same without a listing, so the repository may not have them either."""
    unlikely = {*known_absent, INDEX} if (folder / SINGLE_FILE).is_file() else known_absent
    names = [name for name in SMALL_FILES if name not in unlikely and _is_wanting(name, folder)]
    # transformers writes further templates only beside the first.
    return [*names, _MORE_TEMPLATES] if (folder / "chat_template.jinja").is_file() else names


def pooling_files_lacking(folder: Path, listing: Collection[str]) -> list[str]:
    """Those of sentence-transformers' small files that the repository has. modules.json may lead to more."""
    return [name for name in settings_files(folder) if name in listing and not (folder / name).is_file()]


def pooling_files_perhaps_lacking(folder: Path, known_absent: Collection[str]) -> list[str]:
    """The same without a listing. Old names of files, and the settings of Normalize, are too rare to count."""
    names = [MODULES]
    if (folder / MODULES).is_file():
        has_settings = any((folder / name).is_file() for name in TRANSFORMER_SETTINGS)
        names = [MODEL_SETTINGS] if has_settings else [MODEL_SETTINGS, TRANSFORMER_SETTINGS[0]]
        names += [module.settings_file for module in modules_in_folders(folder) if module.needs_settings]
    return [name for name in names if name not in known_absent and not (folder / name).is_file()]


def _is_wanting(name: str, folder: Path) -> bool:
    """Text does without the settings for images, so an older copy gets those with its first image."""
    return name not in IMAGE_SETTINGS and not (folder / name).is_file() and is_read(name, folder)
