"""/v1/completions"""

from dataclasses import replace
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from treadle.request import Request
from treadle.sampling_params import MAX_SAMPLES
from treadle.server.fields import Json
from treadle.server.protocol import CompletionRequest
from treadle.server.reply import Reply, finite
from treadle.server.report import Report
from treadle.server.service import Service
from treadle.text.infill import Infill
from treadle.text.offsets import TextOffsets


def _mean_logprob(completion: CompletionOutput, num_echoed: int) -> float:
    return completion.cumulative_logprob / max(1, len(completion.token_ids) - num_echoed)


class CompletionReply(Reply[CompletionRequest]):
    """The continuations of one prompt or several."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest, report: Report) -> None:
        super().__init__(service, request, report)
        prompt = request.prompt
        # A gap may be at the very start of a file.
        if not prompt and not (prompt == "" and request.suffix):
            raise InvalidRequestError("the prompt is empty", "prompt")
        self._prompts: list[Any] = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else list(prompt)
        self._offsets: dict[int, TextOffsets] = {}

    @property
    def num_prompts(self) -> int:
        return len(self._prompts)

    def make_engine_requests(self) -> list[Request]:
        request = self.request
        fields = request.sampling_fields()
        prompts = self._prompts
        if request.suffix:
            infill = self._infill()
            prompts = [infill.prompt(prefix, request.suffix) for prefix in prompts]
            fields["stop_token_ids"] = [*fields.get("stop_token_ids", ()), *infill.stop_token_ids]
        if self._draws_more:
            self._check_best_of()
            fields["n"] = request.best_of
        params = self.service.sampling_params(request, fields)
        return self.service.make_requests(self.id, request, list(map(self._as_prompt, prompts)), params, self.report)

    def whole(self, outputs: list[RequestOutput]) -> list[bytes]:
        return super().whole(list(map(self._best_of, outputs)) if self._draws_more else outputs)

    @property
    def _draws_more(self) -> bool:
        return self.request.best_of not in (None, 1, self.choices_per_prompt)

    def _check_best_of(self) -> None:
        best_of = self.request.best_of
        if not isinstance(best_of, int) or not 0 < self.choices_per_prompt <= best_of <= MAX_SAMPLES:
            raise InvalidRequestError(f"best_of must be an integer from n to {MAX_SAMPLES}", "best_of")
        if self.is_streamed:
            raise InvalidRequestError("best_of cannot be streamed, since the best is known only at the end", "best_of")
        if (mode := self.service.engine.args.logprobs_mode).endswith("logits"):
            raise InvalidRequestError(f"best_of ranks by log-probability, and logprobs_mode is {mode}", "best_of")

    def _best_of(self, output: RequestOutput) -> RequestOutput:
        num_echoed = len(output.prompt_token_ids) if self.request.echo else 0
        ranked = sorted(output.outputs, key=lambda each: -_mean_logprob(each, num_echoed))
        best = ranked[: self.choices_per_prompt]
        return replace(output, outputs=[replace(each, index=index) for index, each in enumerate(best)])

    def _infill(self) -> Infill:
        if not all(isinstance(each, str) for each in (self.request.suffix, *self._prompts)):
            raise InvalidRequestError("suffix and the prompts that go with it must be strings", "suffix")
        if self.request.echo:
            raise InvalidRequestError("suffix cannot go with echo", "suffix")
        return Infill(self.service.engine.get_tokenizer())

    def _as_prompt(self, given: str | list[int]) -> Json:
        prompt: Json = {"cache_salt": self.request.cache_salt}
        if not isinstance(given, str):
            return prompt | {"prompt_token_ids": given}
        if self.request.add_special_tokens is False:
            will_truncate = bool(self.request.truncate_prompt_tokens)
            prompt["prompt_token_ids"] = self.service.engine.front_end.encode(given, False, will_truncate)
        return prompt | {"prompt": given}

    def opening_choices(self, count: int) -> list[Json]:
        if count == 1:
            return []
        return [{"index": index, "text": "", "logprobs": None, "finish_reason": None} for index in range(count)]

    def content(self, index: int, completion: CompletionOutput) -> Json:
        if completion.logprobs is None:
            return {"text": completion.text, "logprobs": None}
        if index not in self._offsets:
            request = self.engine_requests[index // self.choices_per_prompt]
            self._offsets[index] = TextOffsets(
                self.vocabulary, request.prompt, request.prompt_token_ids, request.params
            )
        offsets = self._offsets[index].advance(completion)
        positions = list(zip(completion.token_ids, completion.logprobs, strict=True))
        logprobs = {
            "tokens": list(map(self.vocabulary.text_of, completion.token_ids)),
            "token_logprobs": [finite(position[token_id]) if position else None for token_id, position in positions],
            "top_logprobs": [self._by_text(position) if position else None for _, position in positions],
            "text_offset": offsets,
        }
        return {"text": completion.text, "logprobs": logprobs}

    def _by_text(self, position: PositionLogprobs) -> dict[str, float]:
        """Best first. Of two ids that read the same, the better stays."""
        by_text: dict[str, float] = {}
        for token_id, logprob in sorted(position.items(), key=lambda item: -item[1].logprob):
            by_text.setdefault(self.vocabulary.text_of(token_id), finite(logprob))
        return by_text
