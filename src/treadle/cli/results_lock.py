"""Keeps two runs from using one results file at once.

The lock is on a file beside it, since the results file itself is replaced when it is mended or sorted. The system frees
the lock when its process ends, so a lock file that a killed run left behind stops nobody.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import ConfigError
from treadle.system import files

logger = logging.getLogger("treadle")

# Not ".lock", which a script around the run may hold itself.
_SUFFIX = ".treadle-lock"


@contextlib.contextmanager
def locked(results_path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            # A pipe or a device is never continued.
            if results_path.is_file() or not results_path.exists():
                stack.enter_context(_holding(Path(f"{results_path.resolve()}{_SUFFIX}")))
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing {results_path}; let it end, or choose another --output"
            ) from None
        # Some network file systems have no locks.
        except OSError as error:
            logger.warning("cannot lock %s, so take care that no other run writes it: %s", results_path, error)
        yield


@contextlib.contextmanager
def _holding(path: Path) -> Iterator[None]:
    while True:
        with open(path, "ab", opener=files.open_shared) as file:
            if not files.try_lock(file.fileno()):
                raise BlockingIOError
            # A run that ended just now has removed the file that we opened, and a third run would not see our lock.
            if not _is_at(path, file.fileno()):
                continue
            try:
                yield
            finally:
                if _is_at(path, file.fileno()):
                    path.unlink()
            return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
