"""An engine that steps on a thread of its own, for asyncio programs."""

import asyncio
import contextlib
import functools
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

from treadle.api.constraints import warn_if_cut_off
from treadle.api.llm_engine import LLMEngine
from treadle.config import EngineArgs
from treadle.engine.handle import GenerationHandle
from treadle.errors import EngineStateError
from treadle.inputs import PromptType
from treadle.outputs import GenerationStatus, RequestOutput
from treadle.sampling_params import SamplingParams
from treadle.sequence import SequenceGroup
from treadle.text.tokenizer import Tokenizer

logger = logging.getLogger("treadle")


@dataclass
class _Inbox:
    """Of one call: those of its requests that may have news. Only its loop touches it."""

    loop: asyncio.AbstractEventLoop
    handles: dict[GenerationHandle, None] = field(default_factory=dict)
    is_filled: asyncio.Event = field(default_factory=asyncio.Event)


def _deliver(news: list[tuple[_Inbox, GenerationHandle]]) -> None:
    for inbox, handle in news:
        inbox.handles[handle] = None
        inbox.is_filled.set()


class _Stepper:
    """Steps while there is work and sleeps otherwise. It only signals: readers fetch their own news."""

    def __init__(self, engine: LLMEngine) -> None:
        self.engine = engine
        self.failure: BaseException | None = None
        self.listeners: dict[GenerationHandle, _Inbox] = {}
        self.stopped: Future[None] = Future()
        self.stopped.set_running_or_notify_cancel()
        self._stopping = False
        self._start()

    def resume_after_fork(self) -> None:
        """A child has no such thread, and none of its parent's readers."""
        if self._process != os.getpid() and not self._stopping:
            inherited, self.listeners = self.listeners, {}
            self._start()
            for handle in inherited:
                handle.cancel()

    def stop(self) -> None:
        self._stopping = True
        if self._process != os.getpid():
            return
        self._work_arrived.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self) -> None:
        self._process, self._work_arrived = os.getpid(), threading.Event()
        self.engine._engine.wake = self._work_arrived.set
        self._thread = threading.Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            while True:
                self._work_arrived.clear()
                if self._stopping:
                    return
                handles = self.engine._run_batch(paced=True)
                if handles is None:
                    self._work_arrived.wait()
                else:
                    self._signal(
                        handle
                        for handle in handles
                        if handle._wants_every_step or handle.status is not GenerationStatus.RUNNING
                    )
        except Exception as error:
            logger.exception("the engine failed")
            self.failure = error
        finally:
            self.engine.close()
            self._signal(list(self.listeners))
            self.stopped.set_result(None)

    def _signal(self, handles: Iterable[GenerationHandle]) -> None:
        by_loop = defaultdict(list)
        with self.engine._engine.lock:
            for handle in handles:
                if inbox := self.listeners.get(handle):
                    by_loop[inbox.loop].append((inbox, handle))
        for loop, news in by_loop.items():
            # A loop may have been closed with its requests in flight.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_deliver, news)


class AsyncLLM:
    def __init__(self, engine_args: EngineArgs) -> None:
        self.llm_engine = LLMEngine(engine_args)
        self._stepper = _Stepper(self.llm_engine)
        # Also on garbage collection and at exit.
        self._stop = weakref.finalize(self, self._stepper.stop)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    @property
    def errored(self) -> bool:
        return self._stepper.failure is not None

    async def generate(
        self, prompt: PromptType, sampling_params: SamplingParams, request_id: str, *, priority: int = 0
    ) -> AsyncGenerator[RequestOutput]:
        """Leaving the iterator aborts the request. A reader that falls behind gets its news in fewer, larger pieces."""
        make = functools.partial(self.llm_engine._requests.make, request_id, prompt, sampling_params, priority)
        # Compiling a grammar must not hold up the caller's other streams.
        group = await asyncio.to_thread(make) if getattr(sampling_params, "structured_outputs", None) else make()
        async with contextlib.aclosing(self._stream([group])) as outputs:
            async for output in outputs:
                warn_if_cut_off(output, group.params)
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The request's iterator ends with a last output whose finish reason is "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if group := self.llm_engine._engine.requests.get(each):
                self.llm_engine._engine.end(group, GenerationStatus.STOP)

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def shutdown(self) -> None:
        self._stop()

    async def _stream(self, groups: list[SequenceGroup]) -> AsyncGenerator[RequestOutput]:
        """Runs requests that arrive together, and yields the outputs of them all as they come."""
        inbox, handles = _Inbox(asyncio.get_running_loop()), []
        try:
            with self.llm_engine._engine.lock:
                self._stepper.resume_after_fork()
                for group in groups:
                    self._raise_if_failed()
                    handles.append(self.llm_engine._submit(group))
                    self._stepper.listeners[handles[-1]] = inbox
            unfinished = set(handles)
            while unfinished:
                await inbox.is_filled.wait()
                inbox.is_filled.clear()
                self._raise_if_failed()
                news, inbox.handles = inbox.handles, {}
                for handle in news:
                    output = handle._next_output()
                    if handle.status is GenerationStatus.CANCEL or (output and output.finished):
                        unfinished.discard(handle)
                    if output:
                        yield output
        finally:
            for handle in handles:
                handle.cancel()
                self._stepper.listeners.pop(handle, None)

    def _raise_if_failed(self) -> None:
        if failure := self._stepper.failure:
            raise EngineStateError(f"the engine failed: {failure}") from failure


AsyncLLMEngine = AsyncLLM
