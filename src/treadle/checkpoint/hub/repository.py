"""A model's files by the name that a user gives: a folder, a GGUF file, a model on the Hub, or one of Ollama's."""

import logging
import re
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint import ollama_store
from treadle.checkpoint.files import read_json
from treadle.checkpoint.hub import fetch, fetch_vision
from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.gguf_names import DEFAULT_LABEL
from treadle.checkpoint.hub.small_files import TOKENIZERS, read_image_settings
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.checkpoint.hub.weight_names import module_weight_name, weight_names
from treadle.checkpoint.quantised.settings import with_settings_file
from treadle.checkpoint.safetensors import SafetensorsFiles
from treadle.checkpoint.sentence_transformers import read_recipe
from treadle.checkpoint.sentence_transformers.modules import Module, modules_in_folders
from treadle.checkpoint.tensors import TensorFinder
from treadle.checkpoint.versions import FileVersion, note_versions
from treadle.errors import CheckpointError
from treadle.pooling_recipe import PoolingRecipe

logger = logging.getLogger("treadle")

# Ollama's users write the host. C:/model is not a name with a label.
_HUB_NAME = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<label>\w[\w./-]*))?"
)
_CONFIG = ("config.json",)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file()]


@cache
def _warn_of_modelfile(name: str) -> None:
    logger.warning("Ollama gives %s a system prompt or messages of its own, which are not used here", name)


