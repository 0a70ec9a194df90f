"""The cores and the memory that this process may use, inside a container or out."""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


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


def _usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def numa_nodes() -> list[set[int]]:
    """The usable CPUs of each memory node that has some."""
    folders = sorted((_ROOT / "sys/devices/system/node").glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [{int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} & _usable_cpus() for folder in folders]
    return [cpus for cpus in nodes if cpus]


def usable_cores() -> int:
    """Physical cores: a second thread on a core adds no arithmetic, and one past the quota is throttled."""
    cpus, topology = _usable_cpus(), _ROOT / "sys/devices/system/cpu"
    limits = [len({"".join(_words(topology / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus})]
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def usable_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)
