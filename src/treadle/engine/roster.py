"""The unfinished tasks of an engine, and the parts that each keep an account of them."""

import threading
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from treadle.cache.manager import CacheManager
from treadle.config import SchedulerConfig
from treadle.decoding.rules import ModelTraits
from treadle.engine.adapter_slots import AdapterSlots
from treadle.engine.gate import Gate
from treadle.engine.image_feed import ImageFeed
from treadle.engine.masks import Masks
from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Scheduler
from treadle.errors import InvalidRequestError
from treadle.executor.infer_engine import InferEngine
from treadle.executor.sight import Sight
from treadle.tasks.task import Task

if TYPE_CHECKING:
    from treadle.engine.disk_cache import DiskCache


class Roster:
    """Enters a task with every part that has to know of it, and takes it out again. It needs the engine's lock.

    It has no scheduler until the first `restart`.
    """

    scheduler: Scheduler[Task]

    def __init__(
        self,
        *,
        executor: InferEngine,
        model: ModelTraits,
        config: SchedulerConfig,
        masks: Masks,
        adapters: AdapterSlots,
        disk: "DiskCache | None",
        sight: Sight | None,
        lock: threading.RLock,
        stats: EngineStats,
    ) -> None:
        # By request id, in the order of their arrival.
        self.tasks: dict[str, Task] = {}
        self.gate = Gate()
        self.masks = masks
        self.adapters = adapters
        self.disk = disk
        # None until a request has an image.
        self.images: ImageFeed | None = None
        self._executor = executor
        self._model = model
        self._config = config
        self._sight = sight
        self._lock = lock
        self._stats = stats

    @property
    def is_anyone_stalled(self) -> bool:
        """Whether some task could run as soon as another thread has made its mask or encoded its image."""
        if self.gate.is_frozen:
            return False
        return self.masks.is_anyone_stalled or bool(self.images and self.images.is_anyone_waiting)

    def served_tasks(self) -> list[Task]:
        """The unfinished tasks that are not waiting at the gate."""
        return [task for task in self.tasks.values() if task not in self.gate.queued]

    def add(self, task: Task) -> None:
        request = task.request
        if request.request_id in self.tasks:
            raise InvalidRequestError(f"the request id {request.request_id!r} is already in use", "request_id")
        self.masks.add(task)
        if request.images:
            self._image_feed().add(task)
        self.gate.add(task)
        self.tasks[request.request_id] = task
        self._enqueue(task)

    def remove(self, task: Task) -> None:
        self.scheduler.remove(task)
        self.gate.remove(task)
        self.masks.remove(task)
        self.adapters.remove(task)
        if self.images:
            self.images.remove(task)
        # Ctrl-C may have come before the task was fully added, or halfway through an earlier call of this.
        if self.tasks.get(task.request.request_id) is task:
            del self.tasks[task.request.request_id]

    def open_gate(self) -> None:
        for task in self.gate.open():
            self._enqueue(task)

    def restart(self, model_key: bytes | None) -> None:
        """Goes over to a new scheduler with empty pools. The tasks keep their tokens, and compute them again."""
        layout = self._executor.plan.cache
        config = replace(self._config, max_num_seqs=1) if layout.cache_type == "static" else self._config
        if not layout.holds_values:
            config = replace(config, enable_chunked_prefill=False)
        cache_manager = CacheManager(layout, self._model.eos_ids, model_key)
        self.scheduler = Scheduler(config, cache_manager)
        if self.disk:
            self.disk.attach(self.scheduler)
        for task in self.tasks.values():
            request = task.request
            for sequence in task.live:
                sequence.cache = cache_manager.new_sequence(
                    sequence.token_ids, request.cache_scope, request.evicts, request.images
                )
                sequence.drafts = []
            task.awaits_image = False
            self.masks.note_advance(task)
            if task.live:
                self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        if task in self.gate.queued:
            return
        self.adapters.add(task)
        if self.disk:
            self.disk.add(task)
        self.scheduler.add(task)

    def _image_feed(self) -> ImageFeed:
        if self.images is None:
            assert self._sight
            turns = self._executor.cores.turns
            self.images = ImageFeed(self._sight, turns, self._lock, self._stats, self.masks.announce_change)
            weakref.finalize(self, self.images.abandon)
        return self.images
