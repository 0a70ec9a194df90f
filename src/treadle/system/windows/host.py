"""The cores and the memory that this process may use."""

import sys

assert sys.platform == "win32"

import psutil

from treadle.system.desktop import *  # noqa: F403
from treadle.system.windows import api

_THREAD_PRIORITY_LOWEST = -2


def usable_cores() -> int:
    """Physical cores, or fewer if the process is confined to some CPUs."""
    cores, cpus = psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity() or ())
    # A mask covers one group of 64 CPUs, so a full one confines nothing.
    return cores if cpus in (0, 64) else min(cores, cpus)


def usable_memory() -> int:
    return psutil.virtual_memory().total


def yield_to_other_threads() -> None:
    """The threads that it starts do not inherit that."""
    api.SetThreadPriority(api.CURRENT_THREAD, _THREAD_PRIORITY_LOWEST)