@dataclass(frozen=True)
class Repository:
    """A folder, a GGUF file, or a model on the Hub. One that is already cached opens without the network."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def folder_with(self, required: str) -> Path:
        """The folder of the small files: configuration, tokenizer and templates."""
        return self._folder_with((required,))

    def tokenizer_folder(self) -> Path:
        """The same folder, with tokenizer.json, Mistral's tekken.json or BERT's vocab.txt in it."""
        return self._folder_with(TOKENIZERS)

    @cached_property
    def config(self) -> dict[str, Any]:
        """With the settings of its quantisation, wherever the repository keeps them."""
        folder = self.folder_with("config.json")
        return with_settings_file(read_json(folder / "config.json"), folder)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder_with("config.json") / "generation_config.json")

    def declared_pooling(self, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
        folder = self.folder_with("config.json")
        if self._modules:
            self.fetch_pooling_files(is_embedder=True)
        return read_recipe(folder, hf_config)

    def fetch_pooling_files(self, is_embedder: bool) -> None:
        """For a model that is going to pool. The cache of one that generates is complete without these."""
        if not self._path.is_dir():
            fetch.fetch_pooling_files(self.hub, self._snapshot, is_embedder)

    def image_settings(self) -> dict[str, Any] | None:
        """As preprocessor_config.json has them. None if the model has none."""
        folder = self.folder_with("config.json")
        if not self.is_local:
            fetch_vision.fetch_image_settings(self.hub, self._snapshot)
        return read_image_settings(folder)

    def fetch_mmproj(self, model: Path) -> tuple[Path | None, list[str]]:
        """The one that belongs to this GGUF file of a model on the Hub, if any, and the names of all the files."""
        return fetch_vision.fetch_mmproj(self.hub, model)

    def lists_mmproj(self, model: Path) -> bool:
        """Whether the cache knows of one. The Hub is not asked."""
        return fetch_vision.lists_mmproj(self.hub, model)

    def fetch_named_mmproj(self, model: Path, name: str) -> Path:
        return fetch_vision.fetch_named_mmproj(self.hub, model, name)

    @cached_property
    def ollama_model(self) -> ollama_store.OllamaModel | None:
        """None unless the name is of that kind."""
        is_ollamas = self.name.startswith(ollama_store.PREFIX) and not Path(self.name).exists()
        return ollama_store.require_model(self.name) if is_ollamas else None

    def with_hint(self, error: HubError) -> HubError:
        """A name that the Hub does not know may be one from `ollama list`."""
        if model := ollama_store.find_model(self.name):
            return HubError(f"{error}. For Ollama's model of that name, give {ollama_store.PREFIX}{model.name}")
        return error

    @property
    def is_local(self) -> bool:
        return self._path.exists()

    @property
    def is_gguf(self) -> bool:
        return self._path.is_file() or (not self._path.exists() and self.gguf_label is not None)

    def gguf_file(self) -> Path:
        """One of its files, with the others beside it."""
        if not self._path.is_file():
            try:
                return fetch.fetch_gguf(self.hub, self.gguf_label or DEFAULT_LABEL)
            except HubError as error:
                raise self.with_hint(error) from error.__cause__
        if self.ollama_model and (self.ollama_model.blobs("system") or self.ollama_model.blobs("messages")):
            _warn_of_modelfile(self.ollama_model.name)
        with self._path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{self._path} is not a GGUF file; for safetensors, give their folder")
        return self._path

    def open_tensors(self, wanted: Container[str]) -> tuple[TensorFinder, list[FileVersion]]:
        files = self.weight_versions(wanted)
        return SafetensorsFiles(files).find, files

    def weight_versions(self, wanted: Container[str]) -> list[FileVersion]:
        """Of the files that hold the tensors of these names, with those of sentence-transformers' modules."""
        modules = [each.folder for each in self._modules if each.layer and f"{each.layer}.weight" in wanted]
        # The small ones come first, so that a pickle among them is refused before the long download.
        prefixes = {self._module_weights(module).absolute(): f"{module}/" for module in modules}
        versions = note_versions([*self.weight_files(wanted), *prefixes])
        return [replace(version, prefix=prefixes.get(version.path, "")) for version in versions]

    def weight_files(self, wanted: Container[str]) -> list[Path]:
        """The model's own files that hold the tensors of these names."""
        if not self._path.is_dir():
            return fetch.fetch_weights(self.hub, self._snapshot, wanted)
        folder = self.folder_with("config.json")
        names = weight_names(self.name, folder, _names_in(folder), wanted)
        for name in names:
            if not (folder / name).is_file():
                raise CheckpointError(f"{self.name} has no {name}")
        return [folder / name for name in names]

    def _module_weights(self, module: str) -> Path:
        if not self._path.is_dir():
            return fetch.fetch_module_weights(self.hub, self._snapshot, module)
        names = [f"{module}/{name}" for name in _names_in(self._path / module)]
        return self._path / module_weight_name(self.name, module, names)

    @cached_property
    def _modules(self) -> list[Module]:
        """They are pickled with the rest, since a rank on another host may not have their list."""
        return modules_in_folders(self._path if self._path.is_dir() else self._snapshot.folder)

    @property
    def _path(self) -> Path:
        return self.ollama_model.gguf_file() if self.ollama_model else Path(self.name).expanduser()

    @property
    def gguf_label(self) -> str | None:
        found = _HUB_NAME.fullmatch(self.name)
        if found and not found["label"] and found["host"] and "gguf" in found["repository"].lower():
            return DEFAULT_LABEL
        return found["label"] if found else None

    @property
    def hub(self) -> HubClient:
        found = _HUB_NAME.fullmatch(self.name)
        if not found:
            raise CheckpointError(f"{self.name!r} is neither a folder, a GGUF file nor the name of a Hub model")
        return HubClient(found["repository"], self.revision or "main", self.download_dir, self.token)

    @cached_property
    def _snapshot(self) -> Snapshot:
        """It is pickled with the rest, so ranks on other hosts take their weights from the same commit."""
        try:
            return fetch.fetch_small_files(self.hub, _CONFIG)
        except HubError as error:
            raise self.with_hint(error) from error.__cause__

    def _folder_with(self, one_of: Collection[str]) -> Path:
        folder, listing = self._path, None
        if not folder.is_dir():
            snapshot = self._snapshot if one_of == _CONFIG else fetch.fetch_small_files(self.hub, one_of)
            folder, listing = snapshot.folder, snapshot.listing()
        if not any((folder / name).is_file() for name in one_of):
            raise fetch.missing_file_error(self.name, one_of, listing or _names_in(folder))
        return folder
