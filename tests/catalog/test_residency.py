"""The sharing of memory and the comings and goings of models, with random sizes and clients, and no real engine."""

import asyncio
import contextlib
import random
import time
from types import SimpleNamespace

import pytest

from treadle import EngineArgs
from treadle.server.catalog import residency
from treadle.server.catalog.listed import ListedModel
from treadle.server.catalog.residency import Residency
from treadle.server.catalog.sharing import Need, default_budget, share_caches
from treadle.server.errors import ApiError
from treadle.server.settings import ServerSettings


def random_need(draw):
    return Need(draw.randint(1, 100), *sorted(draw.randint(0, 100) for _ in range(3)), draw.random() < 0.25)


def test_every_model_with_a_cache_fits_beside_the_pinned_ones():
    for seed in range(3000):
        draw = random.Random(seed)
        needs, room = [random_need(draw) for _ in range(draw.randint(1, 5))], draw.randint(-10, 700)
        caches = dict(enumerate(share_caches(needs, room)))
        sizes = {index: needs[index].fixed + cache for index, cache in caches.items() if cache is not None}
        pinned = sum(size for index, size in sizes.items() if needs[index].is_pinned)
        for index, need in enumerate(needs):
            if index in sizes:
                assert need.least_cache <= caches[index] <= need.most_cache
                assert pinned + (0 if need.is_pinned else sizes[index]) <= room
            else:
                assert pinned + need.fixed + need.least_cache > room
        if sum(need.fixed + need.usual_cache for need in needs) <= room:
            assert all(caches[index] >= need.usual_cache for index, need in enumerate(needs))
            assert sum(sizes.values()) == min(room, sum(need.fixed + need.most_cache for need in needs))


@pytest.mark.parametrize(("fixed", "budget"), [(0, 500), (100, 600), (300, 800), (5000, 800)])
def test_the_default_budget_leaves_half_of_what_is_spare_and_a_fifth_at_least(fixed, budget):
    assert default_budget([Need(fixed, 0, 0, 900, False)] * 2, 1000) == budget


class FakeModel(ListedModel):
    """It checks that its memory is there, and that nobody has it when it closes."""

    def __init__(self, name, num_bytes, is_pinned, world):
        super().__init__(EngineArgs(name), ServerSettings([name]), num_bytes=num_bytes, is_pinned=is_pinned)
        self.world, self.load, self.num_users, self.failure_rate = world, self._load, 0, 0

    def _load(self, _):
        world = self.world
        world.used += self.num_bytes
        world.peak = max(world.peak, world.used)
        time.sleep(0.001)
        if world.draw.random() < self.failure_rate:
            world.used -= self.num_bytes
            raise OSError
        return SimpleNamespace(llm=SimpleNamespace(errored=False), close=self._close)

    def _close(self):
        self.world.used -= self.num_bytes

    def arrive(self, service):
        self.service = service

    def depart(self):
        service, self.service = self.service, None
        if self.num_users or (self.is_pinned and not service.llm.errored):
            self.world.wrongly_closed.append(self.name)
        return service


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(residency, "_PATIENCE_SECONDS", 0.002)
    monkeypatch.setattr(residency, "_SECONDS_UNTIL_RETRY", 0)
    monkeypatch.setattr(residency, "_LONGEST_LEAST_STAY_SECONDS", 0.004)
    monkeypatch.setattr(residency.gc, "collect", lambda: None)
    monkeypatch.setattr(residency, "release_free_memory", lambda: None)


def new_world(seed):
    return SimpleNamespace(used=0, peak=0, wrongly_closed=[], draw=random.Random(seed))


async def use(manager, model, seconds):
    service = await manager.lease(model)
    model.num_users += 1
    try:
        await asyncio.sleep(seconds)
        assert model.service is service
    finally:
        model.num_users -= 1
        manager.release(model)


@pytest.mark.parametrize("seed", range(20))
def test_memory_is_never_exceeded_and_every_request_ends(seed):
    draw, world = random.Random(seed), new_world(seed)
    models = [FakeModel(f"m{index}", draw.randint(1, 9), index == 0 and seed % 2, world) for index in range(5)]
    room = models[0].is_pinned * models[0].num_bytes + max(each.num_bytes for each in models) + draw.randint(0, 9)
    models[-1].failure_rate = 0.3

    async def client(manager):
        for _ in range(10):
            model = draw.choice(models)
            if model.service and draw.random() < 0.05:
                model.service.llm.errored = True
            leaves_after = draw.random() * 0.005 if draw.random() < 0.3 else None
            try:
                await asyncio.wait_for(use(manager, model, draw.random() * 0.002), leaves_after)
            except TimeoutError:
                pass
            except ApiError:
                assert model.failure_rate

    async def run():
        manager = Residency(models, room)
        await asyncio.wait_for(asyncio.gather(*(client(manager) for _ in range(8))), 20)
        await manager.until_settled()
        assert not any(manager._num_leases.values())
        assert (manager._waiters, manager._draining) == ({}, [])

    asyncio.run(run())
    assert world.peak <= room
    assert world.used == sum(each.num_bytes for each in models if each.service)
    assert not world.wrongly_closed


def test_a_large_model_gets_in_though_small_ones_are_always_busy_and_take_each_others_room():
    world = new_world(0)
    large, *small = [FakeModel(f"m{index}", size, False, world) for index, size in enumerate([4, 2, 2, 2])]

    async def keep_busy(manager, model, seconds):
        while True:
            await use(manager, model, seconds)

    async def run():
        manager = Residency([large, *small], 4)
        times = [0.031, 0.037, 0.041]
        clients = [asyncio.create_task(keep_busy(manager, *each)) for each in zip(small, times, strict=True)]
        await asyncio.sleep(0.05)
        loads = []
        for model in small:
            model.load = lambda model: loads.append(model) or model._load(model)
        await asyncio.wait_for(use(manager, large, 0), 20)
        # One was waiting before it, and each may go ahead of it once.
        assert len(loads) <= 1 + len(small)
        for each in clients:
            each.cancel()

    asyncio.run(run())


def test_a_model_that_keeps_failing_takes_the_others_room_ever_less_often(monkeypatch):
    world, clock, tries = new_world(0), SimpleNamespace(now=0), []
    monkeypatch.setattr(residency, "_SECONDS_UNTIL_RETRY", 10)
    monkeypatch.setattr(residency, "monotonic", lambda: clock.now)
    model = FakeModel("m", 1, False, world)
    model.load = lambda model: tries.append(clock.now) or model._load(model)

    async def run():
        manager = Residency([model], 1)
        for clock.now in range(0, 1300, 10):
            model.failure_rate = clock.now != 1270
            with contextlib.suppress(ApiError):
                await use(manager, model, 0)
                model.depart()

    asyncio.run(run())
    assert tries == [0, 10, 30, 70, 150, 310, 630, 950, 1270, 1280, 1290]


def test_a_model_whose_engine_has_failed_leaves_before_one_that_works():
    world = new_world(0)
    models = old, failed, new = [FakeModel(f"m{index}", 1, False, world) for index in range(3)]

    async def run():
        manager = Residency(models, 2)
        await use(manager, old, 0)
        await use(manager, failed, 0)
        failed.service.llm.errored = True
        await use(manager, new, 0)

    asyncio.run(run())
    assert [each.is_loaded for each in models] == [True, False, True]
