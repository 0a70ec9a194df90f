"""Finds the SHA-256 of a file as it was when it was loaded, without reading it if that can be helped.

A load only notes which version of each file it reads. The hash is found later, if anyone needs it: in the name that the
Hub's cache gives the file, in Treadle's own cache, or else by reading the file, provided that it is still that version.
"""

import contextlib
import hashlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from treadle.checkpoint.files import cache_folder
from treadle.errors import CheckpointError
from treadle.system import files

_SECOND_NS = 10**9
# File times move in ticks: the kernel's, of at most 16 ms, or on some file systems of one or two seconds.
_FINE_TICK_NS = 20 * 10**6
_COARSE_TICK_NS = 2 * _SECOND_NS
_READ_BYTES = 1 << 20
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Stamp(NamedTuple):
    """What changes when a file is written or replaced. A program can set `modified_ns` back, but not `changed_ns`."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path | int, follow_symlinks: bool = True) -> Self:
        status = os.stat(file, follow_symlinks=follow_symlinks)  # noqa: PTH116 - it may be a descriptor.
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, files.changed_ns(file, status))


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one time."""

    path: Path
    # None if the file changed while it was being read, so that nobody knows what was read.
    stamp: _Stamp | None
    hub_hash: str | None = None
    # For the file of one of sentence-transformers' modules: its folder and a slash, which go before its tensors' names.
    prefix: str = ""


def note_versions(paths: Iterable[Path]) -> list[FileVersion]:
    """Call it before the files are read. Any write after it returns gives a file another stamp."""
    versions = []
    wait_ns = 0
    for path in paths:
        try:
            stamp = _Stamp.of(path)
            versions.append(FileVersion(path.absolute(), stamp, _hub_hash(path, stamp)))
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error}") from None
        # A file that is written again within the same tick keeps its stamp, so that tick has to be over first.
        tick_ns = _FINE_TICK_NS if stamp.changed_ns % _SECOND_NS else _COARSE_TICK_NS
        age_ns = max(0, time.time_ns() - stamp.changed_ns)
        wait_ns = max(wait_ns, tick_ns - age_ns)
    time.sleep(wait_ns / _SECOND_NS)
    return versions


def confirm_version(version: FileVersion) -> FileVersion:
    """Call it after the file has been read."""
    with contextlib.suppress(OSError):
        if _Stamp.of(version.path) == version.stamp:
            return version
    return replace(version, stamp=None, hub_hash=None)


def is_rewritten(old: FileVersion, new: FileVersion) -> bool:
    """Whether a file is known to have been written between the two. A new mode, owner or link does not count."""
    return bool(old.stamp and new.stamp and old.stamp.modified_ns != new.stamp.modified_ns)


def content_hash(version: FileVersion, stop: threading.Event | None = None) -> str:
    """If that version is gone and its hash unknown, the result is random, so that it matches no other weights."""
    found = version.hub_hash or _recall(version)
    if found is None:
        found = _read_and_hash(version, stop or threading.Event())
        if found is not None:
            _remember(version, found)
    return found or secrets.token_hex(32)


def folder_of_records() -> Path:
    return cache_folder() / "file-hashes"


def records() -> list[Path]:
    """The files of the hashes that are remembered."""
    return [path for path in folder_of_records().glob("*") if _SHA256.fullmatch(path.name) and path.is_file()]


def forget_hashes() -> None:
    for path in records():
        path.unlink(missing_ok=True)


def _hub_hash(path: Path, stamp: _Stamp) -> str | None:
    """The Hub's cache stores a large file as blobs/SHA256, and then links to it."""
    if not path.is_symlink():
        return None
    blob = path.readlink()
    if blob.parent.name != "blobs" or not _SHA256.fullmatch(blob.name):
        return None
    # A blob that is newer than its link may have been edited through the link.
    link = _Stamp.of(path, follow_symlinks=False)
    if stamp.modified_ns > link.modified_ns or stamp.changed_ns > link.changed_ns:
        return None
    return blob.name


def _read_and_hash(version: FileVersion, stop: threading.Event) -> str | None:
    """None if the file is no longer this version, or if `stop` is set."""
    hasher = hashlib.sha256()
    try:
        with version.path.open("rb", buffering=0) as file:
            while _Stamp.of(file.fileno()) == version.stamp and not stop.is_set():
                data = file.read(_READ_BYTES)
                if not data:
                    return hasher.hexdigest()
                hasher.update(data)
    except OSError:
        return None
    return None


def _record_path(version: FileVersion) -> Path:
    """One record for each path, so that the hash of a new version replaces that of the old."""
    return folder_of_records() / hashlib.sha256(os.fsencode(version.path)).hexdigest()


def _record(version: FileVersion, file_hash: str) -> str:
    """The hash, and a checksum that ties it to this version. A stale record fails the check as a damaged one does."""
    checksum = hashlib.sha256(f"{version.stamp} {file_hash}".encode()).hexdigest()
    return f"{file_hash} {checksum}\n"


def _recall(version: FileVersion) -> str | None:
    try:
        with open(_record_path(version), encoding="ascii", opener=files.open_private) as file:
            record = file.read()
    # RuntimeError means that the user has no home folder.
    except (OSError, ValueError, RuntimeError):
        return None
    file_hash = record.partition(" ")[0]
    return file_hash if record == _record(version, file_hash) else None


def _remember(version: FileVersion, file_hash: str) -> None:
    """If the cache cannot be written, the next start only has to hash the file again."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _record_path(version)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            partial.write_text(_record(version, file_hash), encoding="ascii")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
