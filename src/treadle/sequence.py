"""A request as the engine sees it: a group of sequences that share a prompt."""

import copy
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from treadle.cache.table import BlockTable
from treadle.ops import TokenIds
from treadle.outputs import FinishReason, GenerationStatus, PositionLogprobs, RequestMetrics
from treadle.sampling_params import SamplingParams
from treadle.text.stream import TextStream
from treadle.text.thinking import ThinkingBudget

if TYPE_CHECKING:
    from treadle.text.guide import Guide


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam. Its tokens are known; the first `table.num_tokens` of them are also computed."""

    token_ids: TokenIds
    num_prompt_tokens: int
    text: TextStream | None
    # An entry for each generated token, if the request asked for them.
    logprobs: list[PositionLogprobs] | None
    guide: "Guide | None" = None
    table: BlockTable = field(default_factory=BlockTable)
    # Guesses at the next tokens, which the step in flight is checking.
    drafts: list[int] = field(default_factory=list)
    index: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # A beam's sum of log-probabilities after the request's rules, and the diversity penalties it has paid.
    beam_group: int = 0
    beam_logprob: float = 0.0
    beam_handicap: float = 0.0
    score: float | None = None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def fork(self) -> Self:
        """The child starts with no blocks: the cache decides what it shares."""
        child = copy.copy(self)
        child.token_ids, child.table = self.token_ids[:], BlockTable()
        child.text = self.text and self.text.fork()
        child.logprobs = None if self.logprobs is None else self.logprobs.copy()
        return child

    def sketch(self) -> Self:
        """A copy whose tokens can be extended, to see which rules would hold after them."""
        copied = copy.copy(self)
        copied.token_ids = self.token_ids[:]
        return copied

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason, self.guide = reason, stop_reason, None
        # A stop string has cut the text already, and after a failure it is best left alone.
        if self.text and (reason == "length" or not isinstance(stop_reason, str)):
            self.text.finish()


@dataclass(frozen=True, slots=True)
class TokenRules:
    """A request's parameters, resolved against the model's vocabulary and context."""

    max_tokens: int
    # The ids that end a sequence, each with its stop reason, and those that `min_tokens` bans.
    stop_ids: dict[int, int | None]
    premature_ids: list[int]
    bad_words: list[TokenIds]
    allowed_mask: NDArray[np.uint32] | None
    thinking: ThinkingBudget | None
    # How many of the likeliest tokens to report, or None for no log-probabilities at all.
    num_logprobs: int | None
    num_prompt_logprobs: int | None
    noise_seed: int
    # False for the usual request, whose logits need no mask, bias or penalty.
    changes_logits: bool


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """It computes its prompt as one sequence, and forks after it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    rules: TokenRules
    metrics: RequestMetrics
    # Who is served first: (priority, order of arrival).
    rank: tuple[int, int]
    cache_scope: Hashable
    # The unfinished sequences, and those that the caller sees. Beams are seen only at the end.
    live: list[Sequence]
    results: list[Sequence]
    finished_beams: list[Sequence] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    num_cached_tokens: int = 0
    status: GenerationStatus = GenerationStatus.RUNNING
    paused: bool = False

    @property
    def width(self) -> int:
        """The most sequences that it will run at once."""
        return max(self.params.n, self.params.num_beams)

    @property
    def is_scoring_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.prompt_token_ids)

    def reusable_tokens(self, sequence: Sequence) -> int:
        """Cached tokens give no logits, so the last is always computed, and so is any still to be scored."""
        if self.prompt_logprobs is not None and self.is_scoring_prompt:
            return len(self.prompt_logprobs) - 1
        return len(sequence.token_ids) - 1


def token_array(token_ids: list[int]) -> TokenIds:
    return array("i", token_ids)
