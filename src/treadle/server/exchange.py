"""Carries one request over one connection, until it ends, the client leaves, or the server runs out of time."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from functools import partial
from typing import Any

import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.outputs import RequestOutput
from treadle.server.errors import ApiError, as_api_error
from treadle.server.fields import Json
from treadle.server.reply import Reply
from treadle.server.report import CLIENT_LEFT, Report
from treadle.server.service import Service
from treadle.server.translation import Translation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Tells nginx not to hold the stream back.
    (b"x-accel-buffering", b"no"),
]
# JSON allows these in a string, but clients such as httpx end a line at them.
_LINE_BREAKS = {chr(code).encode(): rb"\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_MAX_TOKENS_ON_LOOP = 256
# Parts are joined into writes of about this size.
_WRITE_BYTES = 1 << 18


def _event(chunk: Json) -> bytes:
    """Responses and Messages name each event by its type."""
    data = pydantic_core.to_json(chunk)
    for character, escape in _LINE_BREAKS.items():
        data = data.replace(character, escape)
    name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
    return b"%bdata: %b\n\n" % (name, data)


def _events(chunks: Iterable[Json]) -> list[bytes]:
    return list(map(_event, chunks))


def _num_tokens(output: RequestOutput) -> int:
    """A choice counts as a token, and repeats the log-probabilities of its prompt."""
    return sum(1 + len(each.token_ids) + len(output.prompt_logprobs or ()) for each in output.outputs)


async def _serialised(outputs: list[RequestOutput], serialise: Callable[[], list[bytes]]) -> list[bytes]:
    """Large outputs become bytes on another thread, so that the event loop goes on. Small ones are quicker here."""
    if sum(map(_num_tokens, outputs)) > _MAX_TOKENS_ON_LOOP:
        return await run_in_threadpool(serialise)
    return serialise()


async def first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs them until one ends, and raises its error if it has one. The others are cancelled, and get to clean up."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


class BaseExchange(Response, ABC):
    """A response that runs its request while it is being sent, so that it can see the client leave."""

    def __init__(self, service: Service, report: Report, num_prompts: int) -> None:
        super().__init__()
        self._service = service
        self._report = report
        self._num_prompts = num_prompts
        self._has_started = False
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with self._service.admitted(self._num_prompts):
                await first_of(
                    self._answer(scope), self._until_disconnect(receive), self._service.state.until_out_of_time()
                )
        except Exception as error:
            failure = as_api_error(error)
            if not self._has_started:
                return await failure.response(scope)(scope, receive, send)
            self._report.status = failure.status
            await self._fail_midway(failure)
        finally:
            self._report.abandoned.set()

    @abstractmethod
    async def _answer(self, scope: Scope) -> None: ...

    async def _fail_midway(self, failure: ApiError) -> None:
        """A whole body that is on its way can only be cut off."""

    async def _send_json(self, parts: list[bytes]) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
        await self._start(headers)
        await self._write(parts, last=True)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_started = True

    async def _write(self, parts: list[bytes], last: bool = False) -> None:
        """Never splits a part, so a keep-alive can only come between events."""
        pending = bytearray()
        for part in parts:
            if len(pending) > _WRITE_BYTES:
                await self._send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
                pending.clear()
                # Sending does not yield while the client keeps up.
                await asyncio.sleep(0)
            pending += part
        self._has_ended = last
        await self._send({"type": "http.response.body", "body": bytes(pending), "more_body": not last})

    async def _until_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not self._has_ended:
            self._report.status = CLIENT_LEFT
        self._report.abandoned.set()


class Exchange(BaseExchange):
    """Generates, and sends the answer whole or as a stream."""

    def __init__(self, reply: Reply[Any] | Translation) -> None:
        super().__init__(reply.service, reply.report, reply.num_prompts)
        self._reply = reply

    async def _fail_midway(self, failure: ApiError) -> None:
        if self._reply.is_streamed:
            await self._end_stream([self._reply.failure_chunk(failure)])

    async def _answer(self, scope: Scope) -> None:
        requests = await self._service.state.preparer.run(self._reply.prepare, self._reply.has_images, scope)
        async with contextlib.aclosing(self._service.llm.engine_thread.stream(requests)) as outputs:
            await (self._send_stream(outputs) if self._reply.is_streamed else self._send_whole(outputs))

    async def _send_whole(self, stream: AsyncIterator[RequestOutput]) -> None:
        outputs = [self._observed(output) async for output in stream]
        await self._send_json(await _serialised(outputs, partial(self._reply.whole, outputs)))

    async def _send_stream(self, stream: AsyncIterator[RequestOutput]) -> None:
        reply = self._reply

        def events_of(output: RequestOutput) -> list[bytes]:
            return _events(reply.chunks(output))

        async def forward_outputs() -> None:
            # Writing waits for a slow reader. The engine goes on, and the next output covers all that it missed.
            async for output in stream:
                await self._write(await _serialised([output], partial(events_of, self._observed(output))))

        await self._start(_STREAM_HEADERS)
        await self._write(_events(reply.opening_chunks()))
        await first_of(forward_outputs(), self._keep_alive())
        await self._end_stream(reply.closing_chunks())

    def _observed(self, output: RequestOutput) -> RequestOutput:
        self._report.observe(output)
        return output

    async def _end_stream(self, chunks: list[Json]) -> None:
        await self._write([*_events(chunks), self._reply.end_of_stream], last=True)

    async def _keep_alive(self) -> None:
        """Proxies drop a stream that is silent through a long prompt or a long queue."""
        while True:
            await asyncio.sleep(self._service.settings.keep_alive_seconds)
            await self._write([b": keep-alive\n\n"])
