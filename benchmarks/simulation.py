"""Works out how long a run would take on more threads than the machine has, from what its work items cost here.

It replays the items through the policy of csrc/pool.cpp. It knows nothing of memory, caches or clock speeds.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu import _native


class Trace(NamedTuple):
    """A run on one core, with its work cut as it is for the engine's number of threads."""

    # For each job.
    num_items: NDArray[Any]
    # For each item of each job.
    item_seconds: NDArray[Any]
    # Before each job, and after the last. It includes Python.
    serial_seconds: NDArray[Any]

    @classmethod
    def record(cls, run: Callable[[], object]) -> Self:
        return cls(*_native.trace_jobs(run))

    @classmethod
    def least(cls, traces: Sequence[Self]) -> Self:
        """Each cost at its least over like runs. One interrupted item would otherwise hold up every thread."""
        num_items, item_seconds, serial_seconds = zip(*traces, strict=True)
        if not all(np.array_equal(each, num_items[0]) for each in num_items):
            raise ValueError("the runs differ in their jobs")
        return cls(num_items[0], np.min(item_seconds, axis=0), np.min(serial_seconds, axis=0))

    @property
    def seconds(self) -> float:
        return float(self.item_seconds.sum(dtype=float) + self.serial_seconds.sum(dtype=float))

    def jobs(self) -> Iterator[list[float]]:
        for end, count in zip(np.cumsum(self.num_items).tolist(), self.num_items.tolist(), strict=True):
            yield self.item_seconds[end - count : end].tolist()


@dataclass(frozen=True)
class Barrier:
    """What a job takes beyond its items, as measured on some number of threads."""

    seconds: float
    num_threads: int

    def on(self, num_threads: int) -> float:
        """Assumes that each doubling of the threads adds as much again as two threads cost."""
        return self.seconds * math.log2(num_threads) / math.log2(self.num_threads)


@dataclass
class Timing:
    """Where a simulated run's seconds go."""

    # The items, if they were shared out perfectly.
    work: float = 0
    # Between jobs, and in jobs of one item.
    serial: float = 0
    barriers: float = 0
    # Stealing, and waiting for the last item of a job.
    imbalance: float = 0

    @property
    def seconds(self) -> float:
        return self.work + self.serial + self.barriers + self.imbalance


def queues_visited(thread: int, num_threads: int) -> Iterator[int]:
    """Its own, those of its group, then the other groups."""
    size = _native.GROUP_THREADS
    num_groups = math.ceil(num_threads / size)
    for group in range(thread // size, thread // size + num_groups):
        owners = (group % num_groups * size + (thread + offset) % size for offset in range(size))
        yield from (owner for owner in owners if owner < num_threads)


def job_seconds(items: Sequence[float], speeds: Sequence[float], steal_seconds: float) -> float:
    """Until the last item is done, if there is a thread of each speed and all start together."""
    num_threads = len(speeds)
    bounds = [len(items) * thread // num_threads for thread in range(num_threads + 1)]
    fronts, backs = bounds[:-1], bounds[1:]
    visits = [queues_visited(thread, num_threads) for thread in range(num_threads)]
    owners = [next(each) for each in visits]
    free_at = [(0.0, thread) for thread in range(num_threads)]
    for _ in items:
        now, thread = free_at[0]
        while fronts[owner := owners[thread]] == backs[owner]:
            owners[thread] = next(visits[thread])
        if owner == thread:
            now += items[fronts[owner]] / speeds[thread]
            fronts[owner] += 1
        else:
            backs[owner] -= 1
            now += steal_seconds + items[backs[owner]] / speeds[thread]
        heapq.heapreplace(free_at, (now, thread))
    return max(free_at)[0]


def simulate(trace: Trace, speeds: Sequence[float], barrier: Barrier) -> Timing:
    """`speeds` has each thread's, where 1 is that of the traced core. The first thread is the caller."""
    timing = Timing(serial=float(trace.serial_seconds.sum(dtype=float)) / speeds[0])
    capacity = sum(speeds)
    for items in trace.jobs():
        involved = speeds[: len(items)]
        if len(involved) <= 1:
            timing.serial += sum(items) / speeds[0]
            continue
        work = sum(items) / capacity
        timing.work += work
        # Like a barrier of two threads, a theft passes a few cache lines between two cores.
        timing.imbalance += job_seconds(items, involved, steal_seconds=barrier.on(2)) - work
        timing.barriers += barrier.on(len(involved))
    return timing
