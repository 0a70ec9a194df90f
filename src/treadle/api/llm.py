"""Batch generation in one call, with vLLM's interface."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from treadle.api.constraints import warn_if_cut_off
from treadle.api.llm_engine import LLMEngine
from treadle.api.progress import progress_bar
from treadle.api.requests import is_token_list
from treadle.config import EngineArgs
from treadle.errors import InvalidRequestError
from treadle.inputs import PromptType
from treadle.outputs import BeamSearchOutput, BeamSearchSequence, GenerationStatus, RequestOutput
from treadle.sampling_params import BeamSearchParams, SamplingParams
from treadle.text.tokenizer import Conversation, Tokenizer, is_batch

Value = TypeVar("Value")
Params = SamplingParams | Sequence[SamplingParams] | None


def _one_each(name: str, given: Value | Sequence[Value], count: int) -> Sequence[Value]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(given)} entries in {name}", name)
    return given


class LLM:
    """Takes the fields of `EngineArgs` as keywords. Several threads may call it at once."""

    def __init__(self, model: str, **engine_args: Any) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model, **engine_args))
        self._request_numbers = itertools.count()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        priority: int | Sequence[int] | None = None,
        *,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Returns a result for each prompt, in their order. One bad prompt is refused before any is run."""
        if lora_request is not None:
            raise InvalidRequestError("lora_request is not supported", "lora_request")
        is_single = isinstance(prompts, str | Mapping) or is_token_list(prompts) or not isinstance(prompts, Iterable)
        batch = cast(list[PromptType], [prompts] if is_single else list(prompts))
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        engine = self.llm_engine
        groups = [
            engine._requests.make(str(next(self._request_numbers)), *request)
            for request in zip(
                batch,
                _one_each("sampling_params", params, len(batch)),
                _one_each("priority", priority or 0, len(batch)),
                strict=True,
            )
        ]
        try:
            handles = list(map(engine._submit, groups))
            unfinished = set(handles)
            with progress_bar(len(handles), shown=bool(use_tqdm)) as show:
                for handle in handles:
                    while handle.status is GenerationStatus.RUNNING:
                        news = engine._run_batch() or ()
                        unfinished.difference_update(
                            each for each in news if each.status is not GenerationStatus.RUNNING
                        )
                        show(len(handles) - len(unfinished))
        finally:
            for group in groups:
                engine._engine.end(group, GenerationStatus.CANCEL)
        outputs = [handle._whole_output() for handle in handles]
        for output, group in zip(outputs, groups, strict=True):
            warn_if_cut_off(output, group.params)
        return outputs

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list."""
        prompts = [
            self.llm_engine._requests.chat_prompt(
                conversation,
                chat_template_kwargs,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation in cast(list[Conversation], messages if is_batch(messages) else [messages])
        ]
        return self.generate(prompts, sampling_params, use_tqdm)

    def beam_search(
        self, prompts: Iterable[PromptType], params: BeamSearchParams, use_tqdm: bool = False
    ) -> list[BeamSearchOutput]:
        """vLLM's result shape, ranked as transformers ranks."""
        options = dict(vars(params))
        width = options.pop("beam_width")
        if width == 1 and params.temperature:
            raise InvalidRequestError(
                "temperature cannot be used with beam search, which does not sample", "temperature"
            )
        results = self.generate(prompts, SamplingParams(num_beams=width, n=width, logprobs=0, **options), use_tqdm)
        return [BeamSearchOutput(self._beams_of(result, params)) for result in results]

    def _beams_of(self, result: RequestOutput, params: BeamSearchParams) -> list[BeamSearchSequence]:
        prompt = self.get_tokenizer().decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        return [
            BeamSearchSequence(
                result.prompt_token_ids + beam.token_ids,
                [entry for entry in beam.logprobs or () if entry],
                beam.cumulative_logprob,
                prompt + beam.text,
                beam.finish_reason,
                beam.stop_reason,
                beam.cumulative_logprob / max(1, len(beam.token_ids)) ** params.length_penalty,
            )
            for beam in result.outputs
        ]

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine.get_default_sampling_params()

    def load_weights(self, weights: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> None:
        self.llm_engine.load_weights(weights)

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def close(self) -> None:
        self.llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
