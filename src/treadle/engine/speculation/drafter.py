"""What the engine asks of a method of speculation."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from treadle.engine.speculation.budget import DraftBudget
from treadle.request import Request
from treadle.sequence import Sequence
from treadle.tasks.task import Task

# For each sequence, the guesses at its next tokens, in order.
Drafts = dict[Sequence, list[int]]
# More sequences than this fill a step by themselves, and a drafter would index or compute the prompt for each.
_MOST_SEQUENCES = 16


class Candidate(NamedTuple):
    """A sequence that may get up to `max_drafts` drafts in the coming step."""

    request: Request
    sequence: Sequence
    max_drafts: int


class Drafter(Protocol):
    """Guesses next tokens. It is never told the outcome, but sees it in the sequences' tokens at its next call."""

    # For one sequence in one step.
    max_drafts: int

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        """Returns the drafts that `budget` took. The scheduler may still drop some, for lack of room.

        It is called before every step, without the engine's lock. Only a step adds tokens to a sequence, so those hold
        still meanwhile.
        """

    def note_end(self, request: Request, sequences: list[Sequence]) -> None:
        """A request has ended with these sequences. It is called under the engine's lock, even during `propose`."""

    def reset(self) -> None:
        """Forgets every sequence, and every request that has ended."""

    def close(self) -> None: ...


def draft_candidates(tasks: Iterable[Task], max_drafts: int) -> list[Candidate]:
    """The sequences that are generating, and have only their latest token to compute."""
    candidates = []
    for task in tasks:
        if not task.takes_drafts or len(task.live) > _MOST_SEQUENCES:
            continue
        for sequence in task.live:
            # The step gives one token without any draft.
            num_useful = task.max_tokens - sequence.num_generated - 1
            if sequence.num_generated and sequence.num_uncomputed == 1 and num_useful > 0:
                candidates.append(Candidate(task.request, sequence, min(max_drafts, num_useful)))
    return candidates
