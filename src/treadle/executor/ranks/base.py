"""How `InferEngine` reaches its workers, wherever they live."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from treadle.errors import EngineStateError
from treadle.forks import hold_across_forks
from treadle.system import host

Result = TypeVar("Result")
# A function of a RankWorker and further arguments.
Method = Callable[..., Result]


class Ranks(ABC):
    """The workers of one model. A call runs one method of `RankWorker` on each."""

    # Whether they see the same files as the caller.
    are_on_this_host = True
    # If not, closing them kills whatever they still have to do.
    are_in_this_process = True
    # Whether a rank that refuses a step in the middle leaves the others fit for the next.
    survives_bad_steps = True

    def __init__(self, count: int) -> None:
        self.count = count
        self._closed_because: str | None = None
        # Calls from two threads must reach every rank in the same order.
        self._lock = threading.RLock()
        hold_across_forks(self, self._lock)

    def call(self, method: Method[Result], *arguments: Any, only: Sequence[int] | None = None) -> list[Result]:
        """Starts the method on every rank, or on those given, and waits for all."""
        with self._lock:
            if self._closed_because:
                raise EngineStateError(self._closed_because)
            return self._call(method, arguments, range(self.count) if only is None else only)

    def download(self, method: Method[Result], *arguments: Any) -> list[Result]:
        """A call that may wait long for the network."""
        return self.call(method, *arguments)

    def close(self, because: str = "the engine is closed") -> None:
        with self._lock:
            if not self._closed_because:
                self._closed_because = because
                self._close()

    @abstractmethod
    def _call(self, method: Method[Result], arguments: tuple[Any, ...], indices: Sequence[int]) -> list[Result]: ...

    @abstractmethod
    def _close(self) -> None: ...


class Lane:
    """A thread that runs calls in order. Unlike ThreadPoolExecutor's, it still works at exit and after a fork."""

    def __init__(self, name: str, cpus: set[int] | None = None) -> None:
        self._name = name
        self._cpus = cpus
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        if not (self._thread and self._thread.is_alive()):
            self._calls = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            self._thread.start()
        future: Future[Result] = Future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        self._calls.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        if self._cpus:
            host.keep_thread_on(self._cpus)
        for future, function, arguments in iter(self._calls.get, None):
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
