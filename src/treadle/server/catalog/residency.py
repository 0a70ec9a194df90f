"""Decides which models are in memory. All of it runs on the event loop, but for the loading and closing themselves.

A request leases its model, which then stays. A model that is wanted takes the room of the idle ones that were used
least recently. If that is not enough, its requests wait. So that they do not wait for ever, the models in its way then
stop taking new requests, and leave once they have answered those that they have.
"""

import asyncio
import contextlib
import gc
import logging
from collections import Counter, defaultdict
from time import monotonic

from treadle.errors import TreadleError
from treadle.executor.machine import release_free_memory
from treadle.server.catalog.listed import ListedModel
from treadle.server.errors import ApiError
from treadle.server.service import Service

logger = logging.getLogger("treadle")

# A request waits so long for room before busy models are drained for it.
_PATIENCE_SECONDS = 1.0
# A model is not drained until it has been in memory for this many times as long as it took to load, within a bound.
# Otherwise the server could spend most of its time on loading.
_LEAST_STAY_IN_LOADS = 4
_LONGEST_LEAST_STAY_SECONDS = 20.0
# After a load has failed, requests get its error for so long before it is tried again. Each try may cost other models
# their room, so the time doubles with each failure in a row.
_SECONDS_UNTIL_RETRY = 10.0
_MOST_DOUBLINGS = 5


