"""The methods of `LLM` that embed, classify and score."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from treadle.api.arguments import LoraRequests, adapters_for_each, as_batch, is_one_for_each, one_each
from treadle.api.in_order import run_in_order
from treadle.api.llm_engine import LLMEngine
from treadle.api.tokenization_kwargs import with_tokenization_kwargs
from treadle.errors import InvalidRequestError
from treadle.frontend.pooling.front_end import PoolingInput
from treadle.frontend.pooling.scores import ScoreCall
from treadle.inputs import PromptType
from treadle.outputs import ClassificationRequestOutput, EmbeddingRequestOutput, ScoringRequestOutput, VectorOutput
from treadle.pooling_params import PoolingParams, PoolingTask
from treadle.progress import progress_bar

logger = logging.getLogger("treadle")

Prompts = PromptType | Iterable[PromptType]
Params = PoolingParams | Sequence[PoolingParams] | None


class PoolingCalls:
    """Each returns its results in the order of the inputs. One bad input fails the whole call."""

    llm_engine: LLMEngine
    _request_numbers: Iterator[int]

    def embed(self, prompts: Prompts, **options: Any) -> list[EmbeddingRequestOutput]:
        """Takes the keywords of `encode`."""
        return list(map(EmbeddingRequestOutput.from_base, self.encode(prompts, pooling_task="embed", **options)))

    def classify(self, prompts: Prompts, **options: Any) -> list[ClassificationRequestOutput]:
        """Takes the keywords of `encode`."""
        outputs = self.encode(prompts, pooling_task="classify", **options)
        return list(map(ClassificationRequestOutput.from_base, outputs))

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[VectorOutput]:
        """Gives each result as an array. Without `pooling_task`, it does what the model does."""
        front_end = self.llm_engine.front_end.pooling
        if pooling_task not in (None, "embed", "classify"):
            raise InvalidRequestError(f"pooling_task must be 'embed' or 'classify', not {pooling_task!r}")
        task = pooling_task or front_end.task
        front_end.require(task)
        batch = as_batch(prompts)
        params: PoolingParams | list[PoolingParams]
        if isinstance(pooling_params, Sequence):
            params = [_with_limit(each, truncate_prompt_tokens, tokenization_kwargs) for each in pooling_params]
        else:
            params = _with_limit(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        all_params = one_each("pooling_params", params, len(batch))
        inputs = [PoolingInput(prompt, own, cache_salt) for prompt, own in zip(batch, all_params, strict=True)]
        return self._run_pooling(inputs, task, use_tqdm, lora_request)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        instruction: str | None = None,
        cache_salt: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Scores each document for the one query, or for the query at its own place. A list of adapters is by pair."""
        params = _with_limit(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        front_end = self.llm_engine.front_end.pooling
        call = ScoreCall(front_end, queries, documents, params, chat_template, cache_salt, instruction)
        if is_one_for_each(lora_request):
            lora_request = call.for_each_input(one_each("lora_request", lora_request, call.num_pairs))
        return call.scores(self._run_pooling(call.inputs, call.task, use_tqdm, lora_request))

    def _run_pooling(
        self, inputs: list[PoolingInput], task: PoolingTask, use_tqdm: bool, lora_request: LoraRequests
    ) -> list[VectorOutput]:
        front_end = self.llm_engine.front_end.pooling
        adapters = adapters_for_each(self.llm_engine.front_end.adapters, lora_request, len(inputs))
        bare_requests = front_end.make_requests(inputs, task, map(str, self._request_numbers))
        requests = (request.with_adapter(*lora) for request, lora in zip(bare_requests, adapters, strict=True))
        outputs = []
        with (
            progress_bar("Pooling", len(inputs), shown=bool(use_tqdm) and len(inputs) > 1) as show,
            contextlib.closing(run_in_order(self.llm_engine.core, requests)) as results,
        ):
            for output in results:
                outputs.append(output)
                show(len(outputs))
        results_by_input = zip(inputs, outputs, strict=True)
        if count := sum(own.truncated and not given.params.truncate_prompt_tokens for given, own in results_by_input):
            logger.warning(
                "%d of %d texts had more than the model's %d tokens, and were cut; their results say `truncated`",
                *(count, len(inputs), front_end.max_length),
            )
        return outputs


def _with_limit(
    given: PoolingParams | None, truncate_prompt_tokens: int | None, tokenization_kwargs: Mapping[str, Any] | None
) -> PoolingParams:
    params = with_tokenization_kwargs(PoolingParams() if given is None else given, tokenization_kwargs)
    if truncate_prompt_tokens is not None and isinstance(params, PoolingParams):
        return params.replace(truncate_prompt_tokens=truncate_prompt_tokens)
    return params
