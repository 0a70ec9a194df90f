"""One model on disk, and how its files are judged."""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from treadle.api.description import pooling_ability
from treadle.checkpoint import Checkpoint, open_checkpoint
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.hub.weight_names import weight_names
from treadle.checkpoint.quantised import read_method
from treadle.config import EngineArgs
from treadle.errors import TreadleError
from treadle.executor.parameters import parameters_by_name
from treadle.executor.pooling_choice import choose_recipe
from treadle.models import build_model
from treadle.models.model import Stage

Status = Literal["ready", "incomplete", "unsupported", "damaged"]


@dataclass(frozen=True, kw_only=True)
class Entry:
    # As the commands take it, with the --revision that it needs, if any.
    name: str
    revision: str | None = None
    source: Literal["hub", "ollama"]
    container: Literal["safetensors", "GGUF"] | None
    # generate, embed, rerank, classify or adapter. None if its files do not say.
    kind: str | None = None
    status: Status = "ready"
    # Why it is not ready.
    reason: str | None = None
    path: str
    size_bytes: int = 0
    # When its newest file was written, in seconds since 1970.
    modified: float = 0

    def with_files(self, paths: Iterable[Path]) -> "Entry":
        statuses = []
        for path in paths:
            with contextlib.suppress(OSError):
                statuses.append(path.stat())
        modified = max((status.st_mtime for status in statuses), default=0)
        return replace(self, size_bytes=sum(status.st_size for status in statuses), modified=modified)

    def marked(self, status: Status, reason: object) -> "Entry":
        return replace(self, status=status, reason=" ".join(str(reason).split()))


def judged(entry: Entry, listing: Collection[str] | None = None) -> Entry:
    """Opens its path, which keeps the Hub out of it. `listing` has the names of all the files of its repository."""
    # What a fault means, as far as the checks have got.
    status: Status = "damaged"
    try:
        checkpoint = _opened(entry.path)
        status = "unsupported"
        config = checkpoint.config
        recipe = choose_recipe(checkpoint, config, EngineArgs(entry.path))
        model = build_model(config, pooling=recipe)
        entry = replace(entry, kind=pooling_ability(recipe) if recipe else "generate")
        wanted = parameters_by_name(Stage(model, range(len(model.layers))))
        if isinstance(checkpoint, Repository):
            read_method(config)
            if listing:
                weight_names(entry.name, Path(entry.path), listing, wanted)
            status = "incomplete"
            checkpoint.tokenizer_folder()
            checkpoint.weight_versions(wanted)
            status = "damaged"
        checkpoint.open_tensors(wanted)
    except TreadleError as error:
        return entry.marked(status, str(error).replace(entry.path, entry.name))
    # One model's files, whatever is in them, must not keep the others from being listed.
    except Exception as error:
        return entry.marked("damaged", f"{type(error).__name__}: {error}")
    return entry


def _opened(path: str) -> Checkpoint:
    """With its config.json or its header read."""
    checkpoint = open_checkpoint(Repository(path))
    _ = checkpoint.config if isinstance(checkpoint, Repository) else getattr(checkpoint, "metadata", None)
    return checkpoint