class Residency:
    def __init__(self, models: list[ListedModel], room_bytes: int) -> None:
        """`room_bytes` is what the models may take together."""
        self._models = models
        self._room_bytes = room_bytes
        self._num_leases: Counter[ListedModel] = Counter()
        self._last_used: dict[ListedModel, float] = {}
        self._stays_until: dict[ListedModel, float] = {}
        # In the order in which the models came to be waited for.
        self._waiters: dict[ListedModel, list[asyncio.Future[Service]]] = {}
        self._waited_since: dict[ListedModel, float] = {}
        # For each of those, the models that have been loaded ahead of it. Each may do that once.
        self._overtakers: defaultdict[ListedModel, set[ListedModel]] = defaultdict(set)
        self._draining: list[ListedModel] = []
        self._is_closed = False
        self._failures: dict[ListedModel, tuple[float, str]] = {}
        self._failures_in_a_row: Counter[ListedModel] = Counter()
        self._changed = asyncio.Event()
        self._manager: asyncio.Task[None] | None = None

    def num_waiting(self, model: ListedModel) -> int:
        return len(self._waiters.get(model, ()))

    def has_just_failed(self, model: ListedModel) -> bool:
        if not (count := self._failures_in_a_row[model]):
            return False
        seconds: float = _SECONDS_UNTIL_RETRY * 2 ** min(count - 1, _MOST_DOUBLINGS)
        return monotonic() < self._failures[model][0] + seconds

    def lease_now(self, model: ListedModel) -> Service | None:
        """None if the caller has to wait. Each lease needs a `release`."""
        if not self._takes_requests(model):
            return None
        self._num_leases[model] += 1
        return model.service

    async def lease(self, model: ListedModel) -> Service:
        if service := self.lease_now(model):
            return service
        if self._is_closed:
            raise ApiError(503, "the server is shutting down")
        if model.fault:
            raise model.unavailable(model.fault)
        if self.has_just_failed(model):
            raise model.unavailable(self._failures[model][1])
        waiter: asyncio.Future[Service] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(model, []).append(waiter)
        self._waited_since.setdefault(model, monotonic())
        self._changed.set()
        if self._manager is None or self._manager.done():
            self._manager = asyncio.create_task(self._manage())
        try:
            return await waiter
        except asyncio.CancelledError:
            self._withdraw(model, waiter)
            raise

    def release(self, model: ListedModel) -> None:
        self._num_leases[model] -= 1
        self._last_used[model] = monotonic()
        self._changed.set()

    def refuse_waiters(self) -> None:
        """Now and from now on."""
        self._is_closed = True
        for model in list(self._waiters):
            for waiter in self._take_waiters(model):
                waiter.set_exception(ApiError(503, "the server is shutting down"))
        self._changed.set()

    async def until_settled(self) -> None:
        """Once nobody waits, a load may still be running."""
        if self._manager:
            await self._manager

    def _takes_requests(self, model: ListedModel) -> bool:
        # An engine that has failed is replaced, if it can be.
        return (model.is_loaded or not model.load) and model.service is not None and model not in self._draining

    def _withdraw(self, model: ListedModel, waiter: asyncio.Future[Service]) -> None:
        if waiter in self._waiters.get(model, ()):
            self._waiters[model].remove(waiter)
            if not self._waiters[model]:
                self._take_waiters(model)
            self._changed.set()
        elif not waiter.cancelled() and waiter.exception() is None:
            self.release(model)

    def _take_waiters(self, model: ListedModel) -> list[asyncio.Future[Service]]:
        self._waited_since.pop(model, None)
        self._overtakers.pop(model, None)
        return [waiter for waiter in self._waiters.pop(model, ()) if not waiter.done()]

    def _grant(self, model: ListedModel) -> None:
        assert model.service
        for waiter in self._take_waiters(model):
            self._num_leases[model] += 1
            waiter.set_result(model.service)

    async def _manage(self) -> None:
        """Runs while anyone waits, and does one load at a time."""
        while self._waiters:
            self._changed.clear()
            wanted = [model for model in self._waiters if not model.is_loaded]
            if not wanted:
                self._drain([])
            elif model := self._next_to_load(wanted):
                for earlier in wanted[: wanted.index(model)]:
                    self._overtakers[earlier].add(model)
                await self._swap(self._in_the_way_of(model), model)
            else:
                await self._wait_for_room(wanted[0])
        self._draining = []

    def _next_to_load(self, wanted: list[ListedModel]) -> ListedModel | None:
        """The first that has only idle models in its way."""
        for index, model in enumerate(wanted):
            may_go_ahead = not any(model in self._overtakers[earlier] for earlier in wanted[:index])
            if may_go_ahead and not any(self._num_leases[each] for each in self._in_the_way_of(model)):
                return model
        return None

    async def _wait_for_room(self, model: ListedModel) -> None:
        in_the_way = self._in_the_way_of(model)
        stays = [self._stays_until.get(each, 0) for each in in_the_way]
        seconds_left = max(self._waited_since[model] + _PATIENCE_SECONDS, *stays) - monotonic()
        self._drain(in_the_way if seconds_left <= 0 else [])
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds_left if seconds_left > 0 else None)

    def _drain(self, models: list[ListedModel]) -> None:
        """All others take requests again."""
        self._draining = models
        for model in list(self._waiters):
            if self._takes_requests(model):
                self._grant(model)

    def _in_the_way_of(self, wanted: ListedModel) -> list[ListedModel]:
        """The models that should leave for it: idle ones first, then those being drained, then the least busy."""

        def order(model: ListedModel) -> tuple[bool, bool, bool, int, float]:
            num_leases = self._num_leases[model]
            is_spared = num_leases > 0 and model not in self._draining
            # One whose engine has failed is of no more use.
            return num_leases > 0, model.is_loaded, is_spared, num_leases, self._last_used.get(model, 0)

        others = [model for model in self._models if model.service and model is not wanted]
        shortfall = sum(model.num_bytes for model in [*others, wanted]) - self._room_bytes
        leaving = []
        for model in sorted((each for each in others if not each.is_pinned), key=order):
            if shortfall > 0:
                leaving.append(model)
                shortfall -= model.num_bytes
        # A small model need not go if a large one after it makes room enough.
        for model in reversed(leaving.copy()):
            if shortfall + model.num_bytes <= 0:
                leaving.remove(model)
                shortfall += model.num_bytes
        return [wanted, *leaving] if wanted.service else leaving

    async def _swap(self, leaving: list[ListedModel], model: ListedModel) -> None:
        assert model.load
        for each in leaving:
            logger.info("%s leaves memory for %s", each.name, model.name)
        services = [each.depart() for each in leaving]
        self._drain([])
        start = monotonic()
        try:
            await asyncio.to_thread(_close_all, services)
            service = await asyncio.to_thread(model.load, model)
        except Exception as error:
            is_expected = isinstance(error, TreadleError | OSError | MemoryError)
            if not self._is_closed:
                logger.error("%s could not be loaded: %s", model.name, error, exc_info=not is_expected)
            cause = str(error) if isinstance(error, TreadleError) else type(error).__name__
            self._failures[model] = (monotonic(), cause)
            self._failures_in_a_row[model] += 1
            for waiter in self._take_waiters(model):
                waiter.set_exception(model.unavailable(cause))
            return
        model.arrive(service)
        del self._failures_in_a_row[model]
        now = self._last_used[model] = monotonic()
        self._stays_until[model] = now + min(_LEAST_STAY_IN_LOADS * (now - start), _LONGEST_LEAST_STAY_SECONDS)
        self._grant(model)


def _close_all(services: list[Service]) -> None:
    if not services:
        return
    # A server that is never given a grammar need not import llguidance at its start.
    from treadle.frontend.grammars.workers import end_idle_workers

    while services:
        services.pop().close()
    # All engines share these, and one starts again when it is needed.
    end_idle_workers()
    # A tokenizer goes only with the last reference to its engine, and those form cycles.
    gc.collect()
    release_free_memory()
