"""Carries one pooling call through the engine in batches, so that tokenising, arithmetic and serialising overlap."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Scope

from treadle.api.in_order import next_batch
from treadle.outputs import VectorOutput
from treadle.request import Request
from treadle.server.exchange import BaseExchange
from treadle.server.large_bodies import let_next_in
from treadle.server.pooling.call import PoolingCall

# While the first is replaced, the others keep the steps full.
_BATCHES_IN_FLIGHT = 3
# Most texts of a call wait outside the engine, so in the queue it counts as no more than so many prompts.
_MOST_PENDING = 32
# So few short texts take less time on the event loop than a thread takes to wake.
_MOST_INPUTS_ON_LOOP = 4


class PoolingExchange(BaseExchange):
    """`is_short` says that the request's whole body is."""

    def __init__(self, call: PoolingCall[Any], is_short: bool) -> None:
        num_prompts = min(len(call.inputs) or 1, _MOST_PENDING, call.service.settings.max_pending_requests)
        super().__init__(call.service, call.report, num_prompts)
        self._call = call
        self._stays_on_loop = is_short and len(call.inputs) <= _MOST_INPUTS_ON_LOOP and call.model.is_in_memory
        self._pool = call.service.llm.engine_thread.pool

    async def _answer(self, scope: Scope) -> None:
        let_next_in(scope)
        call = self._call
        if self._stays_on_loop:
            call.take(await self._pool(list(call.requests())))
            await self._send_json(call.body())
        else:
            await self._run_batches(call.requests(), call.take)
            await self._send_json(await run_in_threadpool(call.body))

    async def _run_batches(self, requests: Iterator[Request], take: Callable[[list[VectorOutput]], None]) -> None:
        in_flight: deque[asyncio.Task[list[VectorOutput]]] = deque()
        num_left = len(self._call.inputs)
        try:
            while num_left or in_flight:
                if num_left and len(in_flight) < _BATCHES_IN_FLIGHT:
                    batch, _ = await run_in_threadpool(next_batch, requests)
                    in_flight.append(asyncio.create_task(self._pool(batch)))
                    num_left -= len(batch)
                else:
                    await run_in_threadpool(take, await in_flight.popleft())
        finally:
            for task in in_flight:
                task.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)
