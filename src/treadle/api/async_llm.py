"""An engine for asyncio programs."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from treadle.api.cut_off import warn_if_cut_off
from treadle.api.engine_thread import EngineThread
from treadle.api.llm_engine import LLMEngine
from treadle.api.tokenization_kwargs import with_tokenization_kwargs
from treadle.config import EngineArgs
from treadle.engine.sleep import PauseMode
from treadle.executor.cores import Cores
from treadle.executor.new_weights import NamedTensors
from treadle.inputs import PromptType
from treadle.lora.request import LoRARequest
from treadle.outputs import RequestOutput, VectorOutput
from treadle.pooling_params import PoolingParams
from treadle.request import Request
from treadle.sampling_params import SamplingParams
from treadle.text.tokenizer import Tokenizer

_SECONDS_BETWEEN_LOOKS = 0.005


class AsyncLLM:
    """An `LLMEngine` that steps on a thread of its own, with a stream of outputs for each request."""

    def __init__(self, engine_args: EngineArgs, *, _cores: Cores | None = None) -> None:
        self.llm_engine = LLMEngine(engine_args, _cores=_cores)
        self.engine_thread = EngineThread(self.llm_engine.lifecycle)
        # Also on garbage collection and at exit.
        self._stop = weakref.finalize(self, self.engine_thread.stop)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    @property
    def errored(self) -> bool:
        return self.engine_thread.failure is not None

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Leaving the iterator aborts the request. A reader that falls behind gets its news in fewer, larger pieces."""
        make = functools.partial(self.llm_engine.front_end.make_request, request_id, prompt, sampling_params, priority)
        # Compiling a grammar or reading an image must not hold up the caller's other streams. Other requests are made
        # here and now, so that they arrive in the order of the calls.
        has_grammar = getattr(sampling_params, "structured_outputs", None)
        has_images = isinstance(prompt, Mapping) and prompt.get("multi_modal_data")
        request = await asyncio.to_thread(make) if has_grammar or has_images else make()
        request = await self._with_adapter(request, lora_request)
        async with contextlib.aclosing(self.engine_thread.stream([request])) as outputs:
            async for output in outputs:
                warn_if_cut_off(output, request.params)
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[VectorOutput]:
        """Embeds or classifies. As in vLLM this is an iterator. It has one output, or raises if it is aborted."""
        params = with_tokenization_kwargs(pooling_params, tokenization_kwargs)
        request = self.llm_engine.front_end.pooling.make_request(request_id, prompt, params, priority)
        (output,) = await self.engine_thread.pool([await self._with_adapter(request, lora_request)])
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The iterator of `generate` ends with a last output whose finish reason is "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if handle := self.llm_engine.core.find(each):
                handle.stop()

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> None:
        """Unfinished requests are aborted, waited for or kept, and new ones queue until `resume_generation`."""
        await self._sleep(0, "wait" if wait_for_inflight_requests else mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self.llm_engine.sleeper.resume)

    async def is_paused(self) -> bool:
        return self.llm_engine.is_sleeping()

    async def load_weights(self, weights: NamedTensors) -> None:
        """A generator runs on another thread. Unfinished requests must have been kept by a pause."""
        await asyncio.to_thread(self.llm_engine.load_weights, weights)

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return await asyncio.to_thread(self.llm_engine.reset_prefix_cache, reset_running_requests, reset_connector)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        await self._sleep(level, mode, clear_cache=False)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await asyncio.to_thread(self.llm_engine.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    async def _sleep(self, level: int, mode: PauseMode, clear_cache: bool) -> None:
        sleeper = self.llm_engine.sleeper
        is_draining = sleeper.begin(level, mode)
        while is_draining():
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        await asyncio.to_thread(sleeper.finish, level, clear_cache)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self.llm_engine.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self.llm_engine.remove_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return self.llm_engine.list_loras()

    async def pin_lora(self, lora_id: int) -> bool:
        return self.llm_engine.pin_lora(lora_id)

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def shutdown(self) -> None:
        self._stop()

    async def _with_adapter(self, request: Request, lora_request: LoRARequest | None) -> Request:
        if lora_request is None:
            return request
        library = self.llm_engine.front_end.adapters
        adapter = library.if_kept(lora_request) or await asyncio.to_thread(library.resolve, lora_request)
        return request.with_adapter(adapter, lora_request)


AsyncLLMEngine = AsyncLLM
