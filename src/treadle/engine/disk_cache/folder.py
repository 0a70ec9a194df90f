"""The files of the prefix cache on disk.

A file has one piece and then a seal: a checksum of its name and its bytes. Every read checks the seal, so a file that
is torn or misplaced is only a miss. That is also why nothing is synced.

Processes read without a lock, since a file gets its name only once it is whole. They write one at a time, under a lock
on the file that counts the folder's bytes. So the bound holds for all of them together, and nobody has to list the
folder until it is full.
"""

import contextlib
import errno
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from treadle.ops import Bytes
from treadle.system import files

_SEAL_BYTES = xxhash.xxh3_128().digest_size
_PIECE_NAME = re.compile(r"[0-9a-f]{64}")
_PARTIAL, _USAGE = "partial", "usage"
# The count and then its negative, which shows that it is not damaged.
_USAGE_RECORD = struct.Struct("<qq")
# A file is counted in whole blocks of the file system.
_FILE_SYSTEM_BLOCK = 4096
# A full folder is cut down to this share of its bound, so that it is seldom listed.
_SHARE_AFTER_TRIM = 7 / 8
# Other programs need the disk too.
_LEAST_FREE_BYTES = 1 << 30
# A process may be suspended while it has the lock.
_LOCK_SECONDS = 10.0
_SECONDS_BETWEEN_TRIES = 0.005


class Write(NamedTuple):
    """What is to become of one file."""

    # None only marks the file as used.
    data: Bytes | None
    # In nanoseconds. The files with the earliest times are the first to go.
    used_at: int


