"""Ranks in other processes, here or on other hosts. Their tensors go through torch.distributed."""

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


class RankFailure(Exception):
    """A worker's unexpected exception as text, since it may not survive pickling."""


class RemoteWorker:
    """Lives in the other process."""

    def start(self, stage: Stage, index: int, config: DistConfig, device: str, address: str | None = None) -> None:
        self._worker = RankWorker(stage, index, config, device)
        self._worker.address = address or self._worker.address

    def attempt(self, method: Method[Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        try:
            return method(self._worker, *arguments), None
        except TreadleError as error:
            return None, error
        except Exception as error:
            return None, RankFailure(f"{type(error).__name__}: {error}".partition("\n")[0])


class RemoteRanks(Ranks):
    """Any failure ends them all: the others may be inside a collective that will never complete."""

    survives_bad_steps = False

    @abstractmethod
    def _submit(self, index: int, method: Method[Any], arguments: tuple[Any, ...]) -> Future[Any]:
        """The future gives what `RemoteWorker.attempt` returned, or raises if the worker is gone."""

    def _call(self, method: Method[Result], arguments: tuple[Any, ...], indices: Sequence[int]) -> list[Result]:
        futures = {_unwrapped(self._submit(index, method, arguments)): index for index in indices}
        if not any(future.exception() for future in wait(futures, return_when=FIRST_EXCEPTION).done):
            return [future.result() for future in futures]
        finished = wait(futures, _SECONDS_FOR_THE_CAUSE).done
        errors = [
            (error, index) for future, index in futures.items() if future in finished and (error := future.exception())
        ]
        error, index = min(errors, key=lambda each: isinstance(each[0], RankFailure))
        if not isinstance(error, TreadleError):
            cause = f"failed: {error}" if isinstance(error, RankFailure) else f"died ({type(error).__name__})"
            error = EngineStateError(f"the worker of rank {index} {cause}")
        self.close(str(error))
        raise error


def _unwrapped(attempt: Future[Any]) -> Future[Any]:
    outcome: Future[Any] = Future()

    def settle(_: object) -> None:
        if error := attempt.exception() or attempt.result()[1]:
            outcome.set_exception(error)
        else:
            outcome.set_result(attempt.result()[0])

    attempt.add_done_callback(settle)
    return outcome
