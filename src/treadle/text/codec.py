"""What turns text into ids and back, beneath a `Tokenizer`."""

import contextlib
import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

import tokenizers

from treadle.text.control_tokens import MARK, MarkedTextEncoder, Markers, control_tokens_among

# From this many ids on, decoding is worth the batch call, which releases the GIL.
_MANY_IDS = 256


class Codec(Protocol):
    """Any thread may use one."""

    @property
    def vocab_size(self) -> int:
        """Added tokens may come after these."""

    @property
    def added_tokens(self) -> Mapping[int, tokenizers.AddedToken]: ...

    @property
    def control_tokens(self) -> Markers: ...

    def encode(self, text: str, add_special_tokens: bool, max_length: int | None) -> list[int]:
        """A control token with `MARK` in it is read as ordinary characters."""

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str: ...

    def token_to_id(self, token: str) -> int | None: ...

    def id_to_token(self, token_id: int) -> str | None: ...

    def get_vocab(self) -> dict[str, int]: ...

    def to_json(self) -> str:
        """As tokenizer.json would have it."""

    def digest(self) -> str:
        """A hash of all that decides the ids and the text."""


class LibraryCodec:
    """Leaves everything to a `tokenizers.Tokenizer`."""

    def __init__(self, backend: tokenizers.Tokenizer, unk_token: str | None) -> None:
        # A prompt is never cut or padded silently.
        backend.no_truncation()
        backend.no_padding()
        _switch_off_word_cache(backend)
        self.backend = backend
        self._unk_token = unk_token

    @cached_property
    def vocab_size(self) -> int:
        if isinstance(self.backend.model, tokenizers.models.WordPiece):
            # A list of pieces may name one twice. The library counts it once, though the later ids stay as they are.
            return int(max(self.backend.get_vocab(with_added_tokens=False).values(), default=-1)) + 1
        return int(self.backend.get_vocab_size(with_added_tokens=False))

    @property
    def added_tokens(self) -> Mapping[int, tokenizers.AddedToken]:
        return dict(self.backend.get_added_tokens_decoder())

    @cached_property
    def control_tokens(self) -> Markers:
        return Markers(control_tokens_among(self.added_tokens.values()))

    @cached_property
    def _marked_text_encoder(self) -> MarkedTextEncoder:
        unknown_id = None if self._unk_token is None else self.token_to_id(self._unk_token)
        return MarkedTextEncoder(self.backend, self.control_tokens, unknown_id)

    def encode(self, text: str, add_special_tokens: bool, max_length: int | None) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall the engine's thread.
        backend = self.backend
        is_marked = MARK in text
        if is_marked:
            encoding = self._marked_text_encoder.encode(text)
        else:
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
        if max_length is not None:
            num_special = backend.num_special_tokens_to_add(is_pair=False) if add_special_tokens else 0
            encoding.truncate(max(0, max_length - num_special))
        encoding = backend.post_process(encoding, add_special_tokens=add_special_tokens)
        return self._marked_text_encoder.original_ids(encoding) if is_marked else list(encoding.ids)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if len(token_ids) < _MANY_IDS:
            return str(self.backend.decode(token_ids, skip_special_tokens))
        (text,) = self.backend.decode_batch([token_ids], skip_special_tokens)
        return str(text)

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self.backend.id_to_token(token_id)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def to_json(self) -> str:
        return str(self.backend.to_str())

    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()


def _switch_off_word_cache(backend: tokenizers.Tokenizer) -> None:
    """The library caches words for each thread and BPE model, and keeps them after the model has gone.

    In a server whose models come and go, the caches would grow without end. Without them, encoding takes less than a
    microsecond longer for each token.
    """
    if isinstance(backend.model, tokenizers.models.BPE):
        # The method is private, so a later release may lack it.
        with contextlib.suppress(AttributeError):
            backend.model._resize_cache(0)  # noqa: SLF001
