"""What the engine asks of a method of speculation."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from treadle.cache.evicting import EVICTING
from treadle.engine.speculation.economy import Wager
from treadle.sequence import Sequence, SequenceGroup

Drafts = dict[Sequence, list[int]]


class Candidate(NamedTuple):
    group: SequenceGroup
    sequence: Sequence
    most_drafts: int


class Drafter(Protocol):
    most_drafts: int

    def propose(self, candidates: list[Candidate], wager: Wager) -> Drafts:
        """It is called before every step, without the engine's lock, and places each draft on the wager."""

    def reset(self) -> None:
        """Forgets every sequence."""

    def close(self) -> None: ...


def draft_candidates(groups: Iterable[SequenceGroup], most_drafts: int) -> list[Candidate]:
    """The sequences that are generating and have little or nothing to recompute."""
    return [
        Candidate(group, sequence, count)
        for group in groups
        if group.params.num_beams == 1 and group.cache_scope is not EVICTING
        for sequence in group.live
        if sequence.num_generated
        and len(sequence.token_ids) - sequence.table.num_tokens <= 1 + most_drafts
        and (count := min(most_drafts, group.rules.max_tokens - sequence.num_generated - 1)) > 0
    ]
