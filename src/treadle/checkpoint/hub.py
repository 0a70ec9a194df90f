"""Finds a model's files in a folder or on the Hugging Face Hub, and downloads only those that are needed."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_json
from treadle.checkpoint.safetensors import SafetensorsFiles, names_answered_by
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.versions import FileVersion, note_versions
from treadle.errors import CheckpointError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tekken.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
    "quantize_config.json",
    "quant_config.json",
]
# With one of these in the cache, a model counts as downloaded.
_ANCHORS = ("config.json", "tokenizer.json")
_PARALLEL_DOWNLOADS = 8
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"


def _gguf_parts(files: list[str], label: str) -> list[str]:
    """The files of the whole model whose name ends in the label, as Q4_K_M does. Of several, the shortest name."""
    pattern = rf"(?P<stem>(?:.*[-._/])?{re.escape(label)})(?:-\d{{5}}-of-(?P<num_parts>\d{{5}}))?\.gguf"
    parts_by_model: dict[tuple[str, int], list[str]] = {}
    for name in sorted(files):
        found = re.fullmatch(pattern, name, re.IGNORECASE)
        # An mmproj file holds an encoder of images or sound.
        if found and "mmproj" not in name:
            parts_by_model.setdefault((found["stem"], int(found["num_parts"] or 1)), []).append(name)
    complete = [parts for (_, num_parts), parts in parts_by_model.items() if len(parts) == num_parts]
    return min(complete, key=lambda parts: len(parts[0]), default=[])


@dataclass(frozen=True)
class Repository:
    """A folder, a GGUF file, or a model on the Hub. One that is already cached opens without the network."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def folder_with(self, required: str) -> Path:
        """The folder of the small files: configuration, tokenizer and templates."""
        return self._fetch(_SMALL_FILES, [required])

    def tokenizer_folder(self) -> Path:
        """The same folder, with tokenizer.json or else Mistral's tekken.json in it."""
        try:
            return self.folder_with("tokenizer.json")
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                return self.folder_with("tekken.json")
            raise

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder_with("config.json") / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder_with("config.json") / "generation_config.json")

    @property
    def is_gguf(self) -> bool:
        path = Path(self.name).expanduser()
        return path.is_file() or (not path.exists() and re.fullmatch(rf"{_HUB_NAME}:[\w.-]+", self.name) is not None)

    def gguf_file(self) -> Path:
        """One of its files, with the others beside it."""
        if (path := Path(self.name).expanduser()).is_file():
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise CheckpointError(f"{path} is not a GGUF file; for safetensors, give their folder")
            return path
        import huggingface_hub as hub

        name, _, label = self.name.partition(":")
        options: dict[str, Any] = {"revision": self.revision, "cache_dir": self.download_dir, "token": self.token}
        with contextlib.suppress(OSError, ValueError):
            folder = Path(hub.snapshot_download(name, local_files_only=True, allow_patterns=[], **options))
            if cached := _gguf_parts([str(path.relative_to(folder)) for path in folder.rglob("*.gguf")], label):
                return folder / cached[0]
        with self._hub_errors():
            files = hub.list_repo_files(name, revision=self.revision, token=self.token)
            if parts := _gguf_parts(files, label):
                return self._download(name, parts)[0]
        others = [Path(each).name for each in files if each.endswith(".gguf")]
        raise CheckpointError(f"{name} has no GGUF file of the type {label}; it has: {', '.join(others) or 'none'}")

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        paths = self.weight_files(wanted)
        versions = note_versions(paths)
        return SafetensorsFiles(paths).find, versions

    def weight_files(self, wanted: Container[str]) -> list[Path]:
        """Those that hold the tensors of these names."""
        index = self.folder_with("config.json") / "model.safetensors.index.json"
        shards = read_json(index).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise CheckpointError(f"{index} has no usable weight_map")
        names = ["model.safetensors"]
        if shards:
            needed = [tensor for tensor in shards if any(each in wanted for each in names_answered_by(tensor))]
            names = sorted({shards[tensor] for tensor in needed})
        folder = self._fetch(names, names)
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str], required: list[str]) -> Path:
        def missing(folder: Path | None) -> list[str]:
            return [name for name in required if not (folder and (folder / name).is_file())]

        local = Path(self.name).expanduser()
        folder = local if local.is_dir() else self._snapshot(patterns, missing)
        if folder is None or missing(folder):
            absent = missing(folder)[0]
            hint = "; only safetensors weights are read, never pickles" if absent.endswith(".safetensors") else ""
            if absent == "config.json":
                hint = "; for GGUF, give the file, or the Hub name with a type, as in NAME:Q4_K_M"
            raise CheckpointError(f"{self.name} has no {absent}{hint}")
        return folder

    def _snapshot(self, patterns: list[str], missing: Callable[[Path], list[str]]) -> Path | None:
        """None if the model has none of these files."""
        if not re.fullmatch(_HUB_NAME, self.name):
            raise CheckpointError(f"{self.name!r} is neither a folder, a GGUF file nor the name of a Hub model")
        from huggingface_hub import try_to_load_from_cache

        with self._hub_errors():
            for anchor in _ANCHORS:
                cached = try_to_load_from_cache(self.name, anchor, cache_dir=self.download_dir, revision=self.revision)
                if isinstance(cached, str) and not missing(Path(cached).parent):
                    return Path(cached).parent
            # Importing the client takes a third of a second.
            from huggingface_hub import list_repo_files

            files = list_repo_files(self.name, revision=self.revision, token=self.token)
            wanted = [name for pattern in patterns for name in fnmatch.filter(files, pattern)]
            if not wanted:
                return None
            # A file's path in the cache is the snapshot's folder, and then its name in the repository.
            return self._download(self.name, wanted)[0].parents[wanted[0].count("/")]

    def _download(self, repository: str, names: list[str]) -> list[Path]:
        """File by file, as transformers does. `snapshot_download` lists by commit, which not every mirror can."""
        from huggingface_hub import hf_hub_download

        download = partial(
            hf_hub_download, repository, revision=self.revision, cache_dir=self.download_dir, token=self.token
        )
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
            return list(map(Path, threads.map(download, names)))

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        # The Hub's client raises its own errors, its HTTP library's and the system's.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise CheckpointError(
                f"{self.name!r} is not a folder and could not be fetched from the Hugging Face Hub"
                f" (check the name, and set HF_TOKEN for a gated model): {cause}"
            ) from error
