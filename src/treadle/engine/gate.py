"""Whether the engine as a whole is serving. `sleep.py` opens and closes this gate, and `EngineCore` obeys it."""

import threading

from treadle.tasks.task import Task


class Gate:
    """Holds new requests back while the engine is paused or asleep. Callers hold the engine's lock."""

    def __init__(self) -> None:
        # While it is closed, new requests wait outside the scheduler.
        self.is_closed = False
        # While it is frozen, it is closed, and no step runs either.
        self.is_frozen = False
        self._closed_by: threading.Thread | None = None
        # The tasks that came since it closed, as an ordered set.
        self.queued: dict[Task, None] = {}

    def add(self, task: Task) -> None:
        if self.is_closed:
            self.queued[task] = None

    def remove(self, task: Task) -> None:
        self.queued.pop(task, None)

    def close(self) -> None:
        self.is_closed = True
        self._closed_by = threading.current_thread()

    def would_wait_in_vain(self, task: Task) -> bool:
        """Whether this thread may be the only one that could open the gate for the task."""
        return task in self.queued or (self.is_frozen and self._closed_by is threading.current_thread())

    def freeze(self) -> None:
        self.is_closed = self.is_frozen = True

    def open(self) -> list[Task]:
        """Returns the tasks that waited, in the order of their arrival."""
        waiting, self.queued = list(self.queued), {}
        self.is_closed = self.is_frozen = False
        return waiting
