"""The models in Ollama's store."""

import os
from dataclasses import replace

from treadle.checkpoint.ollama_store import PREFIX, OllamaModel, stored_models
from treadle.cli.on_disk.entry import Entry, judged
from treadle.errors import CheckpointError


def ollama_entries() -> list[Entry]:
    return [_entry(model) for model in stored_models()]


def _entry(model: OllamaModel) -> Entry:
    entry = Entry(name=PREFIX + model.name, source="ollama", container=None, path=str(model.manifest))
    try:
        weights = model.blobs("model")
        blobs = [blob for kind in ("model", "projector", "adapter", "tensor") for blob in model.blobs(kind)]
        entry = entry.with_files([model.manifest, *blobs])
    except (CheckpointError, OSError) as error:
        return entry.with_files([model.manifest]).marked("damaged", error)
    try:
        return judged(replace(entry, container="GGUF", path=str(model.gguf_file())))
    except (CheckpointError, OSError) as error:
        is_whole = all(map(os.path.isfile, weights))
        return entry.marked("unsupported" if is_whole else "incomplete", error)
