"""Finds a model's files in a folder or on the Hugging Face Hub, and downloads only those that are needed."""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    if not path.exists():
        return {}
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


@dataclass(frozen=True)
class Repository:
    """A folder, or a model on the Hub. One that is already cached opens without the network."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def folder_with(self, required: str) -> Path:
        """The folder of the small files: configuration, tokenizer and templates."""
        return self._fetch(_SMALL_FILES, [required])

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder_with("config.json") / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder_with("config.json") / "generation_config.json")

    def weight_files(self, wanted: Container[str]) -> list[Path]:
        """Those that hold the tensors of these names."""
        index = self.folder_with("config.json") / "model.safetensors.index.json"
        shards = read_json(index).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise CheckpointError(f"{index} has no usable weight_map")
        names = sorted({shards[name] for name in shards if name in wanted}) if shards else ["model.safetensors"]
        folder = self._fetch(names, names)
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str], required: list[str]) -> Path:
        def missing(folder: Path) -> list[str]:
            return [name for name in required if not (folder / name).is_file()]

        folder = Path(self.name).expanduser()
        if not folder.is_dir():
            folder = self._snapshot(patterns, missing)
        if absent := missing(folder):
            hint = "; only safetensors weights are read, never pickles" if absent[0].endswith(".safetensors") else ""
            raise CheckpointError(f"{self.name} has no {absent[0]}{hint}")
        return folder

    def _snapshot(self, patterns: list[str], missing: Callable[[Path], list[str]]) -> Path:
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise CheckpointError(f"{self.name!r} is neither a folder nor the name of a Hub model")
        from huggingface_hub import try_to_load_from_cache

        try:
            for anchor in ("config.json", "tokenizer.json"):
                cached = try_to_load_from_cache(self.name, anchor, cache_dir=self.download_dir, revision=self.revision)
                if isinstance(cached, str) and not missing(Path(cached).parent):
                    return Path(cached).parent
            # Importing the client takes a third of a second.
            from huggingface_hub import snapshot_download

            options = {"revision": self.revision, "cache_dir": self.download_dir, "token": self.token}
            return Path(snapshot_download(self.name, allow_patterns=patterns, **options))  # type: ignore[call-overload]
        # The Hub's client raises its own errors, its HTTP library's and the system's.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise CheckpointError(
                f"{self.name!r} is not a folder and could not be fetched from the Hugging Face Hub"
                f" (check the name, and set HF_TOKEN for a gated model): {cause}"
            ) from error
