"""Finds the models that Ollama has on this machine, by names such as ollama://qwen3:4b. It only reads."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_json
from treadle.errors import CheckpointError

# No Hub model's name can begin like this.
PREFIX = "ollama://"

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
# Ollama 0.40 moved them. Below each lies HOST/NAMESPACE/MODEL/TAG.
_MANIFEST_FOLDERS = ("manifests-v2", "manifests")
_DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MAX_LISTED = 8


@dataclass(frozen=True)
class OllamaModel:
    """A manifest, which names the blobs of one model."""

    # As `ollama list` has it.
    name: str
    store: Path
    manifest: Path

    def blobs(self, kind: str) -> list[Path]:
        """`kind` is "model", "projector", "adapter", "system" or the like. They need not exist."""
        return [self._blob(layer) for layer in self._layers if layer.get("mediaType") == _LAYER + kind]

    def gguf_file(self) -> Path:
        models = self.blobs("model")
        if len(models) != 1:
            raise CheckpointError(
                f"Ollama does not keep {self.name} as one GGUF file; it may be for MLX or for its cloud, or be split"
            )
        if adapters := self.blobs("adapter"):
            raise CheckpointError(
                f"Ollama's {self.name} has an adapter; give {models[0]} as the model, with --lora {adapters[0]}"
            )
        if not models[0].is_file():
            raise CheckpointError(f"Ollama's {self.name} lacks its weights; `ollama pull {self.name}` fetches them")
        return models[0]

    @cached_property
    def _layers(self) -> list[dict[str, Any]]:
        manifest = read_json(self.manifest)
        # A list has a manifest for each of Ollama's runners, within itself or as a blob. Only some are fetched.
        children = _objects(manifest, "manifests")
        manifests = [each if "layers" in each else read_json(self._blob(each)) for each in children] or [manifest]
        choices = [_objects(each, "layers") for each in manifests]

        def has_gguf(layers: list[dict[str, Any]]) -> bool:
            return any(each.get("mediaType") == _LAYER + "model" and self._blob(each).is_file() for each in layers)

        return next(filter(has_gguf, choices), choices[0])

    def _blob(self, layer: dict[str, Any]) -> Path:
        if not (found := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise CheckpointError(f"{self.manifest} is damaged: it has an unusable digest")
        return self.store / "blobs" / f"sha256-{found[1]}"


def _objects(manifest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    values = manifest.get(key)
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def stored_models() -> list[OllamaModel]:
    """Of several with one name, the first store's."""
    models: dict[str, OllamaModel] = {}
    for store in _stores():
        for folder in _MANIFEST_FOLDERS:
            # The service's folder may be closed to this user.
            with contextlib.suppress(OSError):
                for path in sorted((store / folder).glob("*/*/*/[!.]*")):
                    name = _shortest("/".join(path.parts[-4:-1]).replace("%3A", ":") + f":{path.name}")
                    if path.is_file():
                        models.setdefault(name.lower(), OllamaModel(name, store, path))
    return list(models.values())


def find_model(name: str) -> OllamaModel | None:
    """As in Ollama, case does not count, and the tag is `latest` unless one is given."""
    name = name.removeprefix(PREFIX).lower()
    wanted = _shortest(name if ":" in name.rpartition("/")[2] else f"{name}:latest")
    return next((model for model in stored_models() if model.name.lower() == wanted), None)


def require_model(name: str) -> OllamaModel:
    if model := find_model(name):
        return model
    names = [model.name for model in stored_models()]
    if not names:
        places = ", ".join(map(str, _stores()))
        raise CheckpointError(f"no model of Ollama's can be read in {places}; OLLAMA_MODELS names another folder")
    name = name.removeprefix(PREFIX)
    choices = ", ".join(names[:_MAX_LISTED]) + (" and more" if len(names) > _MAX_LISTED else "")
    raise CheckpointError(f"Ollama has no model {name!r:.200}, which `ollama pull` would fetch; it has: {choices}")


def _stores() -> Iterator[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        yield Path(chosen)
    # RuntimeError means that the user has no home folder.
    with contextlib.suppress(RuntimeError):
        yield Path.home() / ".ollama" / "models"
    yield _SERVICE_STORE


def _shortest(name: str) -> str:
    """Without the default host and namespace."""
    for host in _DEFAULT_HOSTS:
        name = name.removeprefix(f"{host}/")
    return name.removeprefix("library/")
