"""The text of earlier requests, which lookup draws on. How fast an answer comes shows what lookup found, so a request
sees only those that had its own `cache_salt`, and one without a salt sees none.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

# Each salt has a bound of its own, and salts are dropped whole. So what a salt still holds does not depend on what the
# others sent, or on how much, but only on how many there were.
MOST_SALTS = 32
MOST_TOKENS = 1 << 16
# Texts are cut into passages of this many tokens from their start, so a prompt that is sent again takes no more room.
_PASSAGE_TOKENS = 256
_MOST_PASSAGES = 1024


def key_of(salt: str | None) -> bytes | None:
    """A salt may be of any length, so only its digest is kept."""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else None


class _Texts:
    """What was sent and answered under one salt, with the latest last."""

    def __init__(self) -> None:
        self.joined = ""
        # An ordered set.
        self._passages: OrderedDict[str, None] = OrderedDict()

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            for start in range(0, len(text), _PASSAGE_TOKENS):
                passage = text[start : start + _PASSAGE_TOKENS]
                self._passages[passage] = None
                self._passages.move_to_end(passage)
        num_tokens = sum(map(len, self._passages))
        while num_tokens > MOST_TOKENS or len(self._passages) > _MOST_PASSAGES:
            num_tokens -= len(self._passages.popitem(last=False)[0])
        self.joined = "".join(self._passages)


class History:
    """Texts have a character for each token. One thread may read while another adds."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[bytes, _Texts] = OrderedDict()

    def add(self, key: bytes, texts: Iterable[str]) -> None:
        self._by_key.setdefault(key, _Texts()).add(texts)
        self._by_key.move_to_end(key)
        if len(self._by_key) > MOST_SALTS:
            self._by_key.popitem(last=False)

    def text(self, key: bytes | None) -> str:
        texts = self._by_key.get(key) if key else None
        return texts.joined if texts else ""
