"""What the Hub's cache holds of one commit, and what it says of the rest.

The layout is read here, since the Hub's own functions for that import its HTTP client.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from treadle.checkpoint.files import cache_folder, read_json
from treadle.errors import CheckpointError


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40,64}", revision) is not None


def _files_in(folder: Path) -> set[str]:
    """By their names in a repository. A link whose blob was deleted does not count."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def hub_cache(download_dir: str | None) -> Path:
    from huggingface_hub import constants

    return Path(download_dir or constants.HF_HUB_CACHE).expanduser()


def _storage(repository: str, download_dir: str | None) -> Path:
    return hub_cache(download_dir) / f"models--{repository.replace('/', '--')}"


def _write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. It holds no path, so on another host it means that host's cache."""

    repository: str
    commit: str
    download_dir: str | None

    @classmethod
    def cached(cls, repository: str, revision: str, download_dir: str | None) -> Self | None:
        """None unless some file of that revision is in the cache."""
        commit = revision
        with contextlib.suppress(OSError, ValueError):
            commit = (_storage(repository, download_dir) / "refs" / revision).read_text(encoding="utf-8").strip()
        snapshot = cls(repository, commit, download_dir)
        return snapshot if is_commit(commit) and snapshot.files() else None

    @classmethod
    def holding(cls, file: Path, repository: str, download_dir: str | None) -> Self:
        commit, *_ = file.absolute().relative_to(_storage(repository, download_dir).absolute() / "snapshots").parts
        return cls(repository, commit, download_dir)

    @property
    def _storage(self) -> Path:
        return _storage(self.repository, self.download_dir)

    @property
    def folder(self) -> Path:
        return self._storage / "snapshots" / self.commit

    @property
    def blobs(self) -> Path:
        """The folder of the contents that the files of all commits link to."""
        return self._storage / "blobs"

    def files(self) -> set[str]:
        return _files_in(self.folder)

    def known_absent(self) -> set[str]:
        """The files that another tool asked for, and that the commit does not have."""
        return _files_in(self._storage / ".no_exist" / self.commit)

    def others(self) -> list[Self]:
        """The repository's other cached commits, the latest download first."""
        folders = sorted(self.folder.parent.glob("*/"), key=lambda folder: folder.stat().st_mtime, reverse=True)
        return [replace(self, commit=folder.name) for folder in folders if folder.name != self.commit]

    def listing(self) -> set[str] | None:
        """The names of the commit's files, cached or not. None if nobody has recorded them."""
        # `snapshot_download` keeps a listing too, in the Hub's newer clients.
        for path in (*self._listing_paths(), self._storage / "trees" / f"{self.commit}.json"):
            with contextlib.suppress(CheckpointError, OSError):
                record = read_json(path)
                names = record.get("files")
                is_sound = isinstance(names, list | dict) and all(isinstance(name, str) for name in names)
                if names and is_sound and record.get("format_version") == 1:
                    return set(names)
        return None

    def record_listing(self, names: Iterable[str]) -> None:
        """If it cannot be written, the next start only has to ask the Hub again."""
        for path in self._listing_paths():
            with contextlib.suppress(OSError):
                _write_whole(path, json.dumps({"format_version": 1, "files": sorted(names)}))
                return

    def _listing_paths(self) -> Iterator[Path]:
        """With the model, so that a copy of the cache has it. Beside a read-only cache, in Treadle's own folder."""
        yield self._storage / ".treadle" / f"{self.commit}.json"
        # RuntimeError means that the user has no home folder.
        with contextlib.suppress(RuntimeError):
            yield cache_folder() / "hub-listings" / self._storage.name / f"{self.commit}.json"

    def record_as(self, revision: str) -> None:
        """The Hub's client notes which commit a branch or a tag means only when it downloads by that name."""
        if self.cached(self.repository, revision, self.download_dir) != self:
            _write_whole(self._storage / "refs" / revision, self.commit)
