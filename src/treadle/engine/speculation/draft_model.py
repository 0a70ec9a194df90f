"""Drafts with a smaller model, which has a KV cache of its own.

The draft model draws with the request's own rules and noise, so where its probabilities are close to those of the
engine's model, it draws the same token. One of its steps makes one guess for each sequence, so `propose` runs it
several times, for as long as another round of guesses is worthwhile. A sequence that is copying earlier text gets its
drafts from lookup instead, which is as often right there and takes no time.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter

from treadle.cache.manager import CacheManager
from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.table import BlockCopy
from treadle.config import SpeculativeConfig
from treadle.decoding.rows import ScoredToken
from treadle.engine.batch import Batch, run_model
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.engine.speculation.estimates import AcceptanceRate, DraftingCost
from treadle.engine.speculation.ngram import NgramDrafter
from treadle.executor.infer_engine import InferEngine
from treadle.request import Request
from treadle.sequence import Sequence

# Guesses share an acceptance rate if the draft model gave them a similar probability. There are this many buckets, and
# until something has been learnt, their rates rise evenly between these two.
_NUM_BUCKETS = 8
_LOWEST_PRIOR, _HIGHEST_PRIOR = 0.2, 0.97
# The first estimate for a guess whose probability is not known, since it has not been made yet.
_OVERALL_PRIOR = 0.6
# While nothing is drafted nothing is learnt, so a bad overall rate would last for ever. Each step without guesses moves
# the rate, be it bad or good, back towards its prior, with this share of the weight of an observation.
_IDLE_WEIGHT = 1 / 16
# An answer is expected to go on for as long as it has already, and this many tokens more.
_EXPECTED_EXTRA_TOKENS = 16
# Lookup takes the draft model's place where its first guess has this chance.
_SURE_LOOKUP = 0.8


@dataclass(slots=True)
class _Chain:
    """One sequence's guesses for one step of the engine."""

    candidate: Candidate
    # A copy of the sequence with the guesses appended. Its `cache` is in the draft model's pools.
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


