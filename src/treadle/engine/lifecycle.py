"""What is done to an engine between its steps: changing its weights or its cache, and closing it."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.engine.core import EngineCore
from treadle.errors import EngineStateError
from treadle.executor.sight import Sight
from treadle.outputs import GenerationStatus


class Lifecycle:
    """Changes to an engine that no step may overlap.

    Any thread may call it. Every method but `require_idle` waits for the step in progress.
    """

    def __init__(self, core: EngineCore, sight: Sight) -> None:
        self.core = core
        self.sight = sight

    def require_idle(self, action: str) -> None:
        """Refuses the action while requests are unfinished, unless the engine was paused with them kept."""
        roster = self.core.roster
        with self.core.lock:
            if (tasks := roster.served_tasks()) and not roster.gate.is_frozen:
                raise EngineStateError(f"cannot {action} while {len(tasks)} requests are unfinished")

    @contextmanager
    def idle(self, action: str) -> Iterator[None]:
        """Surrounds a change to the weights or the cache, and then forgets the cache. Requests may arrive meanwhile."""
        with self.core.step_lock:
            self.require_idle(action)
            self.core.finish_writes()
            try:
                yield
            finally:
                self._forget_images()
                self.core.forget_cache()

    def clear_disk(self) -> None:
        """Deletes the files of the prefix cache on disk, if there is one."""
        with self.core.step_lock:
            if disk := self.core.roster.disk:
                disk.clear()

    def close(self) -> None:
        core = self.core
        core.is_closed = True
        with core.step_lock, core.lock:
            for task in list(core.roster.tasks.values()):
                core.end(task, GenerationStatus.STOP)
            core.finish_writes()
            core.executor.close()
            if core.drafter:
                core.drafter.close()
            self._forget_images()
        # A signal's handler may be calling from within a step, and the encoder needs a turn in order to stop.
        core.executor.cores.turns.leave()
        self.sight.close()

    def _forget_images(self) -> None:
        with self.core.lock:
            if (images := self.core.roster.images) is not None:
                images.forget()
