"""The processes that try grammars. All engines of a process share them, and each is started when it is first needed."""

import atexit
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from treadle.child_environment import child_environment
from treadle.errors import EngineStateError, InvalidRequestError
from treadle.frontend.grammars.trial import Trial, Verdict
from treadle.frontend.grammars.writing import Written
from treadle.system import processes
from treadle.system.bounds import Resource, Watch

_MAX_WORKERS = 4
_MAX_IDLE_WORKERS = 2
# A worker keeps the memory that it has once taken, so it is not kept after a trial that was this long.
_MAX_SECONDS_OF_A_KEPT_WORKER = 0.25
# How often a thread that waits looks whether its caller has left, and whether the worker is within its bounds.
_POLL_SECONDS = 0.02
# The package is entered without running its `__init__`, which would import the whole engine.
_PROGRAM = """\
import sys, types
sys.modules["treadle"] = types.ModuleType("treadle")
sys.modules["treadle"].__path__ = sys.argv[2:]
from treadle.frontend.grammars.trial import main
main()
"""


def _raise_if_abandoned(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise InvalidRequestError("the request was abandoned")


@contextmanager
def unless_abandoned(lock: threading.Semaphore, abandoned: threading.Event) -> Iterator[None]:
    """Holds the lock, but waits for it only for as long as the request is wanted."""
    _raise_if_abandoned(abandoned)
    while not lock.acquire(timeout=_POLL_SECONDS):
        _raise_if_abandoned(abandoned)
    try:
        yield
    finally:
        lock.release()


class _Worker:
    """One process, which runs one trial at a time."""

    def __init__(self) -> None:
        self.process, self._connection = processes.start_child(
            _PROGRAM,
            list(sys.modules["treadle"].__path__),
            # What it says when it crashes is of no use.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # Each further arena of glibc's would count as 64 MB against the limit of memory.
            env=child_environment() | {"MALLOC_ARENA_MAX": "1"},
        )

    def run(self, trial: Trial, abandoned: threading.Event) -> Verdict:
        """Raises ValueError if the grammar has gone beyond a bound. The process is of no more use then."""
        try:
            self._connection.send(trial)
            watches = self._receive(trial, {}, abandoned)
            verdict: Verdict = self._receive(trial, watches, abandoned)
        except (EOFError, ConnectionError):
            status = self.process.wait()
            if lack := processes.lack_shown_by(status):
                raise _refusal(lack, trial) from None
            raise EngineStateError(f"the process that compiles grammars ended with the status {status}") from None
        return verdict

    def _receive(self, trial: Trial, watches: Mapping[Resource, Watch], abandoned: threading.Event) -> Any:
        while not self._connection.poll(_POLL_SECONDS):
            _raise_if_abandoned(abandoned)
            for resource, is_exceeded in watches.items():
                if is_exceeded():
                    raise _refusal(resource, trial)
        return self._connection.recv()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self._connection.close()
        if self.process.stdin:
            self.process.stdin.close()


def _refusal(lack: Resource, trial: Trial) -> ValueError:
    if lack == "time":
        return ValueError(f"it is too complex to compile within max_grammar_compile_seconds={trial.max_seconds}")
    if lack == "memory":
        return ValueError(f"it is too complex to compile within max_grammar_memory_bytes={trial.max_bytes}")
    return ValueError("its rules or references are nested too deeply, or form too long a chain")


class _Pool:
    """Gives each trial a worker of its own, so that a slow one holds up no other."""

    def __init__(self) -> None:
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._places = threading.Semaphore(_MAX_WORKERS)

    def run(self, trial: Trial, abandoned: threading.Event) -> Verdict:
        with unless_abandoned(self._places, abandoned):
            worker = self._take()
            is_kept = False
            try:
                verdict = worker.run(trial, abandoned)
                is_kept = verdict.seconds <= _MAX_SECONDS_OF_A_KEPT_WORKER and len(self._idle) < _MAX_IDLE_WORKERS
                return verdict
            finally:
                if is_kept:
                    self._idle.append(worker)
                else:
                    self._end(worker)
                    self.start_spare()

    def start_spare(self) -> None:
        """So that the next trial need not wait for Python to start."""
        if not self._idle:
            self._idle.append(self._start())

    def end_idle(self) -> None:
        # Another thread may take one at any time.
        with suppress(IndexError):
            while True:
                self._end(self._idle.pop())

    def end_all(self) -> None:
        for worker in list(self._workers):
            worker.process.kill()
            worker.process.wait()

    def leave_to_parent(self) -> None:
        """In the child of a fork, which must neither use its parent's workers nor keep them alive."""
        for worker in self._workers:
            worker.disconnect()
        self._workers, self._idle = set(), []
        self._places = threading.Semaphore(_MAX_WORKERS)

    def _take(self) -> _Worker:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return self._start()
            if worker.process.poll() is None:
                return worker
            self._end(worker)

    def _start(self) -> _Worker:
        worker = _Worker()
        self._workers.add(worker)
        return worker

    def _end(self, worker: _Worker) -> None:
        worker.end()
        self._workers.discard(worker)


_pool = _Pool()
processes.register_at_fork(after_in_child=_pool.leave_to_parent)
atexit.register(_pool.end_all)


def start_spare_worker() -> None:
    _pool.start_spare()


def end_idle_workers() -> None:
    _pool.end_idle()


def run_trial(trial: Trial, abandoned: threading.Event) -> Written:
    """Raises ValueError, or `InvalidRequestError`, for a grammar that does not pass."""
    result = _pool.run(trial, abandoned).result
    if isinstance(result, InvalidRequestError):
        raise result
    return result