class ModelDrafter:
    """Runs the draft model, and learns how long that takes and how often it is right."""

    def __init__(self, executor: InferEngine, vocab_size: int, config: SpeculativeConfig, max_rows: int) -> None:
        """`max_rows` bounds a step of the draft model."""
        self.executor = executor
        self.max_drafts = config.num_speculative_tokens
        self._lookup = NgramDrafter(config, least_chance=_SURE_LOOKUP)
        self._vocab_size = vocab_size
        self._max_rows = max_rows
        # Of the draft model's steps. The budget has those of the engine's model.
        self._cost = DraftingCost()
        self._overall_rate = AcceptanceRate(_OVERALL_PRIOR)
        rise = (_HIGHEST_PRIOR - _LOWEST_PRIOR) / (_NUM_BUCKETS - 1)
        self._rate_by_bucket = [AcceptanceRate(_LOWEST_PRIOR + rise * bucket) for bucket in range(_NUM_BUCKETS)]
        self.reset()

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        self._learn_from_last_guesses()
        for sequence in self._caches.keys() - {candidate.sequence for candidate in candidates}:
            self._caches.pop(sequence).release()
        self._cost.begin_step(budget.cost)
        drafts = self._lookup.propose(candidates, budget)
        chains = self._start_chains([each for each in candidates if each.sequence not in drafts], budget)
        while chains:
            guessed = sorted(self._run_draft_model(chains, budget), key=lambda chain: -chain.gain)
            # A chain ends with its first guess that the budget refuses.
            chains = guessed[: budget.add_best([chain.gain for chain in guessed])]
            for chain in chains:
                drafts.setdefault(chain.candidate.sequence, []).append(chain.lookahead.token_ids[-1])
            chains = self._chains_to_continue(chains, budget)
        for chain in self._last_chains:
            chain.lookahead.cache.release()
        return drafts

    def note_end(self, request: Request, sequences: list[Sequence]) -> None:
        self._lookup.note_end(request, sequences)

    def reset(self) -> None:
        self._lookup.reset()
        self._cache_manager = CacheManager(self.executor.plan.cache)
        # What the draft model has computed of each sequence. These hold real tokens only, never guesses.
        self._caches: dict[Sequence, SequenceCache] = {}
        # The chains of the latest `propose` that made a guess.
        self._last_chains: list[_Chain] = []

    def close(self) -> None:
        self.executor.close()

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

    def _start_chains(self, candidates: list[Candidate], budget: DraftBudget) -> list[_Chain]:
        """For as many sequences as saves the most time. Those that the draft model has kept up with come first."""
        # In a full batch, this spares the work for each sequence below.
        if not budget.is_worthwhile(self._overall_rate.value):
            return []
        catch_up = {each: seconds for each in candidates if (seconds := self._catch_up_seconds(each)) is not None}
        in_order = sorted(catch_up, key=catch_up.__getitem__)
        count = self._best_count([1.0] * len(in_order), [catch_up[each] for each in in_order], budget)
        return [self._start_chain(each) for each in in_order[:count]]

    def _catch_up_seconds(self, candidate: Candidate) -> float | None:
        """Before it can guess, the draft model has to compute the tokens that it has not seen. None if it cannot guess.

        That can be a whole prompt, so its cost is spread over the steps that the answer is expected to have left.
        """
        request, sequence, max_drafts = candidate
        if sequence not in self._caches:
            self._caches[sequence] = self._cache_manager.new_sequence(sequence.token_ids, request.cache_scope)
        cache = self._caches[sequence]
        length = len(sequence.token_ids)
        if length + max_drafts > self.executor.max_model_len:
            return None
        # A guess comes from computing the last token. If that is computed already, the sequence was drafted for in a
        # step that then had no room for it. It can be drafted for again once it has a new token.
        if cache.num_tokens == length:
            return None
        cache.reuse_prefix(length - 1)
        catch_up_seconds = self._cost.seconds(length - cache.num_tokens) - self._cost.seconds(1)
        num_allowed = request.rules.max_tokens - sequence.num_generated
        num_expected = min(num_allowed, sequence.num_generated + _EXPECTED_EXTRA_TOKENS)
        return catch_up_seconds / num_expected

    def _start_chain(self, candidate: Candidate) -> _Chain:
        lookahead = candidate.sequence.lookahead()
        lookahead.cache = self._caches[candidate.sequence]
        return _Chain(candidate, lookahead)

    def _chains_to_continue(self, chains: list[_Chain], budget: DraftBudget) -> list[_Chain]:
        """The best come first in `chains`."""
        chains = [chain for chain in chains if chain.num_guesses < chain.candidate.max_drafts]
        sure_gains = [chain.chance / chain.expected_tokens for chain in chains]
        return chains[: self._best_count(sure_gains, [0.0] * len(chains), budget)]

    def _best_count(self, sure_gains: list[float], catch_up_seconds: list[float], budget: DraftBudget) -> int:
        """For how many chains, from the first on, one more guess each saves the most time.

        `sure_gains` are what those guesses would gain if the draft model were never wrong.
        """
        savings = [0.0]
        totals = zip(accumulate(sure_gains), accumulate(catch_up_seconds), strict=True)
        for count, (total_sure_gain, total_catch_up) in enumerate(totals, 1):
            gain = self._overall_rate.value * total_sure_gain
            # The draft model has a row for each guess now, and another in the next step for each that was accepted.
            seconds = self._cost.seconds(count + gain) + total_catch_up
            savings.append(budget.seconds_saved(gain, count, seconds))
        return savings.index(max(savings))

    def _run_draft_model(self, chains: list[_Chain], budget: DraftBudget) -> list[_Chain]:
        """One step of it. Returns the chains that got a guess. The others go on catching up in the next `propose`."""
        start_clock = perf_counter()
        batch = Batch(self._vocab_size)
        copies: list[BlockCopy] = []
        extended: list[SequenceCache] = []
        caught_up: list[_Chain] = []
        for chain in chains:
            lookahead = chain.lookahead
            cache = lookahead.cache
            count = min(cache.limit_chunk(lookahead.num_uncomputed), cache.room(), self._max_rows - batch.num_rows)
            if count:
                start = cache.num_tokens
                copies += cache.extend(count)
                batch.add(cache, start)
                extended.append(cache)
            if not lookahead.num_uncomputed:
                batch.logit_rows.draw(batch.num_rows - 1, chain.candidate.request, lookahead, lookahead.index)
                caught_up.append(chain)
        if not extended:
            return []

        rows = run_model(self.executor, copies, batch.build())
        for cache in extended:
            cache.settle()
        guessed = []
        for chain, row in zip(caught_up, rows, strict=True):
            # The request's rules may allow no token at all.
            if row.chosen.id >= 0:
                self._append_guess(chain, row.chosen)
                guessed.append(chain)
        self._cost.observe(batch.num_rows, perf_counter() - start_clock)
        # Catching up was weighed when the chain started, so only a row for each chain counts against this step.
        budget.add_drafting_time(self._cost.seconds(len(chains)))
        return guessed

    def _append_guess(self, chain: _Chain, token: ScoredToken) -> None:
        lookahead = chain.lookahead
        if not chain.num_guesses:
            # Guesses are computed in a fork, which `propose` releases at its end, so there is nothing to roll back.
            lookahead.fork_cache()
            # Only the first guess's mask is ready. Working out further ones here would hold up every request.
            lookahead.guide = None
            self._last_chains.append(chain)
        lookahead.token_ids.append(token.id)
        bucket = min(_NUM_BUCKETS - 1, int(_NUM_BUCKETS * math.exp(token.logprob)))
        chain.buckets.append(bucket)
        chain.chance *= self._rate_by_bucket[bucket].value
        chain.gain = chain.chance / chain.expected_tokens
        chain.expected_tokens += chain.chance
