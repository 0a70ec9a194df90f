"""Makes `RequestOutput`s from a task's own state when they are asked for.

Nothing is queued, so a caller that falls behind costs neither memory nor time in the step.
"""

from typing import TYPE_CHECKING, NamedTuple

from treadle.outputs import CompletionOutput, GenerationStatus, RequestOutput
from treadle.sampling_params import RequestOutputKind
from treadle.sequence import Sequence

if TYPE_CHECKING:
    from treadle.tasks.task import Task


class _Given(NamedTuple):
    """How much of one sequence has been given out."""

    num_tokens: int = 0
    num_characters: int = 0
    finished: bool = False


_NOTHING = _Given()


class OutputReader:
    """Remembers how much of one task it has given out. Its caller holds the engine's lock."""

    def __init__(self, kind: RequestOutputKind) -> None:
        self._kind = kind
        # By the sequence's index.
        self._given: dict[int, _Given] = {}
        self._num_prompt_given = 0
        self._has_given_end = False
        # Every output has the prompt's ids as a list, and they all share this one.
        self._prompt_token_ids: list[int] = []

    def has_news(self, task: "Task") -> bool:
        if task.status is not GenerationStatus.RUNNING:
            return not self._has_given_end and task.status is not GenerationStatus.CANCEL
        return self._kind is not RequestOutputKind.FINAL_ONLY and self._has_progress(task)

    def read(self, task: "Task") -> RequestOutput:
        request = task.request
        is_delta = self._kind is RequestOutputKind.DELTA
        prompt_part = slice(self._num_prompt_given if is_delta else 0, self._num_prompt_ready(task))
        has_prompt_part = prompt_part.start < prompt_part.stop
        # A part of the prompt belongs to every sequence. A delta without one has only the sequences that grew.
        sequences = task.results if has_prompt_part else list(filter(self._has_grown, task.results))
        outputs = [self._completion(sequence, is_delta) for sequence in sequences]
        if request.params.echo and has_prompt_part:
            self._echo(task, outputs, prompt_part)
        prompt_logprobs = None
        if task.prompt_logprobs is not None and has_prompt_part:
            prompt_logprobs = task.prompt_logprobs[prompt_part]

        self._num_prompt_given = prompt_part.stop
        self._has_given_end = task.status is not GenerationStatus.RUNNING
        self._prompt_token_ids = self._prompt_token_ids or list(request.prompt_token_ids)
        return RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self._has_given_end,
            num_cached_tokens=task.num_cached_tokens,
            metrics=task.metrics,
            lora_request=request.lora_request,
        )

    def _has_progress(self, task: "Task") -> bool:
        """Whether a task that is still running has anything new to show."""
        return any(map(self._has_grown, task.results))

    def _echoes_logprobs(self, task: "Task") -> bool:
        return task.request.rules.num_logprobs is not None

    def _num_prompt_ready(self, task: "Task") -> int:
        """A prompt that is being scored is ready only as far as its scores go."""
        return len(task.request.prompt_token_ids if task.prompt_logprobs is None else task.prompt_logprobs)

    def _has_grown(self, sequence: Sequence) -> bool:
        given = self._given.get(sequence.index, _NOTHING)
        return sequence.num_generated > given.num_tokens or (sequence.finish_reason is not None and not given.finished)

    def _completion(self, sequence: Sequence, is_delta: bool) -> CompletionOutput:
        skipped = self._given.get(sequence.index, _NOTHING) if is_delta else _NOTHING
        text = sequence.text.text if sequence.text else ""
        self._given[sequence.index] = _Given(sequence.num_generated, len(text), sequence.finish_reason is not None)
        return CompletionOutput(
            index=sequence.index,
            text=text[skipped.num_characters :],
            token_ids=sequence.token_ids[sequence.num_prompt_tokens + skipped.num_tokens :].tolist(),
            cumulative_logprob=sequence.cumulative_logprob,
            logprobs=None if sequence.logprobs is None else [*sequence.logprobs[skipped.num_tokens :]],
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
            score=sequence.score,
        )

    def _echo(self, task: "Task", outputs: list[CompletionOutput], prompt_part: slice) -> None:
        """Puts a part of the prompt before what was generated."""
        request = task.request
        token_ids = request.prompt_token_ids[prompt_part]
        text = ""
        # The text comes whole, with the last part, since a part may end within a character.
        if request.params.detokenize and prompt_part.stop == len(request.prompt_token_ids):
            if request.prompt is None:
                text = task.vocabulary.decode(list(request.prompt_token_ids), False)
            else:
                text = request.prompt
        for output in outputs:
            output.token_ids[:0] = token_ids
            output.text = text + output.text
            if task.prompt_logprobs is not None and self._echoes_logprobs(task):
                output.logprobs = task.prompt_logprobs[prompt_part] + (output.logprobs or [])
