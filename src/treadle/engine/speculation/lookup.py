"""Lookup: guesses that a sequence will go on as it did after an earlier occurrence of its last tokens.

Tokens are kept as strings, with a character for each. Python searches 20,000 of those in about ten microseconds, so
there is no index to build or to hold.
"""

import codecs
import math
import sys
from typing import NamedTuple

from treadle.cache.token_ids import SequenceIds
from treadle.engine.speculation.estimates import AcceptanceRate
from treadle.ops import TokenIds

# A match of this length is as good a sign as any longer one.
_LONG_MATCH = 32
# So many tokens after a match are kept. A longer copy is then looked up again.
_MOST_FOLLOWING = 1024
# Matches of similar length share an acceptance rate. There are two buckets for each doubling of the length.
_BUCKET_BY_LENGTH = [0] + [int(2 * math.log2(length)) for length in range(1, _LONG_MATCH + 1)]
# Until something has been learnt, the odds of a match are (length / _EVEN_CHANCE_LENGTH) ** _ODDS_POWER.
_EVEN_CHANCE_LENGTH = 3.3
_ODDS_POWER = 1.5
# A guess that is less likely is worth no row.
_LEAST_CHANCE = 0.05


def as_text(token_ids: TokenIds) -> str:
    try:
        return codecs.utf_32_le_decode(token_ids, "surrogatepass")[0]
    # There are fewer characters than this vocabulary has tokens. That can only make a guess wrong.
    except UnicodeDecodeError:
        return "".join([chr(token_id % (sys.maxunicode + 1)) for token_id in token_ids])


class Guess(NamedTuple):
    """A possible draft, with its gain as `budget.py` defines that."""

    token_id: int
    gain: float


class Lookup:
    """Follows one sequence, prompt and answer alike, and keeps the best earlier occurrence of its last tokens.

    It learns how often matches are right from this sequence alone, so no other request's text has a say in its guesses.
    """

    def __init__(self, ngram_sizes: range) -> None:
        self._ngram_sizes = ngram_sizes
        self._text = ""
        # How many of the last tokens stood there too, up to `_LONG_MATCH`, and what came after them.
        self._match_length = 0
        self._following = ""
        self._rate_by_bucket: dict[int, AcceptanceRate] = {}

    def advance(self, token_ids: SequenceIds, earlier_requests: str = "") -> None:
        """Takes in the sequence's new tokens. Of equal matches, one in the sequence itself wins, then the latest."""
        new_text = as_text(token_ids[len(self._text) :])
        self._text += new_text
        self._follow_match(new_text)
        if following := self._find_longer_match(self._text):
            # What follows a match near the end runs into the guesses themselves, so it repeats.
            self._following = following * (_MOST_FOLLOWING // len(following))
        if earlier_requests and (following := self._find_longer_match(earlier_requests)):
            self._following = following

    def guesses(self, count: int) -> list[Guess]:
        guesses = []
        # The chance that all guesses so far are right, and the tokens that a step would give with them.
        chance = expected_tokens = 1.0
        # Each guess that is right makes the match one token longer for the next.
        for match_length, character in enumerate(self._following[:count], self._match_length):
            chance *= self._rate(match_length).value
            if chance < _LEAST_CHANCE:
                break
            guesses.append(Guess(ord(character), chance / expected_tokens))
            expected_tokens += chance
        return guesses

    def _rate(self, match_length: int) -> AcceptanceRate:
        bucket = _BUCKET_BY_LENGTH[min(match_length, _LONG_MATCH)]
        if bucket not in self._rate_by_bucket:
            odds = (match_length / _EVEN_CHANCE_LENGTH) ** _ODDS_POWER
            self._rate_by_bucket[bucket] = AcceptanceRate(odds / (1 + odds))
        return self._rate_by_bucket[bucket]

    def _follow_match(self, new_text: str) -> None:
        """Staying with a match while it is right keeps a copy on course through passages that look alike.

        It is tested by the tokens that really came, so the rates are learnt even from guesses that were never drafted.
        """
        for actual, guessed in zip(new_text, self._following, strict=False):
            self._rate(self._match_length).observe(actual == guessed)
            if actual != guessed:
                self._following = ""
                break
            self._match_length = min(self._match_length + 1, _LONG_MATCH)
        self._following = self._following[len(new_text) :]
        if not self._following:
            self._match_length = 0

    def _find_longer_match(self, source: str) -> str:
        """Returns what follows the match, if it finds one. It passes over `source` once at most, from the end."""
        tail = self._text[-_LONG_MATCH:]
        following = ""
        # A match needs a token after it.
        limit = len(source) - 1
        while (size := max(self._match_length + 1, self._ngram_sizes.start)) in self._ngram_sizes and size <= len(tail):
            start = source.rfind(tail[-size:], 0, limit)
            if start < 0:
                break
            end = start + size
            # The two passages may agree further back than the n-gram.
            while size < min(end, len(tail)) and source[end - 1 - size] == tail[-1 - size]:
                size += 1
            self._match_length = size
            following = source[end : end + _MOST_FOLLOWING]
            limit = end - 1
        return following
