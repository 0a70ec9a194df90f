"""Turns tokens into text one at a time, at a cost that does not grow with the length of the text."""

import codecs
import copy
import re
from collections.abc import Sequence, Set
from functools import lru_cache
from typing import Self

from treadle.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
# A character is at most four bytes, and so at most four tokens.
_CHARACTER_TOKENS = 4
_MAX_WINDOW = 16
# Byte-level vocabularies spell the bytes that print as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class Vocabulary:
    """What the detokenisers of one engine share."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.decode = tokenizer.backend_tokenizer.decode
        self._piece_of = tokenizer.backend_tokenizer.id_to_token
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.text_of = lru_cache(maxsize=None)(self._text_of)

    def bytes_of(self, token_id: int) -> bytes:
        """These are exact also for a token that is part of a character."""
        text, piece = self.text_of(token_id), self._piece_of(token_id) or ""
        if _INCOMPLETE in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if _INCOMPLETE in text and _BYTE_OF_CHARACTER.keys() >= set(piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def ends_with_whole_character(self, token_ids: Sequence[int]) -> bool:
        data = b"".join(map(self.bytes_of, token_ids))
        return codecs.utf_8_decode(data, "replace", False)[1] == len(data)

    def _text_of(self, token_id: int) -> str:
        """As it reads within a text: alone, SentencePiece would drop its leading space."""
        before, after = self.decode(self._anchor, False), self.decode([*self._anchor, token_id], False)
        return str(after.removeprefix(before))


class Detokenizer:
    """Decodes a short window: some context that was already given out, then the tokens that were not.

    The library's DecodeStream can neither be copied for a fork nor flushed at the end.
    """

    __slots__ = ("_given", "_num_context", "_skipped", "_vocabulary", "_window")

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special_tokens: bool, kept: Set[int] = frozenset()
    ) -> None:
        """The ids in `kept` are never skipped."""
        self._vocabulary = vocabulary
        skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._skipped = skipped - kept if kept else skipped
        tail = [token for token in prompt_ids[-_MAX_WINDOW:] if token not in self._skipped][-_CHARACTER_TOKENS:]
        while tail and self._decode(tail).startswith(_INCOMPLETE):
            del tail[0]
        self._window, self._num_context = tail, len(tail)
        text = self._decode(tail)
        # A prompt of ids may end within a character, which the answer then completes.
        is_cut = text.endswith(_INCOMPLETE) and not vocabulary.ends_with_whole_character(tail)
        self._given = len(text.rstrip(_INCOMPLETE) if is_cut else text)

    def fork(self) -> Self:
        child = copy.copy(self)
        child._window = self._window.copy()
        return child

    def push(self, token_id: int) -> str:
        """Returns the text that this token settles. Half a character is held back."""
        if token_id in self._skipped:
            return ""
        self._window.append(token_id)
        text, given = self._decode(self._window), self._given
        if not text.endswith(_INCOMPLETE):
            if len(text) > given:
                self._restart(self._window[self._num_context :], held=0)
            return text[given:]
        if len(self._window) > _MAX_WINDOW:
            # A long run of broken bytes: only its last character can still be completed.
            self._restart(self._window[-_CHARACTER_TOKENS:], held=1)
            self._num_context = 0
            return text[given:-1]
        self._given = max(given, len(text.rstrip(_INCOMPLETE)))
        return text[given : self._given]

    def flush(self) -> str:
        """Returns what was held back."""
        text = self._decode(self._window)
        rest, self._given = text[self._given :], len(text)
        return rest

    def _restart(self, context: list[int], held: int) -> None:
        self._window, self._num_context = context, len(context)
        self._given = len(self._decode(context)) - held

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._vocabulary.decode(token_ids, False)
        return text
