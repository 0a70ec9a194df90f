"""Files that several processes use at once, and files that may have been put there by someone else."""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import errno
import io
import msvcrt
import os
import re
import stat
from collections.abc import Iterator, Sequence
from ctypes.wintypes import DWORD
from pathlib import Path
from urllib.parse import unquote

from treadle.system.windows import api, owners

EXAMPLE_URL = "file:///C:/folder/image.png"
# People also write file://C:\folder, with a slash too few.
_LOCAL_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?/?([a-z](?::|%3a).*)", re.IGNORECASE | re.DOTALL)

_READ, _WRITE, _READ_ATTRIBUTES, _READ_CONTROL = 0x8000_0000, 0x4000_0000, 0x80, 0x2_0000
_ACCESS = {os.O_RDONLY: _READ, os.O_WRONLY: _WRITE | _READ_ATTRIBUTES | _READ_CONTROL, os.O_RDWR: _READ | _WRITE}
_SHARE_READ_WRITE_DELETE = 7
_CREATE_ALWAYS, _OPEN_EXISTING, _OPEN_ALWAYS = 2, 3, 4
_DISPOSITIONS = {0: _OPEN_EXISTING, os.O_CREAT: _OPEN_ALWAYS, os.O_CREAT | os.O_TRUNC: _CREATE_ALWAYS}
# FILE_FLAG_OPEN_REPARSE_POINT and FILE_FLAG_BACKUP_SEMANTICS.
_THE_LINK_ITSELF, _FOLDERS_TOO = 0x20_0000, 0x200_0000
# The bit in the tag of a reparse point that leads elsewhere. Files that OneDrive keeps have a tag without it.
_NAME_SURROGATE = 0x2000_0000
_FSCTL_SET_SPARSE = 0x9_00C4
_ERROR_LOCK_VIOLATION = 33
# Nobody else can read what is locked, so the lock is on a byte that no file has. The numbers are halves of 64 bits.
_LOCKED_RANGE = (0, 1 << 30, 1, 0)
_MAX_PATH_CHARACTERS = 1 << 15
# Windows counts tenths of a microsecond since 1601.
TIME_STEP_NS = 100
_STEPS_BEFORE_1970 = 11_644_473_600 * 10**7


def _create(path: str | Path, access: int, disposition: int, options: int) -> int:
    """A handle that lets others rename and delete the file, which one of Python's does not."""
    if "\0" in os.fspath(path):
        raise ValueError("embedded null character")
    try:
        return api.CreateFile(os.fspath(path), access, _SHARE_READ_WRITE_DELETE, None, disposition, options, None)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _open(path: str | Path, flags: int, options: int = 0) -> int:
    access, disposition = _ACCESS[flags & (os.O_WRONLY | os.O_RDWR)], _DISPOSITIONS[flags & (os.O_CREAT | os.O_TRUNC)]
    return msvcrt.open_osfhandle(_create(path, access, disposition, options), flags & os.O_APPEND | os.O_NOINHERIT)


@contextlib.contextmanager
def _inspecting(file: Path | int, access: int, options: int = 0) -> Iterator[int]:
    if isinstance(file, int):
        yield msvcrt.get_osfhandle(file)
        return
    handle = _create(file, access, _OPEN_EXISTING, options | _FOLDERS_TOO)
    try:
        yield handle
    finally:
        api.CloseHandle(handle)


def _is_link(status: os.stat_result) -> bool:
    """A symbolic link or a junction."""
    return bool(status.st_reparse_tag & _NAME_SURROGATE)


def open_shared(path: str | Path, flags: int) -> int:
    return _open(path, flags)


def open_private(path: str, flags: int) -> int:
    """A new file is as private as its folder."""
    with contextlib.suppress(FileNotFoundError):
        if _is_link(os.lstat(path)):
            raise OSError(errno.ELOOP, "it is a link", path)
    return _open(path, flags)


