"""Prompt lookup: guesses that a sequence will go on as it did after an earlier occurrence of its last tokens."""

from treadle.ops import TokenIds

# A match that is this long says all that a longer one would.
LONG_MATCH = 32


class Lookup:
    """Of one sequence. Its last `match` tokens also stand just before the position `source`."""

    def __init__(self, sizes: range) -> None:
        self.source = self.match = 0
        self._sizes, self._num_seen = sizes, 0
        # For each run of tokens of those sizes, where its latest occurrence ends.
        self._ends: dict[bytes, int] = {}

    def advance(self, token_ids: TokenIds) -> list[tuple[int, bool]]:
        """Takes in the new tokens. Returns the guesses that they have tested, as (match, whether it was right)."""
        outcomes = []
        # Staying with a source while it is right keeps a copy on course through passages that look alike.
        for token_id in token_ids[self._num_seen :]:
            if not self.match:
                break
            is_right = token_ids[self.source] == token_id
            outcomes.append((self.match, is_right))
            self.source, self.match = self.source + 1, self.match + 1 if is_right else 0
        for size in self._sizes:
            ends = range(max(size, self._num_seen), len(token_ids))
            self._ends.update((token_ids[end - size : end].tobytes(), end) for end in ends)
        self._num_seen = len(token_ids)
        self._find_a_longer_match(token_ids)
        return outcomes

    def _find_a_longer_match(self, token_ids: TokenIds) -> None:
        for size in reversed(self._sizes):
            if self.match < size < len(token_ids) and (end := self._ends.get(token_ids[-size:].tobytes())):
                self.source, self.match = end, size
                while (
                    self.match < min(end, LONG_MATCH) and token_ids[end - 1 - self.match] == token_ids[-1 - self.match]
                ):
                    self.match += 1
                return
