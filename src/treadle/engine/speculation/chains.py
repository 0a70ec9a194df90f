"""What the drafters that run a network have in common: a draft model, and a layer for multi-token prediction.

The network draws with the request's own rules and noise, so where its probabilities are close to those of the engine's
model, it draws the same token. One of its steps makes one guess for each sequence, so `propose` runs it several times,
for as long as another round of guesses is worthwhile. A sequence that is copying earlier text gets its drafts from
lookup instead, which is as often right there and takes no time.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import accumulate

from treadle.config import SpeculativeConfig
from treadle.decoding.rows import RowResult, ScoredToken
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.engine.speculation.estimates import AcceptanceRate, DraftingCost
from treadle.engine.speculation.ngram import NgramDrafter
from treadle.request import Request
from treadle.sequence import Sequence

# Guesses share an acceptance rate if the network gave them a similar probability. There are this many buckets, and
# until something has been learnt, their rates rise evenly between these two.
_NUM_BUCKETS = 8
_LOWEST_PRIOR, _HIGHEST_PRIOR = 0.2, 0.97
# The first estimate for a guess whose probability is not known, since it has not been made yet.
_OVERALL_PRIOR = 0.6
# While nothing is drafted nothing is learnt, so a bad overall rate would last for ever. Each step without guesses moves
# the rate, be it bad or good, back towards its prior, with this share of the weight of an observation.
_IDLE_WEIGHT = 1 / 16
# Lookup takes the network's place where its first guess has this chance.
_SURE_LOOKUP = 0.8


@dataclass(slots=True)
class Chain:
    """One sequence's guesses for one step of the engine."""

    candidate: Candidate
    # A copy of the sequence with the guesses appended.
    lookahead: Sequence
    # The bucket of each guess, and the chance that all of them are right.
    buckets: list[int] = field(default_factory=list)
    chance: float = 1.0
    # The tokens that the step would give with them, and the last one's gain as `budget.py` defines that.
    expected_tokens: float = 1.0
    gain: float = 0.0

    @property
    def num_guesses(self) -> int:
        return len(self.buckets)


