"""Steps an engine on a thread of its own, and streams its outputs to asyncio tasks."""

import asyncio
import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from treadle.engine.handle import GenerationHandle
from treadle.engine.lifecycle import Lifecycle
from treadle.errors import EngineStateError
from treadle.outputs import GenerationStatus, RequestOutput, VectorOutput
from treadle.request import Request
from treadle.sampling_params import RequestOutputKind

logger = logging.getLogger("treadle")


@dataclass
class _Inbox:
    """Those requests of one `stream` call that may have news. Only its event loop touches it."""

    loop: asyncio.AbstractEventLoop
    # An ordered set.
    requests: dict[Request, None] = field(default_factory=dict)
    is_filled: asyncio.Event = field(default_factory=asyncio.Event)

    async def take(self) -> list[Request]:
        await self.is_filled.wait()
        self.is_filled.clear()
        requests = list(self.requests)
        self.requests.clear()
        return requests


def _deliver(news: list[tuple[_Inbox, Request]]) -> None:
    for inbox, request in news:
        inbox.requests[request] = None
        inbox.is_filled.set()


def _is_awaited(handle: GenerationHandle) -> bool:
    wants_every_step = handle.request.params.output_kind is not RequestOutputKind.FINAL_ONLY
    return wants_every_step or handle.status is not GenerationStatus.RUNNING


class EngineThread:
    """It steps while there is work and sleeps otherwise. It only tells readers of news, which they fetch themselves."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.failure: BaseException | None = None
        # Done once the thread has ended and closed the engine. Marking it as running keeps a waiter from cancelling it.
        self.stopped: Future[None] = Future()
        self.stopped.set_running_or_notify_cancel()
        self._lifecycle = lifecycle
        self._core = lifecycle.core
        self._inboxes: dict[Request, _Inbox] = {}
        self._is_stopping = False
        self._start()

    async def stream(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        """Runs requests that arrive together, and yields their outputs as they come. Leaving it cancels them."""
        with self._submitted(requests) as (inbox, unfinished):
            while unfinished:
                news = await inbox.take()
                self._raise_if_failed()
                for request in news:
                    if request not in unfinished:
                        continue
                    output = unfinished[request].next_output()
                    if unfinished[request].status is GenerationStatus.CANCEL or (output and output.finished):
                        del unfinished[request]
                    if output:
                        yield output

    async def pool(self, requests: list[Request]) -> list[VectorOutput]:
        """Runs pooling requests that arrive together, and returns their outputs in their order."""
        outputs = {}
        with self._submitted(requests) as (inbox, unfinished):
            while unfinished:
                news = await inbox.take()
                self._raise_if_failed()
                for request in news:
                    if request in unfinished:
                        outputs[request] = unfinished.pop(request).pooled_output()
        return [outputs[request] for request in requests]

    @contextlib.contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[tuple[_Inbox, dict[Request, GenerationHandle]]]:
        """At the end, it cancels the requests that are still in the dictionary."""
        inbox = _Inbox(asyncio.get_running_loop())
        unfinished: dict[Request, GenerationHandle] = {}
        try:
            # With the lock held, no step can have news of a request before its inbox is known.
            with self._core.lock:
                self._restart_after_fork()
                for request in requests:
                    self._raise_if_failed()
                    unfinished[request] = self._core.submit(request)
                    self._inboxes[request] = inbox
            yield inbox, unfinished
        finally:
            for handle in unfinished.values():
                handle.cancel()
            for request in requests:
                self._inboxes.pop(request, None)

    def stop(self) -> None:
        self._is_stopping = True
        # A forked child that never used the engine has no thread to stop.
        if self._process_id != os.getpid():
            return
        self._work_arrived.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self) -> None:
        self._process_id = os.getpid()
        self._work_arrived = threading.Event()
        self._core.wake = self._work_arrived.set
        self._thread = threading.Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def _restart_after_fork(self) -> None:
        """A child has neither its parent's thread nor its readers."""
        if self._process_id != os.getpid() and not self._is_stopping:
            inherited = list(self._inboxes)
            self._inboxes.clear()
            self._start()
            for request in inherited:
                self._core.cancel(request)

    def _run(self) -> None:
        try:
            while True:
                self._work_arrived.clear()
                if self._is_stopping:
                    return
                handles = self._core.step(paced=True)
                if handles is None:
                    self._work_arrived.wait()
                else:
                    self._notify(handle.request for handle in handles if _is_awaited(handle))
        except Exception as error:
            logger.exception("the engine failed")
            self.failure = error
        finally:
            self._lifecycle.close()
            self._notify(list(self._inboxes))
            self.stopped.set_result(None)

    def _notify(self, requests: Iterable[Request]) -> None:
        news_by_loop = defaultdict(list)
        with self._core.lock:
            for request in requests:
                if inbox := self._inboxes.get(request):
                    news_by_loop[inbox.loop].append((inbox, request))
        for loop, news in news_by_loop.items():
            # A loop may have been closed with its requests in flight.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_deliver, news)

    def _raise_if_failed(self) -> None:
        if self.failure:
            raise EngineStateError(f"the engine failed: {self.failure}") from self.failure
