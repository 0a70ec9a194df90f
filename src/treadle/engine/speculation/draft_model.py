"""Drafts with a smaller model. It draws with the request's own rules and noise, so it tends to draw the same."""

import math
import time
from dataclasses import dataclass, field
from typing import cast

from treadle.cache import make_cache
from treadle.cache.table import BlockCopy, BlockTable
from treadle.engine.batch import Batch
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.engine.speculation.economy import Odds, StepCost, Wager
from treadle.executor.infer_engine import InferEngine
from treadle.ops import SampledTokens
from treadle.sequence import Sequence

# A guess's kind is the model's own probability for it, in this many steps.
_NUM_KINDS = 8
# The kind of a guess that is yet to be made.
_UNSEEN, _USUAL_ODDS = -1, 0.6
# While nothing is drafted nothing is learnt, so bad odds fade by this much of an observation in each step.
_FADING = 1 / 16
# An answer is expected to go on for as long as it has, and this many tokens more.
_HORIZON = 16


@dataclass(slots=True)
class _Run:
    """One sequence's drafting for one step."""

    candidate: Candidate
    # The sequence with the guesses so far, and with a table in the draft model's cache.
    sketch: Sequence
    chance: float = 1.0
    kinds: list[int] = field(default_factory=list)


class ModelDrafter:
    def __init__(self, executor: InferEngine, vocab_size: int, most_drafts: int, most_rows: int) -> None:
        self.executor, self.most_drafts = executor, most_drafts
        self._vocab_size, self._most_rows, self._cost = vocab_size, most_rows, StepCost()
        self._odds = Odds(lambda kind: _USUAL_ODDS if kind == _UNSEEN else 0.3 + 0.65 * kind / (_NUM_KINDS - 1))
        self.reset()

    def propose(self, candidates: list[Candidate], wager: Wager) -> Drafts:
        self._learn()
        for sequence in self._tables.keys() - {each.sequence for each in candidates}:
            self._cache.truncate(self._tables.pop(sequence), 0)
        if not wager.pays(self._odds[_UNSEEN]):
            return {}
        runs = [run for each in candidates if (run := self._start(each, wager))]
        drafts: Drafts = {}
        while runs := self._worth_another_guess(runs, wager):
            runs = [run for run in self._guess(runs, wager) if wager.place(run.chance)]
            for run in runs:
                drafts.setdefault(run.candidate.sequence, []).append(run.sketch.token_ids[-1])
        for run in self._untested:
            self._cache.truncate(run.sketch.table, 0)
        return drafts

    def reset(self) -> None:
        self._cache = make_cache(self.executor.cache_config, self.executor.sliding_window)
        self._tables: dict[Sequence, BlockTable] = {}
        self._untested: list[_Run] = []

    def close(self) -> None:
        self.executor.close()

    def _learn(self) -> None:
        if not self._untested:
            self._odds.observe(_UNSEEN, _USUAL_ODDS, _FADING)
        for run in self._untested:
            first = len(run.sketch.token_ids) - len(run.kinds)
            actual = run.candidate.sequence.token_ids[first:]
            for kind, guess, token_id in zip(run.kinds, run.sketch.token_ids[first:], actual, strict=False):
                self._odds.observe(kind, guess == token_id)
                self._odds.observe(_UNSEEN, guess == token_id)
                if guess != token_id:
                    break
        self._untested = []

    def _start(self, candidate: Candidate, wager: Wager) -> _Run | None:
        """The model has to catch up with the sequence first, and the rest of the answer has to repay that."""
        group, sequence, most_drafts = candidate
        length, table = len(sequence.token_ids), self._tables.setdefault(sequence, BlockTable())
        # A table that is level with its sequence was drafted from for a step that then had no room.
        if table.num_tokens == length or length + most_drafts > self.executor.max_model_len:
            return None
        self._cache.reuse_prefix(table, sequence.token_ids, length - 1, group.cache_scope)
        horizon = min(sequence.num_generated + _HORIZON, group.rules.max_tokens - sequence.num_generated)
        catching_up = self._cost(length - table.num_tokens) - self._cost(1)
        if not wager.pays(self._odds[_UNSEEN], seconds=catching_up / horizon):
            return None
        sketch = sequence.sketch()
        sketch.table = table
        return _Run(candidate, sketch)

    def _worth_another_guess(self, runs: list[_Run], wager: Wager) -> list[_Run]:
        odds = self._odds[_UNSEEN]
        runs = [run for run in runs if len(run.kinds) < run.candidate.most_drafts and wager.pays(run.chance * odds)]
        return runs if wager.pays(odds * sum(run.chance for run in runs), len(runs), self._cost(len(runs))) else []

    def _guess(self, runs: list[_Run], wager: Wager) -> list[_Run]:
        """One step of the draft model. Returns the runs that got a token: others may still be catching up."""
        started, cache = time.perf_counter(), self._cache
        batch, computed, guessing = Batch(cache.block_size, self._vocab_size), [], []
        copies: list[BlockCopy] = []
        for run in runs:
            group, sketch, table = run.candidate.group, run.sketch, run.sketch.table
            start, gap = table.num_tokens, len(sketch.token_ids) - table.num_tokens
            if count := min(cache.shorter_chunk(table, gap), cache.room_for(table), self._most_rows - batch.num_rows):
                copies += cache.extend(table, sketch.token_ids, count, group.cache_scope)
                batch.add(table, start, sketch.token_ids[start : start + count])
                computed.append(table)
            if count == gap:
                batch.logit_rows.draw(batch.num_rows - 1, group, sketch, sketch.index)
                guessing.append(run)
        if not computed:
            return []
        self.executor.copy_blocks(copies)
        chosen = cast(SampledTokens, self.executor.forward(batch.build())).chosen.tolist()
        for table in computed:
            cache.settle(table)
        guessed = [
            self._add_guess(run, *token[:2]) for run, token in zip(guessing, chosen, strict=True) if token[0] >= 0
        ]
        self._cost.observe(batch.num_rows, time.perf_counter() - started)
        wager.spend(self._cost(len(runs)))
        return guessed

    def _add_guess(self, run: _Run, token_id: int, logprob: float) -> _Run:
        if not run.kinds:
            # Guesses go into a fork, so that there is nothing to roll back.
            run.sketch.table = self._cache.fork(run.sketch.table)
            self._untested.append(run)
        run.sketch.token_ids.append(token_id)
        run.kinds.append(min(_NUM_KINDS - 1, int(_NUM_KINDS * math.exp(logprob))))
        run.chance *= self._odds[run.kinds[-1]]
        return run
