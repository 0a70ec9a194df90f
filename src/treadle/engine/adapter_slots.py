"""Decides which adapters the back end holds. It has `max_loras` slots, and a step can use them all.

Requests claim slots in the scheduler's order. One that finds none left sits out steps until enough of those before it
have ended. An adapter that no request needs stays until its slot is wanted, and the least recently used goes first.
"""

from collections import OrderedDict

import numpy as np

from treadle.engine.scheduler import Scheduler, SchedulerOutput
from treadle.executor.adapters import Adapter
from treadle.ops import Ints, ModelInputs
from treadle.tasks.task import Task

_NO_ADAPTER = -1


class AdapterSlots:
    """It only keeps accounts, under the engine's lock. Adapters with the same content share a slot."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        # By digest, with the latest used last.
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._tasks: set[Task] = set()

    def __bool__(self) -> bool:
        """Whether any unfinished request has an adapter."""
        return bool(self._tasks)

    def add(self, task: Task) -> None:
        if task.request.adapter:
            task.awaits_adapter = True
            self._tasks.add(task)

    def remove(self, task: Task) -> None:
        self._tasks.discard(task)

    def tasks_with(self, adapter: Adapter) -> list[Task]:
        return [task for task in self._tasks if task.request.cache_scope.adapter == adapter.digest]

    def next_load(self, scheduler: Scheduler[Task]) -> tuple[int, Adapter] | None:
        """Lets the tasks run whose adapters are in place, and returns one that has to be loaded first, with its slot.

        The caller loads it, calls `note_loaded`, and asks again.
        """
        scheduler.admit()
        wanted: dict[bytes, Adapter] = {}
        for task in scheduler.running:
            if adapter := task.request.adapter:
                if len(wanted) < self._num_slots and not task.paused:
                    wanted.setdefault(adapter.digest, adapter)
                task.awaits_adapter = not (adapter.digest in wanted and adapter.digest in self._slots)
        for digest in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(digest)
        missing = next((adapter for digest, adapter in wanted.items() if digest not in self._slots), None)
        if missing is None:
            return None
        if len(self._slots) == self._num_slots:
            self._slots.popitem(last=False)
        taken = set(self._slots.values())
        return next(slot for slot in range(self._num_slots) if slot not in taken), missing

    def note_loaded(self, slot: int, adapter: Adapter) -> None:
        self._slots[adapter.digest] = slot

    def release(self, adapter: Adapter) -> int | None:
        """Gives up the adapter's slot and returns it, unless a request needs it."""
        return None if self.tasks_with(adapter) else self._slots.pop(adapter.digest, None)

    def clear(self) -> None:
        """The back end has lost them all."""
        self._slots.clear()

    def slots_of_rows(self, schedule: SchedulerOutput[Task], inputs: ModelInputs) -> Ints | None:
        digests = [task.request.cache_scope.adapter for task, sequences, _ in schedule.groups for _ in sequences]
        if not any(digests):
            return None
        slots = [self._slots[digest] if digest else _NO_ADAPTER for digest in digests]
        return np.array(slots, np.int32).repeat(np.diff(inputs.input_offsets))
