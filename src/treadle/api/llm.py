"""Answers batches of prompts in one call, with vLLM's interface."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

from treadle.api.arguments import LoraRequests, adapters_for_each, as_batch, one_each
from treadle.api.cut_off import warn_if_cut_off
from treadle.api.llm_engine import LLMEngine
from treadle.api.omissions import warn_of_omissions
from treadle.api.pooling_calls import PoolingCalls
from treadle.api.tokenization_kwargs import with_tokenization_kwargs
from treadle.config import EngineArgs
from treadle.engine.handle import GenerationHandle
from treadle.engine.sleep import PauseMode
from treadle.errors import InvalidRequestError
from treadle.executor.new_weights import NamedTensors
from treadle.frontend.conversation.pictures import KnownPictures
from treadle.inputs import PromptType
from treadle.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, GenerationStatus, RequestOutput
from treadle.progress import progress_bar
from treadle.sampling_params import BeamSearchParams, SamplingParams
from treadle.text.tokenizer import Conversation, Tokenizer, is_batch

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(PoolingCalls):
    """Answers batches of prompts. It takes the fields of `EngineArgs` as keywords, and several threads may share it."""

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
        lora_request: LoraRequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns a result for each prompt, in their order. One bad prompt is refused before any is run."""
        batch = as_batch(prompts)
        all_params = self._params_for_each(sampling_params, tokenization_kwargs, len(batch))
        priorities = one_each("priority", priority or 0, len(batch))
        front_end = self.llm_engine.front_end
        adapters = adapters_for_each(front_end.adapters, lora_request, len(batch))
        requests = [
            front_end.make_request(str(next(self._request_numbers)), prompt, params, own_priority).with_adapter(*lora)
            for prompt, params, own_priority, lora in zip(batch, all_params, priorities, adapters, strict=True)
        ]
        core = self.llm_engine.core
        try:
            handles = [core.submit(request) for request in requests]
            self._step_until_ended(handles, use_tqdm)
        finally:
            # After an error or Ctrl-C, nothing of this call may stay in the engine.
            for request in requests:
                core.cancel(request)
        outputs = [handle.whole_output() for handle in handles]
        for output, request in zip(outputs, requests, strict=True):
            warn_if_cut_off(output, request.params)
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
        lora_request: LoraRequests = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list."""
        front_end = self.llm_engine.front_end
        front_end.require_generation()
        known_pictures: KnownPictures = {}
        chats = [
            front_end.chat.render(
                conversation,
                tools=tools,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                mm_processor_kwargs=mm_processor_kwargs,
                known_pictures=known_pictures,
            )
            for conversation in cast(list[Conversation], messages if is_batch(messages) else [messages])
        ]
        for chat in chats:
            warn_of_omissions(chat)
        all_params = self._params_for_each(sampling_params, tokenization_kwargs, len(chats))
        prompts = [
            front_end.tokenise_chat(chat, will_truncate=bool(getattr(params, "truncate_prompt_tokens", None)))
            for chat, params in zip(chats, all_params, strict=True)
        ]
        return self.generate(prompts, all_params, use_tqdm, **_lora_keyword(lora_request))

    def beam_search(
        self,
        prompts: Iterable[PromptType],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        *,
        lora_request: LoraRequests = None,
    ) -> list[BeamSearchOutput]:
        """vLLM's result shape, ranked as transformers ranks."""
        options = dict(vars(params))
        width = options.pop("beam_width")
        if width == 1 and params.temperature:
            raise InvalidRequestError(
                "temperature cannot be used with beam search, which does not sample", "temperature"
            )
        beam_params = SamplingParams(num_beams=width, n=width, logprobs=0, **options)
        results = self.generate(prompts, beam_params, use_tqdm, **_lora_keyword(lora_request))
        return [BeamSearchOutput(self._beams_of(result, params)) for result in results]

    def get_tokenizer(self) -> Tokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self.llm_engine.get_default_sampling_params()

    def load_weights(self, weights: NamedTensors) -> None:
        self.llm_engine.load_weights(weights)

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return self.llm_engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self.llm_engine.reset_prefix_cache(reset_running_requests, reset_connector)

    def close(self) -> None:
        self.llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _params_for_each(
        self, given: Params, tokenization_kwargs: Mapping[str, Any] | None, count: int
    ) -> list[SamplingParams]:
        params = self.get_default_sampling_params() if given is None else given
        all_params = one_each("sampling_params", params, count)
        return [with_tokenization_kwargs(each, tokenization_kwargs) for each in all_params]

    def _step_until_ended(self, handles: list[GenerationHandle], use_tqdm: bool) -> None:
        # Another thread's steps may end a request unseen, so this set serves only the progress bar.
        unfinished = {handle.request for handle in handles}
        with progress_bar("Generating", len(handles), shown=bool(use_tqdm)) as show:
            for handle in handles:
                while handle.status is GenerationStatus.RUNNING:
                    news = self.llm_engine.core.step_for(handle)
                    unfinished -= {each.request for each in news if each.status is not GenerationStatus.RUNNING}
                    show(len(handles) - len(unfinished))

    def _beams_of(self, result: RequestOutput, params: BeamSearchParams) -> list[BeamSearchSequence]:
        prompt = self.get_tokenizer().decode(result.prompt_token_ids) if result.prompt is None else result.prompt
        return [
            BeamSearchSequence(
                tokens=result.prompt_token_ids + beam.token_ids,
                logprobs=[entry for entry in beam.logprobs or () if entry],
                cum_logprob=beam.cumulative_logprob,
                text=prompt + beam.text,
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
                score=_score_of(beam, params),
            )
            for beam in result.outputs
        ]


def _score_of(beam: CompletionOutput, params: BeamSearchParams) -> float:
    """A width of 1 is no search, and leaves no score."""
    if beam.score is not None:
        return beam.score
    return float(beam.cumulative_logprob / max(1, len(beam.token_ids)) ** params.length_penalty)


def _lora_keyword(lora_request: LoraRequests) -> dict[str, Any]:
    """It is left out if there is no adapter, since a subclass's `generate` may not take it."""
    return {} if lora_request is None else {"lora_request": lora_request}
