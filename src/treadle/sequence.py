"""Sequences, and the groups in which the scheduler serves them."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.token_ids import SequenceIds
from treadle.images.spans import EncodedImages
from treadle.outputs import FinishReason, PositionLogprobs
from treadle.text.stream import TextStream

if TYPE_CHECKING:
    from treadle.text.guide import Guide

# A decoding row reads its whole cache. For this many positions that takes a small model as long as a prompt's token.
_POSITIONS_PER_TOKEN_COST = 512


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam: a prompt and the tokens generated after it.

    All of `token_ids` are known, and the first `cache.num_tokens` of them are also computed.
    """

    token_ids: SequenceIds
    num_prompt_tokens: int
    cache: SequenceCache
    # The generated text, unless the request asked for none.
    text: TextStream | None = None
    # An entry for each generated token, if the request asked for them.
    logprobs: list[PositionLogprobs] | None = None
    guide: "Guide | None" = None
    images: EncodedImages | None = None
    # Guesses at the next tokens, which the step in flight is checking.
    drafts: list[int] = field(default_factory=list)
    # Its place among the request's outputs.
    index: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # A beam's final score, by which the results are ordered.
    score: float | None = None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_uncomputed(self) -> int:
        """It is 1 while the sequence is decoding, since the latest token is known before it is computed."""
        return len(self.token_ids) - self.cache.prefix.num_tokens

    def fork(self) -> Self:
        """A copy that can take other tokens from here on. It needs `fork_cache` too before it can be scheduled."""
        child = self.lookahead()
        child.text = None if self.text is None else self.text.fork()
        child.logprobs = None if self.logprobs is None else self.logprobs.copy()
        return child

    def fork_cache(self) -> None:
        """Gives a copy tables of its own in place of the original's. The two share all that is computed."""
        self.cache = self.cache.fork(self.token_ids)

    def lookahead(self) -> Self:
        """A cheaper copy, in which only `token_ids` may grow. It shows which rules would hold after guessed tokens."""
        scratch = copy.copy(self)
        scratch.token_ids = copy.copy(self.token_ids)
        return scratch

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        """Ends the sequence. Its task then releases the cache."""
        self.finish_reason = reason
        self.stop_reason = stop_reason
        self.guide = None
        # A string is the stop string that has cut the text already or, with "abort", the error that the text may have
        # caused. Otherwise, what the text stream was holding back is released.
        was_cut_or_failed = reason != "length" and isinstance(stop_reason, str)
        if self.text and not was_cut_or_failed:
            self.text.finish()


class PriorityKey(NamedTuple):
    """The order in which requests are served, lowest first. No two are equal."""

    priority: int
    # The scheduler gives it one when it is added.
    ticket: int
    arrival_number: int


class SequenceGroup:
    """All that the scheduler knows of a request. It begins as one sequence, which may fork into several."""

    def __init__(self, first: Sequence, priority_key: PriorityKey, max_sequences: int, max_tokens: int) -> None:
        # The unfinished sequences.
        self.live = [first]
        self.priority_key = priority_key
        # The most sequences that it will run at once, and the most tokens that each will generate.
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        # Requests with the same client share one client's part of the engine.
        self.client: Hashable = object()
        # What its rules add to the cost of each of its rows.
        self.rules_cost = 0
        self.paused = False
        # It cannot take a step just now, but unlike a paused one it keeps its place and its claim to the cache.
        self.is_stalled = False
        # It gets no tokens until the cache on disk has given it what that has.
        self.is_restoring = False
        # Its next token is of an image that is being encoded.
        self.awaits_image = False
        # Its adapter has no slot in the back end.
        self.awaits_adapter = False
        self.was_preempted = False
        # The tokens of its prompt that were found in the prefix cache.
        self.num_cached_tokens = 0

    @property
    def num_uncomputed(self) -> int:
        return sum([sequence.num_uncomputed for sequence in self.live])

    @property
    def is_held_up(self) -> bool:
        return self.is_stalled or self.is_restoring or self.awaits_image or self.awaits_adapter

    @property
    def has_begun(self) -> bool:
        """Whether it holds any token that it has computed itself."""
        return self.live[0].cache.num_tokens > self.num_cached_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether no sequence has more than one token to compute."""
        return all(sequence.num_uncomputed <= 1 for sequence in self.live)

    def num_schedulable(self, sequence: Sequence) -> int:
        """How many of the sequence's uncomputed tokens the next step may have. Some sequence always has one."""
        return sequence.num_uncomputed

    def row_cost(self, sequence: Sequence) -> int:
        """An estimate of what the sequence's next token costs, counted in tokens of a prompt."""
        return 1 + len(sequence.token_ids) // _POSITIONS_PER_TOKEN_COST + self.rules_cost

    def num_skippable(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens may come from the prefix cache.

        A cached token gives no logits, so the last one always has to be computed.
        """
        return len(sequence.token_ids) - 1
