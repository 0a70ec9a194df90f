"""Outputs are views of a request's own state, so a reader that falls behind costs no memory."""

from collections.abc import Callable

from treadle.outputs import CompletionOutput, GenerationStatus, PositionLogprobs, RequestOutput
from treadle.sampling_params import RequestOutputKind
from treadle.sequence import Sequence, SequenceGroup


class OutputReader:
    """Remembers how much of a request it has given out. Its caller holds the engine's lock."""

    def __init__(self, group: SequenceGroup, kind: RequestOutputKind, decode: Callable[[list[int]], str]) -> None:
        self._group, self._kind, self._decode = group, kind, decode
        # By sequence index: the tokens and the characters given out, and whether its end was.
        self._given: dict[int, tuple[int, int, bool]] = {}
        self._prompt_given = 0
        self._end_given = False

    def has_news(self) -> bool:
        group = self._group
        if group.status is not GenerationStatus.RUNNING:
            return not self._end_given and group.status is not GenerationStatus.CANCEL
        if self._kind is RequestOutputKind.FINAL_ONLY:
            return False
        if group.rules.max_tokens == 0:
            return max(1, self._prompt_given) < self._prompt_ready()
        return any(map(self._has_grown, group.results))

    def read(self) -> RequestOutput:
        group, is_delta = self._group, self._kind is RequestOutputKind.DELTA
        prompt = slice(self._prompt_given if is_delta else 0, self._prompt_ready())
        # The prompt belongs to every sequence, and a delta after it only to those that grew.
        everyone = not is_delta or prompt.start < prompt.stop
        outputs = [self._completion(each, is_delta) for each in group.results if everyone or self._has_grown(each)]
        if group.params.echo and prompt.start < prompt.stop:
            for output in outputs:
                self._echo(output, prompt)
        self._prompt_given = prompt.stop
        self._end_given = group.status is not GenerationStatus.RUNNING
        return RequestOutput(
            group.request_id,
            group.prompt,
            group.prompt_token_ids,
            group.prompt_logprobs[prompt] if group.prompt_logprobs is not None and everyone else None,
            outputs,
            self._end_given,
            group.num_cached_tokens,
            group.metrics,
        )

    def _prompt_ready(self) -> int:
        group = self._group
        return len(group.prompt_token_ids if group.prompt_logprobs is None else group.prompt_logprobs)

    def _has_grown(self, sequence: Sequence) -> bool:
        tokens, _, ended = self._given.get(sequence.index, (0, 0, False))
        return sequence.num_generated > tokens or (sequence.finish_reason is not None and not ended)

    def _completion(self, sequence: Sequence, is_delta: bool) -> CompletionOutput:
        tokens, characters, _ = self._given.get(sequence.index, (0, 0, False)) if is_delta else (0, 0, False)
        text = sequence.text.text if sequence.text else ""
        self._given[sequence.index] = sequence.num_generated, len(text), sequence.finish_reason is not None
        return CompletionOutput(
            sequence.index,
            text[characters:],
            sequence.token_ids[sequence.num_prompt_tokens + tokens :].tolist(),
            sequence.cumulative_logprob,
            None if sequence.logprobs is None else [*sequence.logprobs[tokens:]],
            sequence.finish_reason,
            sequence.stop_reason,
            sequence.score,
        )

    def _echo(self, output: CompletionOutput, prompt: slice) -> None:
        group = self._group
        output.token_ids[:0] = group.prompt_token_ids[prompt]
        if group.prompt_logprobs is not None and (output.logprobs is not None or group.rules.max_tokens == 0):
            generated: list[PositionLogprobs | None] = output.logprobs or []
            output.logprobs = group.prompt_logprobs[prompt] + generated
        # The text comes whole, with the last slice: a slice may end within a character.
        if group.params.detokenize and prompt.stop == len(group.prompt_token_ids):
            output.text = (self._decode(group.prompt_token_ids) if group.prompt is None else group.prompt) + output.text
