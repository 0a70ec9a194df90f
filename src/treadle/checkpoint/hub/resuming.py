"""Downloads weights so that an interruption loses nothing. The Hub's own client throws a partial file away.

A whole file is left as the blob that the client would have made, so the client only has to link to it.
"""

import contextlib
import errno
import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treadle import system

logger = logging.getLogger("treadle")

WEIGHT_SUFFIXES = (".safetensors", ".gguf")
# The client's own ending for what is not a blob yet.
_PARTIAL = ".incomplete"
_SHA256 = re.compile(r"[0-9a-f]{64}")
# The Hub serves larger files only through the client's other protocol.
_MAX_BYTES = 50 * 10**9
# So that a partial file's name stays within 255 bytes.
_MAX_NAME_BYTES = 170
_SECONDS_BETWEEN_TRIES = 0.1


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int
    # Of a large file, the SHA-256.
    etag: str
    # Takes a range of bytes. Yields pieces, each after its position. A server may begin at 0 whatever is asked for.
    read: Callable[[int, int], Iterator[tuple[int, bytes]]]

    def beginning(self, num_bytes: int) -> bytes:
        data = b""
        for position, piece in self.read(0, min(self.size, num_bytes)):
            data = data[:position] + piece
        return data


# Takes a title, the total bytes and those that are there already. Yields a function that takes how many are there now.
Progress = Callable[[str, int, int], AbstractContextManager[Callable[[int], None]]]

_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def resumable_downloads(progress: Progress) -> Iterator[None]:
    """Without this, the client downloads, which may use several connections."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def partial_files(blobs: Path) -> dict[Path, str]:
    """With the name of the file that each will be, without its folder."""
    paths = [path for suffix in WEIGHT_SUFFIXES for path in blobs.glob(f"*{suffix}{_PARTIAL}")]
    return {path: path.name.partition(".")[2].removesuffix(_PARTIAL) for path in paths}


def is_wanted(blobs: Path) -> bool:
    """What a pull has begun, any later command finishes."""
    return _progress.get() is not None or bool(partial_files(blobs))


def fetch_blobs(files: Sequence[RemoteFile], blobs: Path) -> list[RemoteFile]:
    """Returns those that it has fetched. It leaves to the client what it cannot fetch."""
    for file in files:
        if not _can_resume(file):
            logger.info("%s is left to the Hub's client, which shows no progress and cannot resume", file.name)
    files = [file for file in files if _can_resume(file) and not (blobs / file.etag).exists()]
    if not files:
        return []
    blobs.mkdir(parents=True, exist_ok=True)
    sizes = {file.name: _size_of(_partial_path(file, blobs)) for file in files}
    total = sum(file.size for file in files)
    if (needed := total - sum(sizes.values())) > (free := shutil.disk_usage(blobs).free):
        raise OSError(errno.ENOSPC, f"it needs {needed / 1e9:.1f} GB more, and the disk has {free / 1e9:.1f} GB free")
    title = files[0].name + (f" and {len(files) - 1} more" if files[1:] else "")
    with (_progress.get() or _unshown)(title, total, sum(sizes.values())) as show:
        for file in files:
            for size in _fetch_blob(file, blobs):
                sizes[file.name] = size
                show(sum(sizes.values()))
    return files


def move_unless_linkable(files: Sequence[RemoteFile], blobs: Path, snapshot: Path) -> None:
    """Where links cannot be made, as by most users of Windows, the client would copy each blob and keep both."""
    from huggingface_hub.file_download import are_symlinks_supported

    if not files or are_symlinks_supported(blobs.parent):
        return
    for file in files:
        target = (snapshot / file.name).resolve()
        # Whatever is not moved is left to the client.
        with contextlib.suppress(OSError):
            if target.is_relative_to(snapshot.resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                (blobs / file.etag).replace(target)


def _can_resume(file: RemoteFile) -> bool:
    return bool(_SHA256.fullmatch(file.etag)) and 0 < file.size <= _MAX_BYTES


def _unshown(title: str, total: int, done: int) -> AbstractContextManager[Callable[[int], None]]:
    logger.info("going on with the download of %s, at %d%%", title, 100 * done // total)
    return contextlib.nullcontext(lambda done: None)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _partial_path(file: RemoteFile, blobs: Path) -> Path:
    name = file.name.rpartition("/")[2].encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    return blobs / f"{file.etag}.{name}{_PARTIAL}"


def _lock(partial: BinaryIO, name: str) -> None:
    # Some network file systems have no locks. The hash shows if two processes wrote at once.
    with contextlib.suppress(OSError):
        if not system.files.try_lock(partial.fileno()):
            logger.info("waiting for another process, which is downloading %s", name)
            while not system.files.try_lock(partial.fileno()):
                time.sleep(_SECONDS_BETWEEN_TRIES)


def _fetch_blob(file: RemoteFile, blobs: Path) -> Iterator[int]:
    """Yields the size that it has reached."""
    path = _partial_path(file, blobs)
    with open(path, "a+b", opener=system.files.open_shared) as partial:
        _lock(partial, file.name)
        if (blobs / file.etag).exists() or not path.exists():
            path.unlink(missing_ok=True)
            yield file.size
            return
        partial.seek(0)
        hasher = hashlib.file_digest(partial, "sha256")
        for position, piece in file.read(partial.tell(), file.size):
            if position < partial.tell():
                partial.seek(0)
                partial.truncate()
                hasher = hashlib.sha256()
            partial.write(piece)
            hasher.update(piece)
            yield partial.tell()
        partial.flush()
        if hasher.hexdigest() == file.etag:
            path.replace(blobs / file.etag)
        else:
            logger.warning("%s does not have the hash that the Hub gives, so it is downloaded again", file.name)
            path.unlink()
