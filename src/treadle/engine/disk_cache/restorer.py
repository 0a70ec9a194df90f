"""Fetches from the store what requests would otherwise have to compute."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic

import numpy as np

from treadle.cache.disk import DiskTable, Piece
from treadle.cache_layout import CacheKind
from treadle.engine.disk_cache.store import Store
from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Group, Scheduler
from treadle.executor.infer_engine import InferEngine
from treadle.sequence import Sequence

# What a request reads in one turn, unless a single piece is larger.
_BYTES_PER_TURN = 8 << 20
# Their files are open at once.
_MAX_PIECES_PER_TURN = 32


class Restorer(Generic[Group]):
    """Reads the pieces that running requests could go on from, and puts them into the pools.

    It works between steps, when the cores have nothing else to do, and no step can see an entry half filled.

    A request gets no tokens while it `is_restoring`. Each has a job, which is a generator that yields after each turn,
    so the work can be spread over several steps. `lock` is not held while the disk is read. So a request may have ended
    after any read, as it may have been preempted after any turn. `DiskTable.should_look` shows both.
    """

    def __init__(
        self,
        scheduler: Scheduler[Group],
        executor: InferEngine,
        store: Store,
        lock: AbstractContextManager[Any],
        stats: EngineStats,
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._store = store
        self._lock = lock
        self._stats = stats
        self._jobs: OrderedDict[Group, Iterator[bool]] = OrderedDict()
        # It is kept, since new pages cost more than the reading does.
        self._buffer = np.empty(0, np.uint8)

    def add(self, group: Group, now: int) -> None:
        """Holds back a request that is new to the scheduler, until the disk has been searched for its prefix."""
        for sequence in group.live:
            if sequence.cache.disk:
                sequence.cache.disk.used_at = now
                group.is_restoring = True

    def advance(self, has_time: Callable[[], bool]) -> None:
        """Gives the jobs turns until all are done, or the time is up."""
        with self._lock:
            self._scheduler.admit()
            for group in self._scheduler.running:
                if self._is_due(group):
                    group.is_restoring = True
                    self._jobs[group] = self._restore(group)
        while self._jobs:
            group, job = self._jobs.popitem(last=False)
            if next(job, False):
                self._jobs[group] = job
            else:
                group.is_restoring = False
            if not has_time():
                return

    def _is_due(self, group: Group) -> bool:
        if not (group.is_restoring or group.was_preempted) or group.paused or group in self._jobs:
            return False
        if group.is_restoring:
            return True
        # While it does not fit, it would only lose the entries again.
        has_lost = any(sequence.cache.disk and sequence.cache.disk.should_look for sequence in group.live)
        return has_lost and self._scheduler.fits(group)

    def _restore(self, group: Group) -> Iterator[bool]:
        for sequence in group.live.copy():
            disk = sequence.cache.disk
            with self._lock:
                if not (disk and disk.should_look and sequence in group.live):
                    continue
                disk.should_look = False
                self._scheduler.reuse_prefix(group, sequence)
                num_in_memory = sequence.cache.num_tokens
                limit = group.num_skippable(sequence)
            if num_in_memory < limit:
                yield from self._fetch_blocks(disk, limit)
                yield from self._fetch_windows_and_state(disk, limit)
                self._resume(group, sequence, disk, num_in_memory)

    def _fetch_blocks(self, disk: DiskTable, limit: int) -> Iterator[bool]:
        """Even blocks that no state goes with are of use: they show the branch point, where a snapshot is left."""
        while True:
            with self._lock:
                pieces = [] if disk.should_look else disk.next_blocks(limit, self._pieces_per_turn("full"))
            if not (pieces and self._fetch(disk, pieces)):
                return
            yield True

    def _fetch_windows_and_state(self, disk: DiskTable, limit: int) -> Iterator[bool]:
        for needed in disk.search(limit, lambda piece: self._store.has(piece.name)):
            if needed:
                break
            yield True
        else:
            return
        with self._lock:
            lacking = [] if disk.should_look else disk.lacking(needed)
        for kind, of_kind in groupby(lacking, attrgetter("kind")):
            pieces = list(of_kind)
            count = self._pieces_per_turn(kind)
            for first in range(0, len(pieces), count):
                yield True
                if not self._fetch(disk, pieces[first : first + count]):
                    return

    def _fetch(self, disk: DiskTable, pieces: list[Piece]) -> bool:
        """Puts pieces of one kind into their pool. Returns whether it could do so for all."""
        kind = pieces[0].kind
        width = self._executor.entry_bytes(kind)
        if self._buffer.size < len(pieces) * width:
            self._buffer = np.empty(len(pieces) * width, np.uint8)
        rows = self._buffer[: len(pieces) * width].reshape(len(pieces), width)
        num_read = self._store.read([piece.name for piece in pieces], rows)
        with self._lock:
            entries = [] if disk.should_look else disk.place(pieces[:num_read])
        if entries:
            self._executor.write_entries(kind, entries, rows[: len(entries)])
        return len(entries) == len(pieces)

    def _resume(self, group: Group, sequence: Sequence, disk: DiskTable, num_in_memory: int) -> None:
        with self._lock:
            if not disk.should_look:
                self._scheduler.reuse_prefix(group, sequence)
                self._stats.num_restored_tokens += sequence.cache.num_tokens - num_in_memory

    def _pieces_per_turn(self, kind: CacheKind) -> int:
        # A model that has no layer of full attention still has those blocks, without any bytes.
        fitting = _BYTES_PER_TURN // max(1, self._executor.entry_bytes(kind))
        return max(1, min(fitting, _MAX_PIECES_PER_TURN))
