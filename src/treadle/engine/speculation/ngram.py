"""Drafts by lookup. The longer the match, the likelier its next token, so the longer the draft."""

import math
from typing import NamedTuple

from treadle.config import SpeculativeConfig
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.engine.speculation.history import History, key_of
from treadle.engine.speculation.lookup import Guess, Lookup, as_text
from treadle.request import Request
from treadle.sequence import Sequence

# A step looks at the sequences that had drafts in the last one, and at this many others, in turns. With more streams
# than this, only a long copy is worth its rows, and that can wait a few steps.
_NUM_IN_TURN = 8
# Of a request's samples or beams, this many go into the history.
_MOST_REMEMBERED = 4
# Looking takes about this long for each sequence, and as long again to begin. That shows beside a small model's step.
_SECONDS_TO_LOOK = 25e-6
# So after this many steps without a draft of this gain, it leaves out steps until it takes only this share of the time.
_PATIENCE = 16
_GOOD_GAIN = 0.25
_IDLE_SHARE = 0.003
_LONGEST_INTERVAL = 8


class _Followed(NamedTuple):
    lookup: Lookup
    history_key: bytes | None


def _weight_of_gains(first_chances: list[float]) -> float:
    """Running ahead alone ends a batch no sooner, so such gains count half. If the others keep up, they count whole."""
    if len(first_chances) == 1:
        return 1.0
    mean_of_others = (sum(first_chances) - max(first_chances)) / (len(first_chances) - 1)
    return (1 + mean_of_others) / 2


class NgramDrafter:
    """Guessing costs next to nothing here, so the only question is which guesses are worth a row of the step."""

    def __init__(self, config: SpeculativeConfig, least_chance: float = 0.0) -> None:
        """A sequence gets no drafts if its first is less likely than `least_chance`."""
        self.max_drafts = config.num_speculative_tokens
        self._ngram_sizes = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)
        self._least_chance = least_chance
        self._turn = 0
        self._num_fruitless_steps = 0
        self._history = History()
        self._followed: dict[Sequence, _Followed] = {}
        self._last_drafted: set[Sequence] = set()

    def propose(self, candidates: list[Candidate], budget: DraftBudget) -> Drafts:
        self._num_fruitless_steps = self._num_fruitless_steps + 1 if candidates else 0
        if self._is_resting(len(candidates), budget.step_seconds):
            return {}
        self._followed = {sequence: each for sequence, each in self._followed.items() if not sequence.finish_reason}
        by_sequence = {each.sequence: self._guesses(each) for each in self._take_turns(candidates)}
        guesses = [(sequence, guess) for sequence, own in by_sequence.items() for guess in own]
        self._last_drafted = set()
        if not guesses:
            return {}
        # The best guesses of all sequences go first. A sequence's own stay in order, as their gains only fall.
        guesses.sort(key=lambda each: -each[1].gain)
        weight = _weight_of_gains([own[0].gain if own else 0.0 for own in by_sequence.values()])
        drafts: Drafts = {}
        for sequence, guess in guesses[: budget.add_best([weight * guess.gain for _, guess in guesses])]:
            drafts.setdefault(sequence, []).append(guess.token_id)
            if guess.gain >= _GOOD_GAIN:
                self._num_fruitless_steps = 0
        self._last_drafted = set(drafts)
        return drafts

    def note_end(self, request: Request, sequences: list[Sequence]) -> None:
        if key := key_of(request.cache_scope.salt):
            self._history.add(key, [as_text(each.token_ids[:]) for each in sequences[:_MOST_REMEMBERED]])

    def reset(self) -> None:
        self._history = History()
        self._followed = {}
        self._last_drafted = set()

    def close(self) -> None:
        self.reset()

    def _is_resting(self, num_candidates: int, step_seconds: float) -> bool:
        if self._num_fruitless_steps <= _PATIENCE or not step_seconds:
            return False
        seconds = _SECONDS_TO_LOOK * (1 + min(num_candidates, _NUM_IN_TURN))
        interval = min(math.ceil(seconds / (_IDLE_SHARE * step_seconds)), _LONGEST_INTERVAL)
        return self._num_fruitless_steps % interval != 0

    def _take_turns(self, candidates: list[Candidate]) -> list[Candidate]:
        if len(candidates) <= _NUM_IN_TURN:
            return candidates
        self._turn = (self._turn + _NUM_IN_TURN) % len(candidates)
        in_order = candidates[self._turn :] + candidates[: self._turn]
        return in_order[:_NUM_IN_TURN] + [
            each for each in in_order[_NUM_IN_TURN:] if each.sequence in self._last_drafted
        ]

    def _guesses(self, candidate: Candidate) -> list[Guess]:
        request, sequence, max_drafts = candidate
        if sequence not in self._followed:
            self._followed[sequence] = _Followed(Lookup(self._ngram_sizes), key_of(request.cache_scope.salt))
        lookup, history_key = self._followed[sequence]
        lookup.advance(sequence.token_ids, self._history.text(history_key))
        guesses = lookup.guesses(max_drafts)
        return guesses if guesses and guesses[0].gain >= self._least_chance else []
