"""The cores and the memory that this process may use on Linux, inside a container or out."""

import sys

assert sys.platform == "linux"

import contextlib
import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from treadle.system.bounds import Watch

_ROOT = Path("/")
# A bound on what glibc gives a thread if `ulimit -s` is unlimited.
_DEFAULT_STACK_BYTES = 8 << 20
# From glibc's malloc.h.
_M_ARENA_MAX = -8


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may set a limit, in cgroup v2 or v1."""
    for line in _words(_ROOT / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (_ROOT / "sys/fs/cgroup" / controllers / folder for folder in (relative, *relative.parents))


def numa_nodes() -> list[set[int]]:
    """The usable CPUs of each memory node that has some. Empty if threads cannot be kept on a node."""
    cpus_by_node = {}
    for folder in (_ROOT / "sys/devices/system/node").glob("node[0-9]*"):
        cpus = {int(cpu.name.removeprefix("cpu")) for cpu in folder.glob("cpu[0-9]*")}
        cpus_by_node[int(folder.name.removeprefix("node"))] = cpus & os.sched_getaffinity(0)
    return [cpus for _, cpus in sorted(cpus_by_node.items()) if cpus]


def keep_thread_on(cpus: set[int]) -> None:
    """Threads that this one starts inherit its CPUs, and pages come from the node that first touches them."""
    os.sched_setaffinity(0, cpus)


def usable_cores() -> int:
    """Physical cores: a second thread on a core adds no arithmetic, and one past the quota is throttled."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _words(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add("".join(siblings) or str(cpu))
    limits = [len(cores)]
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match words:
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def usable_memory() -> int:
    """All the RAM of the machine or of the container, in use or not."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _mapped_bytes() -> int | None:
    page_counts = _words(_ROOT / "proc/self/statm")
    return int(page_counts[0]) * resource.getpagesize() if page_counts else None


def address_space() -> tuple[int, int, int] | None:
    """The bytes that `ulimit -v` leaves to this process now, those of a thread's stack, and the number of CPUs.

    None if there is no limit, or no /proc to say what is mapped.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or (mapped_bytes := _mapped_bytes()) is None:
        return None
    stack_limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    stack_bytes = _DEFAULT_STACK_BYTES if stack_limit == resource.RLIM_INFINITY else stack_limit
    return max(0, limit - mapped_bytes), stack_bytes, len(os.sched_getaffinity(0))


def limit_memory(num_bytes: int) -> Watch | None:
    """To so many more than this process has now. None if the system enforces it."""
    wanted = (_mapped_bytes() or 0) + num_bytes
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
    return None


def stop_new_malloc_arenas() -> None:
    """Asks glibc to have threads share the arenas that there are. It may decline if there are many already.

    A new arena maps 64 MB. Under `ulimit -v`, threads would take them until no room was left for a step. And
    `release_free_memory` cannot give back the free end of any arena but the first.
    """
    # Other C libraries have neither the function nor such arenas.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """glibc keeps what was freed within its heaps, where it counts as used."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def yield_to_other_threads() -> None:
    """Gives the calling thread, and those that it starts, the lowest priority."""
    os.nice(19)