def open_within(folder: Path, path: Path) -> int | None:
    """What was opened is asked where it lies, so a link that appears after the first check gains nothing."""
    real_folder = Path(os.path.realpath(folder))
    # Merely resolving a path may log in to another host, or open a device such as COM1.
    if _drive_of(path) not in (_drive_of(folder), _drive_of(real_folder)):
        return None
    real_path = Path(os.path.realpath(path))
    if not real_path.is_relative_to(real_folder):
        return None
    with _inspecting(real_folder, _READ_ATTRIBUTES) as handle:
        final_folder = _final_path(handle)
    with contextlib.ExitStack() as unless_within:
        descriptor = _open(real_path, os.O_RDONLY, _FOLDERS_TOO)
        unless_within.callback(os.close, descriptor)
        if not _final_path(msvcrt.get_osfhandle(descriptor)).is_relative_to(final_folder):
            return None
        unless_within.pop_all()
    return descriptor


def _drive_of(path: Path) -> str:
    return os.path.splitdrive(os.path.abspath(path))[0].lower()  # noqa: PTH100 - `resolve` would follow it.


def _final_path(handle: int) -> Path:
    name = ctypes.create_unicode_buffer(_MAX_PATH_CHARACTERS)
    api.GetFinalPathName(handle, name, _MAX_PATH_CHARACTERS, 0)
    return Path(name.value)


def path_of_url(url: str) -> Path | None:
    """It must begin with a drive's letter."""
    match = _LOCAL_FILE_URL.fullmatch(url)
    return Path(unquote(match[1], errors="surrogateescape")) if match else None


def try_lock(descriptor: int) -> bool:
    try:
        api.LockFile(msvcrt.get_osfhandle(descriptor), *_LOCKED_RANGE)
    except OSError as error:
        if error.winerror != _ERROR_LOCK_VIOLATION:
            raise
        return False
    return True


def unlock(descriptor: int) -> None:
    api.UnlockFile(msvcrt.get_osfhandle(descriptor), *_LOCKED_RANGE)


def user_id() -> str:
    """The last part of the SID, such as 1001."""
    return str(int.from_bytes(owners.user()[-4:], "little"))


def is_own(descriptor: int) -> bool:
    return owners.is_own(msvcrt.get_osfhandle(descriptor))


def make_private_folder(path: Path) -> bool:
    """The mode gives a new folder its access list, from Python 3.11.10 and 3.12.4 on. An old one keeps what it has."""
    path.mkdir(mode=0o700, exist_ok=True)
    if _is_link(path.lstat()):
        return False
    with _inspecting(path, _READ_CONTROL, _THE_LINK_ITSELF) as handle:
        return owners.is_own(handle)


def delete_unless_busy(path: str | Path) -> bool:
    """A file that is mapped, or that Python's `open` has opened, cannot be deleted."""
    try:
        os.unlink(path)  # noqa: PTH108
    except FileNotFoundError:
        pass
    except PermissionError:
        return False
    return True


def read_parts(descriptor: int, parts: Sequence[memoryview]) -> int:
    with io.FileIO(descriptor, closefd=False) as file:
        return sum(file.readinto(part) or 0 for part in parts)


def write_parts(descriptor: int, parts: Sequence[memoryview]) -> int:
    return sum(os.write(descriptor, part) for part in parts)


def prefetch(descriptor: int) -> None:
    pass


def create_sparse(path: Path, size: int) -> None:
    """`os.truncate` would write all the zeros."""
    with path.open("wb", buffering=0) as file:
        handle = msvcrt.get_osfhandle(file.fileno())
        # FAT has no sparse files.
        with contextlib.suppress(OSError):
            api.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)
        file.seek(size)
        api.SetEndOfFile(handle)


def changed_ns(file: Path | int, status: os.stat_result) -> int:
    """`st_ctime` is the time of creation here. FAT has no time of change, so that of the last write stands in."""
    # FILE_BASIC_INFO: the times of creation, access, write and change, and then attributes.
    basic = (ctypes.c_int64 * 5)()
    with _inspecting(file, _READ_ATTRIBUTES, _THE_LINK_ITSELF if stat.S_ISLNK(status.st_mode) else 0) as handle:
        api.GetFileInformation(handle, 0, basic, ctypes.sizeof(basic))
    change: int = basic[3]
    return (change - _STEPS_BEFORE_1970) * TIME_STEP_NS if change else status.st_mtime_ns
