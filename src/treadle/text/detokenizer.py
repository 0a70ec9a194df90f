"""Turns tokens into text one at a time, at a cost that does not grow with the length of the text."""

import codecs
import copy
import re
from collections.abc import Sequence, Set
from functools import lru_cache
from typing import Self

from treadle.text.pipelines import CHARACTER_OF_BYTE
from treadle.text.tokenizer import Tokenizer

# What decoding gives for bytes that are not a whole character.
_INCOMPLETE = "\ufffd"
# A character is at most four bytes, and so at most four tokens.
CHARACTER_TOKENS = 4
_MAX_WINDOW = 16
_BYTE_OF_CHARACTER = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}


class Vocabulary:
    """The text and the bytes of each token. All detokenisers of an engine share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.decode = tokenizer.codec.decode
        self._piece_of = tokenizer.codec.id_to_token
        self.special_ids = frozenset(tokenizer.all_special_ids)
        # An ordinary token, which `_text_of` puts in front of the one that it decodes.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.text_of = lru_cache(maxsize=None)(self._text_of)

    def bytes_of(self, token_id: int) -> bytes:
        """The token's bytes, which are exact even if it is only part of a character."""
        text = self.text_of(token_id)
        piece = self._piece_of(token_id) or ""
        if _INCOMPLETE in text:
            # SentencePiece's spelling of a single byte.
            if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(found[1])
            if all(character in _BYTE_OF_CHARACTER for character in piece):
                return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def ends_with_whole_character(self, token_ids: Sequence[int]) -> bool:
        data = b"".join(map(self.bytes_of, token_ids))
        is_final = False
        _, num_decoded = codecs.utf_8_decode(data, "replace", is_final)
        return num_decoded == len(data)

    def _text_of(self, token_id: int) -> str:
        """The token as it reads within a text. Decoded alone, a SentencePiece token would lose its leading space."""
        before = self.decode(self._anchor, skip_special_tokens=False)
        after = self.decode([*self._anchor, token_id], skip_special_tokens=False)
        return str(after.removeprefix(before))


class Detokenizer:
    """One sequence's incremental decoder.

    It decodes a short window of tokens: first some context, whose text was already released, and then the tokens
    whose text was not. The library's DecodeStream can neither be copied for a fork nor flushed at the end.
    """

    __slots__ = ("_num_context", "_num_released", "_skipped", "_vocabulary", "_window")

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special_tokens: bool, kept: Set[int] = frozenset()
    ) -> None:
        """The ids in `kept` are never skipped."""
        self._vocabulary = vocabulary
        skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._skipped = skipped - kept if kept else skipped
        # The first context is the end of the prompt, from the start of a character.
        recent = [token for token in prompt_ids[-_MAX_WINDOW:] if token not in self._skipped]
        context = recent[-CHARACTER_TOKENS:]
        while context and self._decode(context).startswith(_INCOMPLETE):
            del context[0]
        text = self._decode(context)
        # A prompt of ids may end within a character, which the answer then completes.
        if text.endswith(_INCOMPLETE) and not vocabulary.ends_with_whole_character(context):
            text = text.rstrip(_INCOMPLETE)
        # The list is replaced and never changed, so that forks can share it.
        self._window = context
        self._num_context = len(context)
        # How many characters of the window's text are not to be returned again.
        self._num_released = len(text)

    def fork(self) -> Self:
        return copy.copy(self)

    def push(self, token_id: int) -> str:
        """Returns the text that this token settles. Half a character is held back."""
        if token_id in self._skipped:
            return ""
        self._window = [*self._window, token_id]
        text = self._decode(self._window)
        start = self._num_released
        if not text.endswith(_INCOMPLETE):
            if len(text) > start:
                # The tokens that are released now are the next context.
                self._window = self._window[self._num_context :]
                self._num_context = len(self._window)
                self._num_released = len(self._decode(self._window))
            return text[start:]
        if len(self._window) > _MAX_WINDOW:
            # A long run of broken bytes: only its last character can still be completed, so only that is held back.
            self._window = self._window[-CHARACTER_TOKENS:]
            self._num_context = 0
            self._num_released = len(self._decode(self._window)) - 1
            return text[start:-1]
        self._num_released = max(start, len(text.rstrip(_INCOMPLETE)))
        return text[start : self._num_released]

    def flush(self) -> str:
        """Returns what was held back."""
        text = self._decode(self._window)
        rest = text[self._num_released :]
        self._num_released = len(text)
        return rest

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._vocabulary.decode(token_ids, skip_special_tokens=False)
        return text
