"""Drafts by prompt lookup. The longer the match, the likelier its next token, so the longer the draft."""

import heapq
import math

from treadle.config import SpeculativeConfig
from treadle.decoding.lookup import LONG_MATCH, Lookup
from treadle.engine.speculation.drafter import Candidate, Drafts
from treadle.engine.speculation.economy import Odds, Wager
from treadle.sequence import Sequence


def _kind(match: int) -> int:
    """Two kinds for each doubling."""
    return int(2 * math.log2(min(match, LONG_MATCH)))


class NgramDrafter:
    def __init__(self, config: SpeculativeConfig) -> None:
        self.most_drafts = config.num_speculative_tokens
        self._sizes = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)
        self._odds = Odds(lambda kind: 1 / (1 + 3 * 2 ** (-kind / 2)))
        self._lookups: dict[Sequence, Lookup] = {}

    def propose(self, candidates: list[Candidate], wager: Wager) -> Drafts:
        self._lookups = {sequence: each for sequence, each in self._lookups.items() if not sequence.finish_reason}
        # In a step that is full, even indexing would be wasted.
        if not wager.pays(1.0):
            return {}
        offers = [self._offers(index, candidate) for index, candidate in enumerate(candidates)]
        drafts: Drafts = {}
        for chance, index, token_id in heapq.merge(*offers, key=lambda offer: -offer[0]):
            if not wager.place(chance):
                break
            drafts.setdefault(candidates[index].sequence, []).append(token_id)
        return drafts

    def reset(self) -> None:
        self._lookups = {}

    def close(self) -> None:
        self.reset()

    def _offers(self, index: int, candidate: Candidate) -> list[tuple[float, int, int]]:
        """The next tokens, each with the chance that it and all before it are right."""
        _, sequence, most_drafts = candidate
        lookup = self._lookups[sequence] = self._lookups.get(sequence) or Lookup(self._sizes)
        # Every guess is tested by what came next, so the odds are learnt even while nothing is drafted.
        for match, is_right in lookup.advance(sequence.token_ids):
            self._odds.observe(_kind(match), is_right)
        guesses = sequence.token_ids[lookup.source : lookup.source + most_drafts] if lookup.match else ()
        chance = 1.0
        return [
            (chance := chance * self._odds[_kind(match)], index, token_id)
            for match, token_id in enumerate(guesses, lookup.match)
        ]
