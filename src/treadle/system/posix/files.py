"""Files that several processes use at once, and files that may have been put there by someone else."""

import sys

assert sys.platform != "win32"

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

# The least by which the times of two files can differ.
TIME_STEP_NS = 1
EXAMPLE_URL = "file:///folder/image.png"
_LOCAL_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
# Opening a named pipe would otherwise wait for its other end.
_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def open_shared(path: str | Path, flags: int) -> int:
    """An `opener` for a file that may be renamed or deleted while it is open."""
    return os.open(path, flags, 0o666)


def open_private(path: str, flags: int) -> int:
    """The same, for a file that only this user may read. A link raises OSError with ELOOP."""
    return os.open(path, flags | _CAREFULLY, 0o600)


def open_within(folder: Path, path: Path) -> int | None:
    """A descriptor for reading whatever is at the path, or None if that is outside the folder.

    Links are resolved first, and none is followed afterwards, so one that appears meanwhile leads nowhere.
    """
    real_folder, real_path = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    if not real_path.is_relative_to(real_folder):
        return None
    descriptor = os.open(real_folder, os.O_RDONLY | os.O_DIRECTORY)
    for name in real_path.relative_to(real_folder).parts:
        outer = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | _CAREFULLY, dir_fd=outer)
        finally:
            os.close(outer)
    return descriptor


def path_of_url(url: str) -> Path | None:
    """None unless it is a file URL of this host."""
    match = _LOCAL_FILE_URL.fullmatch(url)
    return Path(unquote(match[1], errors="surrogateescape")) if match else None


def try_lock(descriptor: int) -> bool:
    """False if another opening of the file has the lock. It keeps nobody from reading, and ends with its process.

    Raises OSError on a file system without locks.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing it would not do, if a fork has copied the descriptor."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def user_id() -> str:
    return str(os.geteuid())


def is_own(descriptor: int) -> bool:
    return os.fstat(descriptor).st_uid == os.geteuid()


def make_private_folder(path: Path) -> bool:
    """False if what is there already is a link, or belongs to another user."""
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        return False
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        path.chmod(0o700)
    return True


def delete_unless_busy(path: str | Path) -> bool:
    """False if it has to stay, because a process is using it. Here that process just keeps the old content."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # noqa: PTH108
    return True


def read_parts(descriptor: int, parts: Sequence[memoryview]) -> int:
    return os.readv(descriptor, parts)


def write_parts(descriptor: int, parts: Sequence[memoryview]) -> int:
    return os.writev(descriptor, parts)


def prefetch(descriptor: int) -> None:
    """A hint that all of the file will be read."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)


def create_sparse(path: Path, size: int) -> None:
    """A file of zeros that takes no room."""
    path.touch()
    os.truncate(path, size)


def changed_ns(file: Path | int, status: os.stat_result) -> int:
    """When the file of that status was last changed in any way. No program can set that time back."""
    return status.st_ctime_ns