class ChainDrafter(ABC):
    """Decides for which sequences to run the network and how often. It learns how often that is right."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self.max_drafts = config.num_speculative_tokens
        self._lookup = NgramDrafter(config, least_chance=_SURE_LOOKUP)
        # Of the network's steps. The budget has those of the engine's model.
        self._cost = DraftingCost()
        self._overall_rate = AcceptanceRate(_OVERALL_PRIOR)
        rise = (_HIGHEST_PRIOR - _LOWEST_PRIOR) / (_NUM_BUCKETS - 1)
        self._rate_by_bucket = [AcceptanceRate(_LOWEST_PRIOR + rise * bucket) for bucket in range(_NUM_BUCKETS)]
        self.reset()

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        self._learn_from_last_guesses()
        self._cost.begin_step(budget.cost)
        drafts = self._lookup.propose(candidates, budget)
        chains = self._start_chains([each for each in candidates if each.sequence not in drafts], budget)
        while chains:
            guessed = sorted(self._guess(chains, budget), key=lambda chain: -chain.gain)
            # A chain ends with its first guess that the budget refuses.
            chains = guessed[: budget.add_best([chain.gain for chain in guessed])]
            for chain in chains:
                drafts.setdefault(chain.candidate.sequence, []).append(chain.lookahead.token_ids[-1])
            chains = self._chains_to_continue(chains, budget)
        return drafts

    def note_end(self, request: Request, sequences: list[Sequence]) -> None:
        self._lookup.note_end(request, sequences)

    def reset(self) -> None:
        self._lookup.reset()
        # The chains of the latest `propose` that made a guess.
        self._last_chains: list[Chain] = []

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _catch_up_seconds(self, candidate: Candidate) -> float | None:
        """What it adds to each step to make the network ready for this sequence. None if it cannot guess."""

    @abstractmethod
    def _guess(self, chains: list[Chain], budget: DraftBudget) -> list[Chain]:
        """Runs and times one step of the network. Returns the chains that got a guess."""

    def _rows_for(self, num_guesses: int, num_accepted: float) -> float:
        """The network's rows that a round of guesses is the cause of."""
        return num_guesses

    def _learn_from_last_guesses(self) -> None:
        """Compares each chain with the tokens that its sequence has got since, up to the first wrong guess."""
        if not self._last_chains:
            self._overall_rate.observe(_OVERALL_PRIOR, _IDLE_WEIGHT)
        for chain in self._last_chains:
            start = len(chain.lookahead.token_ids) - chain.num_guesses
            guessed_ids = chain.lookahead.token_ids[start:]
            actual_ids = chain.candidate.sequence.token_ids[start:]
            for bucket, guessed_id, actual_id in zip(chain.buckets, guessed_ids, actual_ids, strict=False):
                was_right = guessed_id == actual_id
                self._rate_by_bucket[bucket].observe(was_right)
                self._overall_rate.observe(was_right)
                if not was_right:
                    break
        self._last_chains = []

    def _start_chains(self, candidates: list[Candidate], budget: DraftBudget) -> list[Chain]:
        """For as many sequences as saves the most time. Those that the network has kept up with come first."""
        # In a full batch, this spares the work for each sequence below.
        if not budget.is_worthwhile(self._overall_rate.value):
            return []
        catch_up = {each: seconds for each in candidates if (seconds := self._catch_up_seconds(each)) is not None}
        in_order = sorted(catch_up, key=catch_up.__getitem__)
        count = self._best_count([1.0] * len(in_order), [catch_up[each] for each in in_order], budget)
        return [self._start_chain(each) for each in in_order[:count]]

    def _start_chain(self, candidate: Candidate) -> Chain:
        return Chain(candidate, candidate.sequence.lookahead())

    def _chains_to_continue(self, chains: list[Chain], budget: DraftBudget) -> list[Chain]:
        """The best come first in `chains`."""
        chains = [chain for chain in chains if chain.num_guesses < chain.candidate.max_drafts]
        sure_gains = [chain.chance / chain.expected_tokens for chain in chains]
        return chains[: self._best_count(sure_gains, [0.0] * len(chains), budget)]

    def _best_count(self, sure_gains: list[float], catch_up_seconds: list[float], budget: DraftBudget) -> int:
        """For how many chains, from the first on, one more guess each saves the most time.

        `sure_gains` are what those guesses would gain if the network were never wrong.
        """
        savings = [0.0]
        totals = zip(accumulate(sure_gains), accumulate(catch_up_seconds), strict=True)
        for count, (total_sure_gain, total_catch_up) in enumerate(totals, 1):
            gain = self._overall_rate.value * total_sure_gain
            seconds = self._cost.seconds(self._rows_for(count, gain)) + total_catch_up
            savings.append(budget.seconds_saved(gain, count, seconds))
        return savings.index(max(savings))

    def _append_guesses(self, chains: list[Chain], rows: list[RowResult]) -> list[Chain]:
        """Returns the chains that got one. A request's rules may allow no token at all."""
        guessed = []
        for chain, row in zip(chains, rows, strict=True):
            if row.chosen.id >= 0:
                self._append_guess(chain, row.chosen)
                guessed.append(chain)
        return guessed

    def _append_guess(self, chain: Chain, token: ScoredToken) -> None:
        lookahead = chain.lookahead
        if not chain.num_guesses:
            # Only the first guess's mask is ready. Working out further ones here would hold up every request.
            lookahead.guide = None
            self._last_chains.append(chain)
        lookahead.token_ids.append(token.id)
        bucket = min(_NUM_BUCKETS - 1, int(_NUM_BUCKETS * math.exp(token.logprob)))
        chain.buckets.append(bucket)
        chain.chance *= self._rate_by_bucket[bucket].value
        chain.gain = chain.chance / chain.expected_tokens
        chain.expected_tokens += chain.chance
