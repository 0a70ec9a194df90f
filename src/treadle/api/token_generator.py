"""The token-level interface that gpt-oss's tools use."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from treadle.api.llm_engine import LLMEngine
from treadle.config import EngineArgs
from treadle.inputs import TokensPrompt
from treadle.outputs import GenerationStatus
from treadle.sampling_params import SamplingParams


class TokenGenerator:
    """Takes a prompt as ids, and yields the answer's ids one at a time."""

    def __init__(self, model_path: str, tensor_parallel_size: int = 1, **engine_args: Any) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model_path, tensor_parallel_size=tensor_parallel_size, **engine_args))
        self._request_numbers = itertools.count()

    def generate(
        self,
        prompt_tokens: list[int],
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 1.0,
        max_tokens: int = 0,
        return_logprobs: bool = False,
    ) -> Iterator[int | tuple[int, float]]:
        """Computes each token when it is asked for. `max_tokens=0` is no limit; a stop token is yielded, last."""
        params = SamplingParams(
            temperature=temperature,
            max_tokens=max_tokens or None,
            stop_token_ids=stop_tokens,
            logprobs=0,
            detokenize=False,
        )
        request_id = str(next(self._request_numbers))
        handle = self.llm_engine.add_request(request_id, TokensPrompt(prompt_token_ids=prompt_tokens), params)
        try:
            while handle.status is GenerationStatus.RUNNING or handle.can_read():
                handle.resume()
                while handle.status is GenerationStatus.RUNNING and not handle.can_read():
                    self.llm_engine.core.step_for(handle)
                # Otherwise another generator's steps would carry this one along.
                handle.pause()
                for delta in handle.read().values():
                    for token, entry in zip(delta.token_ids, delta.logprobs or (), strict=True):
                        yield (token, entry[token].logprob) if return_logprobs and entry else token
        finally:
            handle.cancel()

    def close(self) -> None:
        self.llm_engine.close()
