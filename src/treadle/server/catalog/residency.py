"""Decides which models are in memory. All of it runs on the event loop, but for the loading and closing themselves.

A request leases its model, which then stays. A model that is wanted takes the room of the idle ones that were used
least recently. If that is not enough, its requests wait. So that they do not wait for ever, the models in its way then
stop taking new requests, and leave once they have answered those that they have.
"""

import asyncio
import contextlib
import gc
import logging
from collections import Counter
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
# After a load has failed, requests get its error for so long before it is tried again.
_SECONDS_UNTIL_RETRY = 10.0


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
        self._draining: list[ListedModel] = []
        self._failures: dict[ListedModel, tuple[float, str]] = {}
        self._changed = asyncio.Event()
        self._manager: asyncio.Task[None] | None = None

    def num_waiting(self, model: ListedModel) -> int:
        return len(self._waiters.get(model, ()))

    def lease_now(self, model: ListedModel) -> Service | None:
        """None if the caller has to wait. Each lease needs a `release`."""
        if not self._takes_requests(model):
            return None
        self._num_leases[model] += 1
        return model.service

    async def lease(self, model: ListedModel) -> Service:
        if service := self.lease_now(model):
            return service
        failed_at, cause = self._failures.get(model, (None, ""))
        if failed_at and monotonic() < failed_at + _SECONDS_UNTIL_RETRY:
            raise _unavailable(model, cause)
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

    def _takes_requests(self, model: ListedModel) -> bool:
        # An engine that has failed is replaced, if it can be.
        is_broken = bool(model.service and model.service.llm.errored and model.load)
        return model.service is not None and model not in self._draining and not is_broken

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
            wanted = [model for model in self._waiters if not model.service or model.service.llm.errored]
            for model in wanted:
                in_the_way = self._in_the_way_of(model)
                if not any(self._num_leases[each] for each in in_the_way):
                    await self._swap(in_the_way, model)
                    break
            else:
                await self._wait_for_room(wanted[0] if wanted else None)
        self._draining = []

    async def _wait_for_room(self, model: ListedModel | None) -> None:
        seconds_left = None
        to_drain: list[ListedModel] = []
        if model:
            in_the_way = self._in_the_way_of(model)
            stays = [self._stays_until.get(each, 0) for each in in_the_way]
            due = max(self._waited_since[model] + _PATIENCE_SECONDS, *stays)
            if due <= monotonic():
                to_drain = in_the_way
            else:
                seconds_left = due - monotonic()
        self._drain(to_drain)
        if self._waiters:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds_left)

    def _drain(self, models: list[ListedModel]) -> None:
        """All others take requests again."""
        self._draining = models
        for model in list(self._waiters):
            if self._takes_requests(model):
                self._grant(model)

    def _in_the_way_of(self, wanted: ListedModel) -> list[ListedModel]:
        """The models that should leave for it: idle ones first, then those being drained, then the least busy."""

        def order(model: ListedModel) -> tuple[bool, bool, int, float]:
            num_leases = self._num_leases[model]
            is_spared = num_leases > 0 and model not in self._draining
            return num_leases > 0, is_spared, num_leases, self._last_used.get(model, 0)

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
            logger.error("%s could not be loaded: %s", model.name, error, exc_info=not is_expected)
            cause = str(error) if isinstance(error, TreadleError) else type(error).__name__
            self._failures[model] = (monotonic(), cause)
            for waiter in self._take_waiters(model):
                waiter.set_exception(_unavailable(model, cause))
            return
        model.arrive(service)
        now = self._last_used[model] = monotonic()
        self._stays_until[model] = now + min(_LEAST_STAY_IN_LOADS * (now - start), _LONGEST_LEAST_STAY_SECONDS)
        self._grant(model)


def _close_all(services: list[Service]) -> None:
    if not services:
        return
    while services:
        services.pop().close()
    # A tokenizer goes only with the last reference to its engine, and those form cycles.
    gc.collect()
    release_free_memory()


def _unavailable(model: ListedModel, cause: str) -> ApiError:
    return ApiError(503, f"the model {model.name!r} could not be loaded: {cause}", "model")
