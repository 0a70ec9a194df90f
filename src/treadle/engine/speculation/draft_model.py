"""Drafts with a smaller model, which has a KV cache of its own."""

from time import perf_counter

from treadle.cache.manager import CacheManager
from treadle.cache.sequence_cache import SequenceCache
from treadle.cache.table import BlockCopy
from treadle.config import SpeculativeConfig
from treadle.decoding.rows import ScoredToken
from treadle.engine.batch import Batch, run_model
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.chains import Chain, ChainDrafter
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.executor.infer_engine import InferEngine
from treadle.sequence import Sequence

# An answer is expected to go on for as long as it has already, and this many tokens more.
_EXPECTED_EXTRA_TOKENS = 16


class ModelDrafter(ChainDrafter):
    """Runs the draft model, and keeps the accounts of its cache."""

    def __init__(self, executor: InferEngine, vocab_size: int, config: SpeculativeConfig, max_rows: int) -> None:
        """`max_rows` bounds a step of the draft model."""
        self.executor = executor
        self._vocab_size = vocab_size
        self._max_rows = max_rows
        super().__init__(config)

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        for sequence in self._caches.keys() - {candidate.sequence for candidate in candidates}:
            self._caches.pop(sequence).release()
        drafts = super().propose(candidates, budget)
        for chain in self._last_chains:
            chain.lookahead.cache.release()
        return drafts

    def reset(self) -> None:
        super().reset()
        self._cache_manager = CacheManager(self.executor.plan.cache)
        # What the draft model has computed of each sequence. These hold real tokens only, never guesses.
        self._caches: dict[Sequence, SequenceCache] = {}

    def close(self) -> None:
        self.executor.close()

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

    def _start_chain(self, candidate: Candidate) -> Chain:
        chain = super()._start_chain(candidate)
        chain.lookahead.cache = self._caches[candidate.sequence]
        return chain

    def _rows_for(self, num_guesses: int, num_accepted: float) -> float:
        """A row for each guess now, and another in the next step for each that was accepted."""
        return num_guesses + num_accepted

    def _guess(self, chains: list[Chain], budget: DraftBudget) -> list[Chain]:
        """Chains that have not caught up by the end of this step go on with that in the next `propose`."""
        start_clock = perf_counter()
        batch = Batch(self._vocab_size)
        copies: list[BlockCopy] = []
        extended: list[SequenceCache] = []
        caught_up: list[Chain] = []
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
        guessed = self._append_guesses(caught_up, rows)
        self._cost.observe(batch.num_rows, perf_counter() - start_clock)
        # Catching up was weighed when the chain started, so only a row for each chain counts against this step.
        budget.add_drafting_time(self._cost.seconds(len(chains)))
        return guessed

    def _append_guess(self, chain: Chain, token: ScoredToken) -> None:
        if not chain.num_guesses:
            # Guesses are computed in a fork, which `propose` releases at its end, so there is nothing to roll back.
            chain.lookahead.fork_cache()
        super()._append_guess(chain, token)
