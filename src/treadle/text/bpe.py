"""A codec for a vocabulary that comes as plain tables, as in GGUF and tekken.json.

`tokenizers` needs a second to take in a large one. So it only cuts a text into words, and the native core merges.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from treadle.backends.cpu import _native
from treadle.checkpoint.gguf.strings import Strings
from treadle.ops import Floats
from treadle.text.control_tokens import MARK, MarkedTextEncoder, Markers, control_tokens_among

# Knows no piece, and so gives each word back whole, under the id 0.
_WORD_MODEL = {"type": "Unigram", "unk_id": 0, "vocab": [["\U0010ffff" * 2, 0.0]]}
# In place of an id, for a word that is yet to be merged.
_WORD = -1
# Bounds the search for merges in a vocabulary with absurdly long pieces.
_MAX_PIECE_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class BpeTables:
    """A tokenizer, but for its roles and templates."""

    tokens: Strings
    # In their order. Each is two tokens with a space between them.
    merges: Strings = field(default_factory=lambda: Strings.of(()))
    # In place of merges: the neighbours that spell the token with the highest score merge. NaN means never.
    scores: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    byte_fallback: bool = False
    # Whether a word that is in the vocabulary becomes that token, whatever the merges would make of it.
    takes_whole_words: bool = False
    # The normalizer, pre-tokenizer and decoder, as tokenizer.json has them.
    pipeline: Mapping[str, Any]
    # The tokens that are matched whole.
    added_tokens: list[tokenizers.AddedToken]
    # What is put around a text, such as BOS.
    ids_before: tuple[int, ...] = ()
    ids_after: tuple[int, ...] = ()


class BpeCodec:
    """Raises ValueError for tables that contradict each other."""

    def __init__(self, tables: BpeTables) -> None:
        self._tables = tables
        self._bpe = _native.Bpe(
            tables.tokens.data, tables.merges.data, tables.scores, tables.byte_fallback, tables.takes_whole_words
        )
        self.vocab_size = len(tables.tokens)
        self._splitter = tokenizers.Tokenizer.from_str(json.dumps({**tables.pipeline, "model": _WORD_MODEL}))
        self._splitter.add_tokens(tables.added_tokens)
        self._decoder = self._splitter.decoder
        splitters_own = self._splitter.get_added_tokens_decoder()
        # From the splitter's ids to the vocabulary's.
        self._ids = {0: _WORD} | {index: self._bpe.id_of(token.content) for index, token in splitters_own.items()}
        self.added_tokens = {self._ids[index]: token for index, token in splitters_own.items()}
        if _WORD in self.added_tokens:
            raise ValueError("a special token is not valid UTF-8")
        self._special_ids = {index for index, token in self.added_tokens.items() if token.special}

    def __reduce__(self) -> tuple[Any, ...]:
        return BpeCodec, (self._tables,)

    @cached_property
    def control_tokens(self) -> Markers:
        return Markers(control_tokens_among(self.added_tokens.values()))

    @cached_property
    def _marked_text_encoder(self) -> MarkedTextEncoder:
        return MarkedTextEncoder(self._splitter, self.control_tokens, unknown_id=None)

    def encode(self, text: str, add_special_tokens: bool, max_length: int | None) -> list[int]:
        if MARK in text:
            token_ids = self._encode_marked(text)
        else:
            # Both calls release the GIL, so a long prompt does not stall the engine's thread.
            (words,) = self._splitter.encode_batch([text])
            token_ids = self._bpe.encode(words.tokens, list(map(self._ids.__getitem__, words.ids)))
        before, after = (self._tables.ids_before, self._tables.ids_after) if add_special_tokens else ((), ())
        if max_length is not None:
            del token_ids[max(0, max_length - len(before) - len(after)) :]
        return [*before, *token_ids, *after]

    def _encode_marked(self, text: str) -> list[int]:
        words = self._marked_text_encoder.encode(text, keeps_tokens=True)
        token_ids = []
        for word, index in zip(words.tokens, self._marked_text_encoder.original_ids(words), strict=True):
            if self._ids[index] != _WORD:
                token_ids.append(self._ids[index])
                continue
            for token_id in self._bpe.encode([word], [_WORD]):
                added = self.added_tokens.get(token_id)
                # A vocabulary's own merges may arrive at a control token, which then has to be spelt out.
                if added and added.content in self.control_tokens.texts:
                    token_ids += self._bpe.encode(list(added.content), [_WORD] * len(added.content))
                else:
                    token_ids.append(token_id)
        return token_ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        skipped = self._special_ids if skip_special_tokens else ()
        tokens, size = self._tables.tokens, self.vocab_size
        return str(
            self._decoder.decode([tokens[each] for each in token_ids if 0 <= each < size and each not in skipped])
        )

    def token_to_id(self, token: str) -> int | None:
        token_id = self._bpe.id_of(token)
        return None if token_id < 0 else token_id

    def id_to_token(self, token_id: int) -> str | None:
        return self._tables.tokens[token_id] if 0 <= token_id < self.vocab_size else None

    def get_vocab(self) -> dict[str, int]:
        vocabulary: dict[str, int] = {}
        for index, token in enumerate(self._tables.tokens):
            # A token that comes twice gets another spelling, so that its id still exists.
            spelling = f"{token}[{index}]" if token in vocabulary else token
            vocabulary[spelling] = index
        return vocabulary

    def to_json(self) -> str:
        tables = self._tables
        description = json.loads(self._splitter.to_str())
        for token in description["added_tokens"]:
            token["id"] = self._ids[token["id"]]
        description["post_processor"] = _post_processor(tables)
        description["model"] = {
            "type": "BPE",
            "byte_fallback": tables.byte_fallback,
            "ignore_merges": tables.takes_whole_words,
            "vocab": self.get_vocab(),
            "merges": _merges_by_score(tables) if len(tables.scores) else list(tables.merges),
        }
        return json.dumps(description)

    def digest(self) -> str:
        tables = self._tables
        settings = [tables.byte_fallback, tables.takes_whole_words, tables.ids_before, tables.ids_after]
        digest = hashlib.sha256(json.dumps([self._splitter.to_str(), len(tables.tokens), settings]).encode())
        for table in (tables.tokens.data, tables.merges.data, tables.scores.tobytes()):
            digest.update(table)
        return digest.hexdigest()


def _merges_by_score(tables: BpeTables) -> list[str]:
    """Every way to make each token of two others, in the order of the scores."""
    scored = zip(tables.tokens, tables.scores.tolist(), strict=True)
    pieces = {token: score for token, score in scored if not math.isnan(score) and " " not in token}
    # The best score comes first and, since sorting is stable, among equal scores the longest piece.
    by_length = sorted(pieces, key=len, reverse=True)
    by_score = sorted(by_length, key=pieces.__getitem__, reverse=True)
    merges = []
    for piece in by_score:
        for cut in range(min(len(piece), _MAX_PIECE_LENGTH) - 1, 0, -1):
            left = piece[:cut]
            if left in pieces and piece[cut:] in pieces:
                merges.append(f"{left} {piece[cut:]}")
    return merges


def _post_processor(tables: BpeTables) -> dict[str, Any]:
    around = {"before": tables.ids_before, "after": tables.ids_after}
    before, after = ({"SpecialToken": {"id": name, "type_id": 0}} for name in around)
    first, second = ({"Sequence": {"id": name, "type_id": index}} for index, name in enumerate("AB"))
    return {
        "type": "TemplateProcessing",
        "single": [before, first, after],
        "pair": [first, second],
        "special_tokens": {
            name: {"id": name, "ids": ids, "tokens": [tables.tokens[each] for each in ids]}
            for name, ids in around.items()
        },
    }
