"""Ranks in this process."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from treadle.backends.cpu import _native
from treadle.config import DistConfig
from treadle.executor import machine
from treadle.executor.cores import Cores
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Lane, Method, Ranks, Result
from treadle.models.model import Stage


class OneRank(Ranks):
    """A single rank, which works on the caller's thread."""

    def __init__(self, stage: Stage, config: DistConfig, device: str, cores: Cores) -> None:
        super().__init__(1)
        self._workers = [RankWorker(stage, 0, config, device, cores=cores)]

    def _call(self, method: Method[Result], arguments: tuple[Any, ...], indices: Sequence[int]) -> list[Result]:
        return [method(self._workers[index], *arguments) for index in indices]

    def _close(self) -> None:
        self._workers.pop().close()


def cpus_by_rank(num_ranks: int) -> list[set[int] | None]:
    """Neighbouring ranks share a NUMA node or, if there are more nodes than ranks, each has several."""
    nodes = machine.numa_nodes()
    if len(nodes) < 2:
        return [None] * num_ranks
    cpus: list[set[int] | None] = []
    for rank in range(num_ranks):
        first = rank * len(nodes) // num_ranks
        end = max(first + 1, (rank + 1) * len(nodes) // num_ranks)
        cpus.append(set().union(*nodes[first:end]))
    return cpus


class ThreadRanks(Ranks):
    """Native ranks, a thread for each. They meet inside their plans, without the GIL."""

    def __init__(self, stages: Sequence[Stage], config: DistConfig) -> None:
        super().__init__(len(stages))
        self._team = _native.Team(len(stages))
        self._workers = [RankWorker(stage, index, config, "cpu", self._team) for index, stage in enumerate(stages)]
        self._lanes = [Lane(f"treadle-rank-{index}", cpus) for index, cpus in enumerate(cpus_by_rank(len(stages)))]
        # True from the start of a call until it has succeeded on every rank.
        self._has_unfinished_call = False

    def download(self, method: Method[Result], *arguments: Any) -> list[Result]:
        """On the caller's thread, where Ctrl-C can end it."""
        return [method(worker, *arguments) for worker in self._workers]

    def _call(self, method: Method[Result], arguments: tuple[Any, ...], indices: Sequence[int]) -> list[Result]:
        if self._has_unfinished_call:
            wait([lane.submit(lambda: None) for lane in self._lanes])
            self._team.reset()
        try:
            self._has_unfinished_call = True
            futures = [self._lanes[index].submit(method, self._workers[index], *arguments) for index in indices]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            self._has_unfinished_call = False
        # A rank's failure or Ctrl-C. The others give up at their next meeting, and the next call waits for that.
        except BaseException:
            self._team.abort()
            raise
        return [future.result() for future in futures]

    def _close(self) -> None:
        for worker in self._workers:
            worker.is_abandoned = True
        for lane in self._lanes:
            lane.close()
        for worker in self._workers:
            worker.close()
        self._workers = []