class Folder:
    """A private folder of our own within the one that the user named, so that nothing else there is ever touched."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path = parent / f"treadle-prefixes-{files.user_id()}"
        self._max_bytes = max_bytes
        # Until `create` has found that, nothing in it is read or changed.
        self._is_ours = False

    def create(self) -> None:
        """Raises OSError if it cannot be made, or is not this user's."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._is_ours = files.make_private_folder(self.path)
        if not self._is_ours:
            raise PermissionError(f"{self.path} is a link, or belongs to another user")

    def has(self, name: str) -> bool:
        return self._is_ours and os.access(self._path_of(name), os.F_OK)

    def read(self, names: Sequence[str], rows: Bytes) -> int:
        """Fills a row from each file, up to the first that is missing or damaged. Returns how many it has filled."""
        if not self._is_ours:
            return 0
        with contextlib.ExitStack() as stack:
            descriptors = []
            for name in names:
                try:
                    descriptors.append(stack.enter_context(self._open(name, os.O_RDONLY)))
                except OSError as error:
                    if error.errno in (errno.EACCES, errno.ELOOP):
                        self._discard(name)
                    break
                # The disk then works on many files at once.
                files.prefetch(descriptors[-1])
            for index, descriptor in enumerate(descriptors):
                if not _read_checked(descriptor, names[index], rows[index]):
                    self._discard(names[index])
                    return index
            return len(descriptors)

    def write(self, writes: Mapping[str, Write]) -> None:
        """Raises OSError at the first file that cannot be written."""
        # The user may delete the folder at any time.
        self.create()
        new = {name: write for name, write in writes.items() if not self._mark_used(name, write.used_at)}
        if all(write.data is None for write in new.values()):
            return
        with self._locked() as usage:
            used = _read_usage(usage)
            if used is None:
                used = self._trim(self._max_bytes)
            bound = self._bound(used)
            for name, (data, used_at) in new.items():
                if data is None:
                    continue
                size = _counted_size(data.nbytes + _SEAL_BYTES)
                if size > bound:
                    raise OSError(f"prefix_cache_bytes and the free disk leave no room for a file of {size} bytes")
                if used + size > bound:
                    used = self._trim(int(bound * _SHARE_AFTER_TRIM) - size)
                # First, so that a kill leaves the count too high, which the next trim mends.
                used += size
                _write_usage(usage, used)
                self._write_file(name, data, used_at)

    def pieces(self) -> list[Path]:
        return [path for path in self.path.glob("*") if _PIECE_NAME.fullmatch(path.name)]

    def clear(self) -> None:
        self.create()
        with self._locked() as usage:
            (self.path / _PARTIAL).unlink(missing_ok=True)
            _write_usage(usage, self._trim(0))

    def _bound(self, used: int) -> int:
        """The bytes that the folder may have now."""
        room = used + shutil.disk_usage(self.path).free - _LEAST_FREE_BYTES
        # Other programs have filled the disk. One trim would follow another, until nothing was left.
        if room < used * _SHARE_AFTER_TRIM:
            raise OSError("less than 1 GB is left on the disk")
        return min(self._max_bytes, room)

    def _path_of(self, name: str) -> str:
        # pathlib would take longer than the system calls do. It also interns each name, which Python 3.12 never frees.
        return f"{self.path}/{name}"

    @contextlib.contextmanager
    def _open(self, name: str, flags: int) -> Iterator[int]:
        descriptor = files.open_private(self._path_of(name), flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Yields the descriptor of the file that has the count."""
        with self._open(_USAGE, os.O_RDWR | os.O_CREAT) as usage:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not files.try_lock(usage):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps the folder locked")
                time.sleep(_SECONDS_BETWEEN_TRIES)
            try:
                yield usage
            finally:
                files.unlock(usage)

    def _discard(self, name: str) -> None:
        """A damaged file has to go, or it would never be written again."""
        with contextlib.suppress(OSError):
            files.delete_unless_busy(self._path_of(name))

    def _mark_used(self, name: str, used_at: int) -> bool:
        try:
            os.utime(self._path_of(name), ns=(used_at, used_at))
        except OSError:
            return False
        return True

    def _write_file(self, name: str, data: Bytes, used_at: int) -> None:
        """All writers use one partial file, so whatever a killed one leaves is gone with the next write."""
        with self._open(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            if files.write_parts(descriptor, [data.data, memoryview(_seal(name, data))]) < data.nbytes + _SEAL_BYTES:
                raise OSError("the disk is full")
        os.utime(self._path_of(_PARTIAL), ns=(used_at, used_at))
        os.replace(self._path_of(_PARTIAL), self._path_of(name))  # noqa: PTH105

    def _trim(self, max_bytes: int) -> int:
        """Deletes the files that were used longest ago. Returns the bytes of the rest."""
        pieces = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                # A reader may be deleting a damaged one.
                with contextlib.suppress(FileNotFoundError):
                    if _PIECE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        pieces.append((status.st_mtime_ns, _counted_size(status.st_size), entry.name))
        used = sum(size for _, size, _ in pieces)
        for _, size, name in sorted(pieces):
            if used <= max_bytes:
                break
            if files.delete_unless_busy(self._path_of(name)):
                used -= size
        return used


def _seal(name: str, data: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(data.data)
    checksum.update(name.encode())
    return checksum.digest()


def _read_checked(descriptor: int, name: str, row: Bytes) -> bool:
    seal = bytearray(_SEAL_BYTES)
    try:
        # Anyone can make a seal, so the files of other users count for nothing.
        if not files.is_own(descriptor) or os.fstat(descriptor).st_size != row.nbytes + _SEAL_BYTES:
            return False
        files.read_parts(descriptor, [row.data, memoryview(seal)])
    except OSError:
        return False
    return seal == _seal(name, row)


def _counted_size(num_bytes: int) -> int:
    return max(1, -(-num_bytes // _FILE_SYSTEM_BLOCK)) * _FILE_SYSTEM_BLOCK


def _read_usage(descriptor: int) -> int | None:
    os.lseek(descriptor, 0, os.SEEK_SET)
    record = os.read(descriptor, _USAGE_RECORD.size)
    if len(record) < _USAGE_RECORD.size:
        return None
    used, negative = _USAGE_RECORD.unpack(record)
    return used if 0 < used == -negative else None


def _write_usage(descriptor: int, used: int) -> None:
    os.lseek(descriptor, 0, os.SEEK_SET)
    os.write(descriptor, _USAGE_RECORD.pack(used, -used))
