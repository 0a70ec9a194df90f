"""Keeps a sequence within a grammar, by llguidance's mask of the tokens that may come next."""

import re
import threading
from array import array
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import Self

import llguidance
import numpy as np
from numpy.typing import NDArray

from treadle.ops import TokenIds
from treadle.text.tokenizer import Tokenizer

_NUM_KEPT_GRAMMARS = 64
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class _Compiled:
    """Whoever needs a matcher first compiles the grammar, without the GIL, and the others wait for that."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, source: str) -> None:
        self._tokenizer, self._source, self._lock = tokenizer, source, threading.Lock()
        self._matcher: llguidance.LLMatcher | None = None

    def new_matcher(self) -> llguidance.LLMatcher:
        with self._lock:
            if self._matcher is None:
                self._matcher = llguidance.LLMatcher(self._tokenizer, self._source, log_level=0, limits=_LIMITS)
                # Some faults show only in a mask.
                self._matcher.compute_bitmask()
            return self._matcher.deep_copy()


class Guide:
    """It follows whichever tokens it is asked about, so neither rejected drafts nor beams need to tell it anything."""

    def __init__(self, compiled: _Compiled, vocab_size: int) -> None:
        self._compiled, self._vocab_size = compiled, vocab_size
        self._matcher: llguidance.LLMatcher | None = None
        self._consumed = array("i")

    def fork(self) -> Self:
        return type(self)(self._compiled, self._vocab_size)

    def mask_after(self, generated: TokenIds) -> NDArray[np.uint32]:
        """It allows nothing if the grammar proves too complex on the way."""
        matcher = self._rewound_for(generated)
        new = generated[len(self._consumed) :]
        # This stops short only at a draft that is sure to be rejected, or at EOS.
        self._consumed += new[: matcher.try_consume_tokens(new.tolist())]
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, -(-self._vocab_size // 32))
        return np.zeros_like(mask) if matcher.is_error() else mask

    def _rewound_for(self, generated: TokenIds) -> llguidance.LLMatcher:
        common = min(len(generated), len(self._consumed))
        if generated[:common] != self._consumed[:common]:
            common = int(np.not_equal(generated[:common], self._consumed[:common]).argmax())
        if (
            self._matcher is None
            or self._matcher.is_error()
            or (common < len(self._consumed) and not self._matcher.rollback(len(self._consumed) - common))
        ):
            self._matcher, common = self._compiled.new_matcher(), 0
        del self._consumed[common:]
        return self._matcher


class GuideMaker:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Iterable[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._tokens = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), len(tokenizer), sorted(eos_ids))
        self._compiled = lru_cache(_NUM_KEPT_GRAMMARS)(lambda source: _Compiled(self._tokens, source))
        self._special = {
            token.content: index
            for index, token in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            if self._tokens.is_special_token(index)
        }

    def spell(self, text: str) -> list[str | int]:
        """As plain runs and the ids of special tokens. Those of every format stand in angle or square brackets."""
        words = [self._special.get(word, word) for word in re.split(r"(<[^<>]+>|\[[^\[\]]+\])", text) if word]
        runs = groupby(words, lambda word: isinstance(word, int))
        return [part for is_special, run in runs for part in (run if is_special else ["".join(map(str, run))])]

    def make(self, source: str) -> Guide:
        """Raises ValueError for a grammar that cannot be enforced."""
        compiled = self._compiled(source)
        if error := compiled.new_matcher().get_error():
            raise ValueError(error)
        return Guide(compiled, self._vocab_size)
