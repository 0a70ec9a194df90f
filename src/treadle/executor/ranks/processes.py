"""Ranks in child processes: eager torch on several threads would queue for the GIL.

They are plain subprocesses, because multiprocessing would run the user's script again in each.
"""

import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from treadle.child_environment import child_environment
from treadle.config import DistConfig
from treadle.executor.ranks.base import Lane, Method
from treadle.executor.ranks.remote import RemoteRanks, RemoteWorker
from treadle.models.model import Stage
from treadle.system import processes


class _Child:
    """One rank's process, and a thread that sends it calls and waits for their results."""

    def __init__(self, index: int, start_arguments: tuple[Any, ...]) -> None:
        self.process, self._connection = processes.start_child(
            f"import {__name__} as m; m.serve()", [], stdout=sys.__stderr__, env=child_environment()
        )
        self._lane = Lane(f"treadle-rank-{index}")
        self._lane.submit(self._connection.send, start_arguments)

    def submit(self, *request: Any) -> Future[Any]:
        return self._lane.submit(self._ask, request)

    def _ask(self, request: tuple[Any, ...]) -> Any:
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            cause = f"it got signal {-status}" if status < 0 else f"its exit status is {status}"
            raise ChildProcessError(cause) from None

    def close(self) -> None:
        with self.process:
            self.process.kill()
        self._lane.close()
        self._connection.close()


def _device_of(device: str, index: int) -> str:
    """Ranks take neighbouring GPUs, from the one named on."""
    kind, _, first = device.partition(":")
    return device if kind == "cpu" else f"{kind}:{int(first or 0) + index}"


class ProcessRanks(RemoteRanks):
    """A child process on this host for each rank."""

    def __init__(self, stages: Sequence[Stage], config: DistConfig, device: str) -> None:
        super().__init__(len(stages))
        self._children: list[_Child] = []
        try:
            for index, stage in enumerate(stages):
                self._children.append(_Child(index, (stage, index, config, _device_of(device, index))))
        except BaseException:
            self.close()
            raise

    def _submit(self, index: int, method: Method[Any], arguments: tuple[Any, ...]) -> Future[Any]:
        return self._children[index].submit(method, arguments)

    def _end_workers(self) -> None:
        for child in self._children:
            child.close()


def serve() -> None:
    # This thread may be stuck in a collective when the parent ends.
    threading.Thread(target=processes.end_with_parent, daemon=True).start()
    connection = processes.connect_to_parent()
    worker = RemoteWorker()
    try:
        worker.start(*connection.recv())
        while True:
            connection.send(worker.attempt(*connection.recv()))
    except (EOFError, ConnectionError):
        os._exit(0)
