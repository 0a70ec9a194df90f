"""Decides which adapters the back end holds, and puts them there. It has `max_loras` slots, and a step can use all.

Requests claim slots in the scheduler's order. One that finds none left sits out steps until enough of those before it
have ended. An adapter that no request needs stays until its slot is wanted, and the least recently used goes first.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic
from weakref import WeakValueDictionary

import numpy as np

from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Scheduler, SchedulerOutput
from treadle.errors import InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.executor.infer_engine import InferEngine
from treadle.ops import Ints, ModelInputs
from treadle.tasks.task import Task

_NO_ADAPTER = -1
# After this long a paced step packs no further adapter, so that a crowd of new ones does not stall the streams.
_SECONDS_OF_PACKING = 0.05


class AdapterSlots:
    """The accounts of the back end's slots for adapters. Adapters with the same content share a slot.

    `fill`, `release` and `clear` are called between steps, and take the engine's lock themselves. The other methods
    need their caller to hold it.
    """

    def __init__(
        self, num_slots: int, executor: InferEngine, lock: AbstractContextManager[object], stats: EngineStats
    ) -> None:
        self._num_slots = num_slots
        self._executor = executor
        self._lock = lock
        self._stats = stats
        # By digest, with the latest used last.
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        # The adapters that anyone still holds. Any other is dead: it was removed, replaced or dropped from memory.
        self._alive: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._tasks: set[Task] = set()

    def __bool__(self) -> bool:
        """Whether any unfinished request has an adapter."""
        return bool(self._tasks)

    def add(self, task: Task) -> None:
        """Holds back a task that joins the scheduler's queue, until `fill` has put its adapter into a slot."""
        if task.request.adapter:
            task.awaits_adapter = True
            self._tasks.add(task)

    def remove(self, task: Task) -> None:
        self._tasks.discard(task)

    def fill(self, scheduler: Scheduler[Task], paced: bool, fail: Callable[[Task, str], None]) -> None:
        """Packs the adapters that the next step needs. `fail` has to end a task whose adapter cannot be packed."""
        deadline = monotonic() + _SECONDS_OF_PACKING
        may_pack = True
        while True:
            with self._lock:
                adapter = self._first_missing(scheduler)
                if adapter is None or not may_pack:
                    return
                slot = self._vacate()
            try:
                self._executor.set_adapter(slot, adapter)
            except InvalidRequestError as error:
                with self._lock:
                    for task in self._tasks_with(adapter):
                        fail(task, str(error))
                continue
            with self._lock:
                self._slots[adapter.digest] = slot
                self._stats.num_adapter_loads += 1
            may_pack = not paced or monotonic() < deadline

    def release(self, adapter: Adapter) -> None:
        """Empties the adapter's slot, unless a request needs it."""
        with self._lock:
            slot = None if self._tasks_with(adapter) else self._slots.pop(adapter.digest, None)
        if slot is not None:
            self._executor.set_adapter(slot, None)

    def clear(self) -> None:
        """Notes that the back end has been discarded, and its slots with it."""
        with self._lock:
            self._slots.clear()

    def slots_of_rows(self, schedule: SchedulerOutput[Task], inputs: ModelInputs) -> Ints | None:
        digests = [task.request.cache_scope.adapter for task, sequences, _ in schedule.groups for _ in sequences]
        if not any(digests):
            return None
        slots = [self._slots[digest] if digest else _NO_ADAPTER for digest in digests]
        return np.array(slots, np.int32).repeat(np.diff(inputs.input_offsets))

    def _tasks_with(self, adapter: Adapter) -> list[Task]:
        return [task for task in self._tasks if task.request.cache_scope.adapter == adapter.digest]

    def _first_missing(self, scheduler: Scheduler[Task]) -> Adapter | None:
        """Lets the tasks run whose adapters are in place, and returns one that has a claim to a slot but is in none."""
        scheduler.admit()
        wanted: dict[bytes, Adapter] = {}
        for task in scheduler.running:
            if adapter := task.request.adapter:
                if len(wanted) < self._num_slots and not task.paused:
                    wanted.setdefault(adapter.digest, adapter)
                task.awaits_adapter = not (adapter.digest in wanted and adapter.digest in self._slots)
        for digest, adapter in wanted.items():
            self._alive[digest] = adapter
            if digest in self._slots:
                self._slots.move_to_end(digest)
        return next((adapter for digest, adapter in wanted.items() if digest not in self._slots), None)

    def _vacate(self) -> int:
        """Frees a slot. A dead adapter's goes first, or a training loop would fill them all with its old versions."""
        if dead := next((digest for digest in self._slots if digest not in self._alive), None):
            return self._slots.pop(dead)
        if len(self._slots) == self._num_slots:
            return self._slots.popitem(last=False)[1]
        taken = set(self._slots.values())
        return next(slot for slot in range(self._num_slots) if slot not in taken)
