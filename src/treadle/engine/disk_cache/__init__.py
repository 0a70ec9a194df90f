"""The prefix cache on disk. `cache/disk.py` keeps its accounts, and this package moves the bytes.

Only an engine with a `prefix_cache_dir` imports it.
"""

import hashlib
import threading
from time import monotonic, time_ns

from treadle.config import DiskCacheConfig
from treadle.engine.disk_cache.folder import Folder
from treadle.engine.disk_cache.restorer import Restorer
from treadle.engine.disk_cache.saver import Saver
from treadle.engine.disk_cache.store import Store
from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Scheduler
from treadle.errors import EngineStateError
from treadle.executor.infer_engine import InferEngine
from treadle.tasks.task import Task

# Part of every key. Raise it whenever the same model and tokens would give other files; a test says when.
LAYOUT_VERSION = 1
# The longest that reading holds up a step. The rest is read before the next ones.
_READ_SECONDS = 0.1
_SECONDS_BETWEEN_TRIES = 0.05


class DiskCache:
    """The engine's one way to the prefix cache on disk.

    The engine holds its `lock` when it calls `add`, and its `step_lock` for all other calls.
    """

    def __init__(
        self,
        config: DiskCacheConfig,
        executor: InferEngine,
        stats: EngineStats,
        step_lock: threading.RLock,
        lock: threading.RLock,
    ) -> None:
        self._executor = executor
        self._stats = stats
        self._step_lock = step_lock
        self._lock = lock
        self._is_in_step = False
        self._is_queueing = False
        self._model_key = b""
        # The executor's revision when the key was made.
        self._revision: int | None = None
        self._store = Store(Folder(config.path, config.max_bytes))
        try:
            self._store.folder.create()
        except OSError as error:
            self._store.warn(error)

    def model_key(self) -> bytes:
        """The key for a new `CacheManager`. The first call, during the load, may have to hash the checkpoint."""
        if self.is_stale:
            revision = self._executor.revision
            self._model_key = hashlib.sha256(f"{LAYOUT_VERSION} {self._executor.cache_identity()}".encode()).digest()
            self._revision = revision
        return self._model_key

    def attach(self, scheduler: Scheduler[Task]) -> None:
        """Goes over to a new scheduler and its empty pools."""
        accounts = scheduler.cache_manager.disk
        assert accounts
        self._is_in_step = False
        self._saver = Saver(accounts, self._executor, self._store)
        self._restorer = Restorer(scheduler, self._executor, self._store, self._lock, self._stats)

    @property
    def is_stale(self) -> bool:
        """Whether the weights or the cache have been replaced since the key was made."""
        return self._revision != self._executor.revision

    def add(self, task: Task) -> None:
        self._restorer.add(task, time_ns())

    def begin_step(self) -> None:
        """Fetches what requests are waiting for."""
        self._is_in_step = True
        deadline = monotonic() + _READ_SECONDS
        self._restorer.advance(lambda: monotonic() < deadline)

    def end_step(self, is_idle: bool) -> None:
        """Starts saving what the step has computed. It is not called after a step that failed."""
        self._is_in_step = False
        self._saver.take_notes()
        self._copy_out(hurry=is_idle)

    def finish(self) -> None:
        """Waits until all that has been computed is on the disk."""
        # A signal handler has interrupted this thread, which may hold a lock that the writer needs. What is in the
        # queue is written once the handler has ended.
        if self._is_queueing:
            return
        # A step may have failed, or a signal handler may be closing the engine in the middle of one.
        if not self._is_in_step:
            self._saver.take_notes()
        self._store.drain()
        while self._saver.backlog:
            self._copy_out()
            self._store.drain()
            if self._store.is_failing:
                self._saver.backlog.clear()

    def clear(self) -> None:
        """Deletes the files of every model. It may raise OSError."""
        self.finish()
        self._store.folder.clear()

    def _copy_out(self, hurry: bool = False) -> None:
        if self.is_stale:
            self._saver.backlog.clear()
        try:
            self._is_queueing = True
            if self._saver.backlog:
                self._queue_backlog()
            if hurry:
                self._store.hurry()
        finally:
            self._is_queueing = False

    def _queue_backlog(self) -> None:
        try:
            self._saver.copy_out()
        # If the ranks are gone, the next step says why. No request should fail for the sake of a copy.
        except (EngineStateError, MemoryError):
            self._saver.backlog.clear()
        self._store.start(self._refill)

    def _refill(self) -> bool:
        """Lets the store's thread work off the backlog, since an idle engine has no more steps that would."""
        # Whoever has the lock may be waiting for this thread to write.
        if self._saver.backlog and self._step_lock.acquire(timeout=_SECONDS_BETWEEN_TRIES):
            try:
                self._copy_out()
            finally:
                self._step_lock.release()
        return bool(self._saver.backlog)
