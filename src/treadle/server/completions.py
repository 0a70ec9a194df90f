"""/v1/completions"""

from collections import Counter
from typing import Any

from treadle.errors import InvalidRequestError
from treadle.outputs import CompletionOutput, PositionLogprobs
from treadle.sequence import SequenceGroup
from treadle.server.protocol import CompletionRequest, Json
from treadle.server.reply import Reply, finite
from treadle.server.service import Service


class CompletionReply(Reply[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__(service, request)
        prompt = request.prompt
        if not prompt:
            raise InvalidRequestError("the prompt is empty", "prompt")
        self._prompts: list[Any] = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else list(prompt)
        self._offsets: Counter[int] = Counter()

    @property
    def num_prompts(self) -> int:
        return len(self._prompts)

    def make_groups(self) -> list[SequenceGroup]:
        params = self.service.sampling_params(self.request, self.request.sampling_fields())
        return self.service.make_groups(self.id, self.request, list(map(self._as_prompt, self._prompts)), params)

    def _as_prompt(self, given: str | list[int]) -> Json:
        if not isinstance(given, str):
            return {"prompt_token_ids": given}
        if self.request.add_special_tokens is False:
            return {"prompt": given, "prompt_token_ids": self.service.engine._requests.encode(given, False)}
        return {"prompt": given}

    def opening_choices(self, count: int) -> list[Json]:
        return [
            {"index": index, "text": "", "logprobs": None, "finish_reason": None} for index in range(count) if count > 1
        ]

    def content(self, index: int, completion: CompletionOutput) -> Json:
        if completion.logprobs is None:
            return {"text": completion.text, "logprobs": None}
        tokens, offsets = list(map(self.vocabulary.text_of, completion.token_ids)), []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        positions = list(zip(completion.token_ids, completion.logprobs, strict=True))
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [position and finite(position[token_id]) for token_id, position in positions],
            "top_logprobs": [position and self._by_text(position) for _, position in positions],
            "text_offset": offsets,
        }
        return {"text": completion.text, "logprobs": logprobs}

    def _by_text(self, position: PositionLogprobs) -> dict[str, float]:
        """Best first. Of two ids that read the same, the better stays."""
        by_text: dict[str, float] = {}
        for token_id, logprob in sorted(position.items(), key=lambda item: -item[1].logprob):
            by_text.setdefault(self.vocabulary.text_of(token_id), finite(logprob))
        return by_text
