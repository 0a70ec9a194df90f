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
from treadle.inputs import PromptType
from treadle.lora.request import LoRARequest
from treadle.outputs import RequestOutput, VectorOutput
from treadle.pooling_params import PoolingParams
from treadle.request import Request
from treadle.sampling_params import SamplingParams
from treadle.text.tokenizer import Tokenizer


class AsyncLLM:
    """An `LLMEngine` that steps on a thread of its own, with a stream of outputs for each request."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self.llm_engine = LLMEngine(engine_args)
        self.engine_thread = EngineThread(self.llm_engine.core)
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
        # Compiling a grammar must not hold up the caller's other streams. Other requests are made here and now, so
        # that they arrive in the order of the calls.
        has_grammar = getattr(sampling_params, "structured_outputs", None)
        request = await asyncio.to_thread(make) if has_grammar else make()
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
