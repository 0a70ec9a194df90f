"""Packed weights on disk, so that a later start only has to map them.

A file has one rank's matrices as they lie in memory, and then a seal: a hash of their key and their checksum. Every
start checks the seal, so a file that is torn or misplaced is only packed again. That is also why nothing is synced.
"""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import shutil
import stat
import threading
import time
from pathlib import Path

from treadle.backends.cpu import _native
from treadle.backends.cpu.weights import PackedWeights
from treadle.checkpoint.files import cache_folder
from treadle.executor import machine
from treadle.system import files

logger = logging.getLogger("treadle")

# Part of every key. Raise it whenever the same checkpoint would give other packed bytes; a test says when.
LAYOUT_VERSION = 1
_SEAL_BYTES = hashlib.sha256().digest_size
_WHOLE, _PARTIAL = ".packed", ".partial"
# A key and a rank. The folder may be anyone's, so no other file is counted or deleted.
_OWN_NAME = re.compile(r"[0-9a-f]{64}-\d+(\.packed|\.[0-9a-f]{16}\.partial)")
# A partial file that has not grown for so long was left by a process that died.
_ABANDONED_SECONDS = 3600
# Other programs need the disk too.
_LEAST_FREE_BYTES = 1 << 30
# RuntimeError means that the user has no home folder.
_DISK_ERRORS = (OSError, RuntimeError)


def is_usable() -> bool:
    """Whether the folder can take a file, or has one. If not, hashing a checkpoint for its key would be wasted."""
    try:
        folder = folder_of_weights()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            _delete_abandoned(folder)
        elif not any(path.suffix == _WHOLE for path in _files(folder)):
            raise OSError(f"{folder} is read-only")
        return True
    except _DISK_ERRORS as error:
        _report_not_saved(error)
        return False


def restore(weights: PackedWeights, key: str) -> bool:
    """Maps the saved matrices in place of those in memory, which are zeros. They stay zeros if it returns False."""
    try:
        path = folder_of_weights() / f"{key}{_WHOLE}"
        with open(path, "rb", opener=files.open_private) as file:
            # Reading a mapping beyond the end of its file would end the process.
            if os.fstat(file.fileno()).st_size != weights.num_bytes + _SEAL_BYTES:
                return False
            file.seek(weights.num_bytes)
            seal = file.read()
            is_mapped = weights.arena.map_file(file.fileno())
    except _DISK_ERRORS:
        return False
    if not is_mapped or seal != _seal(key, weights.checksum()):
        weights.arena.clear()
        return False
    # The time of a file is that of its last use. A read-only folder serves too.
    with contextlib.suppress(OSError):
        os.utime(path)
    return True


def save_in_background(weights: PackedWeights, key: str, max_bytes: int) -> threading.Thread:
    """The weights must not change until the thread has ended. The interpreter waits for it as it exits."""

    def run() -> None:
        machine.yield_to_other_threads()
        # The threads of the weights' own device are running steps.
        save(weights, key, max_bytes, _native.Device("portable", 1))

    thread = threading.Thread(target=run, name="treadle-save-weights", daemon=False)
    thread.start()
    return thread


def save(weights: PackedWeights, key: str, max_bytes: int, device: _native.Device | None = None) -> None:
    """If that fails, the next start only has to pack them again."""
    try:
        folder = folder_of_weights()
        if shutil.disk_usage(folder).free < weights.num_bytes + _LEAST_FREE_BYTES:
            raise OSError(f"the disk of {folder} is nearly full")
        _trim(folder, max_bytes - weights.num_bytes - _SEAL_BYTES)
        partial = folder / f"{key}.{secrets.token_hex(8)}{_PARTIAL}"
        try:
            with partial.open("xb") as file:
                file.write(weights.arena.contents().data)
                file.write(_seal(key, weights.arena.checksum(device) if device else weights.checksum()))
            _publish(partial, folder / f"{key}{_WHOLE}")
        finally:
            partial.unlink(missing_ok=True)
        # Another rank or process may have been writing too.
        _trim(folder, max_bytes)
    except _DISK_ERRORS as error:
        _report_not_saved(error)


def saved_files() -> list[Path]:
    """Whole or partial."""
    folder = folder_of_weights()
    return list(_files(folder)) if folder.is_dir() else []


def clear() -> None:
    """An engine keeps a file that it has mapped, and the one that it is writing."""
    for path in saved_files():
        with contextlib.suppress(FileNotFoundError):
            if path.suffix == _WHOLE or path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                files.delete_unless_busy(path)


def folder_of_weights() -> Path:
    return cache_folder() / "weights"


def _seal(key: str, checksum: int) -> bytes:
    return hashlib.sha256(f"{key} {checksum}".encode()).digest()


def _publish(partial: Path, whole: Path) -> None:
    """A process that has mapped an older file of this name keeps that one. If it cannot be replaced, it will serve."""
    try:
        partial.replace(whole)
    except PermissionError:
        if not whole.is_file():
            raise


def _trim(folder: Path, max_bytes: int) -> None:
    """Deletes the files that were used longest ago. That does no harm to a process that has mapped one."""
    statuses = _files(folder)
    total_bytes = sum(status.st_size for status in statuses.values())
    for path, status in sorted(statuses.items(), key=lambda entry: entry[1].st_mtime_ns):
        if total_bytes > max_bytes and files.delete_unless_busy(path):
            total_bytes -= status.st_size


def _delete_abandoned(folder: Path) -> None:
    for path, status in _files(folder).items():
        if path.suffix == _PARTIAL and status.st_mtime < time.time() - _ABANDONED_SECONDS:
            files.delete_unless_busy(path)


def _files(folder: Path) -> dict[Path, os.stat_result]:
    """Ours, whole or partial. Other processes may be deleting them."""
    statuses = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _OWN_NAME.fullmatch(path.name) and stat.S_ISREG((status := path.stat()).st_mode):
                statuses[path] = status
    return statuses


def _report_not_saved(error: Exception) -> None:
    logger.warning(
        "the packed weights are not saved for the next start: %s; TREADLE_CACHE_DIR sets their folder", error
    )
