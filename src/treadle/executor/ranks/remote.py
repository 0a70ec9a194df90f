"""Ranks in other processes, here or on other hosts. Their tensors go through torch.distributed."""

import os
import traceback
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from treadle.config import DistConfig
from treadle.errors import EngineStateError, TreadleError
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Method, Ranks, Result
from treadle.models.model import Stage

# When a worker dies its neighbours fail too, and may be the first to say so.
_SECONDS_FOR_THE_CAUSE = 2
_MAX_CAUSE_LENGTH = 600


class RankFailure(Exception):
    """A worker's unexpected exception as text, since it may not survive pickling."""


class RemoteWorker:
    """A `RankWorker` in the other process. It returns its exceptions, so that they can be sent."""

    def start(self, stage: Stage, index: int, config: DistConfig, device: str, address: str | None = None) -> None:
        self._worker = RankWorker(stage, index, config, device)
        self._worker.address = address or self._worker.address

    def attempt(self, method: Method[Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        try:
            return method(self._worker, *arguments), None
        except TreadleError as error:
            return None, error
        except Exception as error:
            failure = RankFailure(f"{type(error).__name__}: {error}".partition("\n")[0])
            failure.add_note(traceback.format_exc())
            return None, failure


class RemoteRanks(Ranks):
    """Ranks in other processes.

    Any failure ends them all: the others may be inside a collective that will never complete.
    """

    are_in_this_process = False
    survives_bad_steps = False

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._unfinished: dict[Future[Any], int] = {}
        self._owner = os.getpid()

    @abstractmethod
    def _submit(self, index: int, method: Method[Any], arguments: tuple[Any, ...]) -> Future[Any]:
        """The future gives what `RemoteWorker.attempt` returned, or raises if the worker is gone."""

    @abstractmethod
    def _end_workers(self) -> None: ...

    def _close(self) -> None:
        # A forked copy of the engine must not end the workers of the original.
        if os.getpid() == self._owner:
            self._end_workers()

    def _call(self, method: Method[Result], arguments: tuple[Any, ...], indices: Sequence[int]) -> list[Result]:
        if os.getpid() != self._owner:
            raise EngineStateError("this engine's workers belong to the process that this one was forked from")
        # Ctrl-C may have left a call running, and that may have failed.
        self._finish_call()
        try:
            self._unfinished = {_unwrapped(self._submit(index, method, arguments)): index for index in indices}
        except BaseException:
            self.close("the engine was interrupted when only some of its ranks had been given a call")
            raise
        return self._finish_call()

    def _finish_call(self) -> list[Any]:
        futures = self._unfinished
        if not any(future.exception() for future in wait(futures, return_when=FIRST_EXCEPTION).done):
            self._unfinished = {}
            return [future.result() for future in futures]
        finished = wait(futures, _SECONDS_FOR_THE_CAUSE).done
        errors: dict[int, BaseException] = {}
        for future, index in futures.items():
            if future in finished and (raised := future.exception()):
                errors[index] = raised
        # A death or one of our own errors is likelier to be the cause than an unexpected exception beside it.
        causes = [index for index, raised in errors.items() if not isinstance(raised, RankFailure)]
        index = causes[0] if causes else next(iter(errors))
        error = errors[index]
        if isinstance(error, TreadleError):
            self.close(str(error))
            raise error
        fate = "failed" if isinstance(error, RankFailure) else "died"
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        message = f"the worker of rank {index} {fate}: {cause}"
        self.close(message)
        raise EngineStateError(message) from error


def _unwrapped(attempt: Future[Any]) -> Future[Any]:
    """Turns the future of `RemoteWorker.attempt` into one that gives its value or raises its error."""
    outcome: Future[Any] = Future()

    def settle(_: object) -> None:
        if lost := attempt.exception():
            outcome.set_exception(lost)
            return
        value, error = attempt.result()
        if error:
            outcome.set_exception(error)
        else:
            outcome.set_result(value)

    attempt.add_done_callback(settle)
    return outcome
