"""Rebuilds the tokenizers of encoders from a GGUF file: WordPiece, Unigram, and the frames around their texts.

An encoder is lost without its frame, so it gets one whatever the file says. Ollama's converter says no by default.
"""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from treadle.checkpoint.gguf.strings import Strings
from treadle.text.charsmap import is_sound_charsmap
from treadle.text.gguf_vocabulary import (
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    id_of_role,
    read_flag,
    read_numbers,
    read_strings,
    unusable,
)

Metadata = Mapping[str, Any]

_SPACE = "\u2581"
_MASKS = ("<mask>", "[MASK]")
_BRACKETED = re.compile(r"\[.+\]")


def word_piece(metadata: Metadata, stored: Strings, kinds: NDArray[Any]) -> Tokenizer:
    tokens = list(map(_word_piece_spelling, stored, kinds.tolist()))
    ids = {token: index for index, token in enumerate(tokens)}
    unknown = tokens[_special_id(metadata, tokens, "[UNK]", "unknown")]
    backend = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    # Early files and Ollama's lack these keys. Only a cased vocabulary has a capital.
    lowers_case = read_flag(metadata, "normalizer.lowercase", "A" not in ids)
    strips_accents = read_flag(metadata, "normalizer.strip_accents", lowers_case)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowers_case, strip_accents=strips_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    has_types = metadata.get("tokenizer.ggml.token_type_count") != 1
    return _finished(backend, tokens, kinds, _bert_frame(metadata, tokens, second_type=int(has_types)))


def _word_piece_spelling(token: str, kind: int) -> str:
    """A file marks the pieces that start a word, where the original marks the others."""
    if token.startswith(_SPACE) and token != _SPACE:
        return token[1:]
    # Early files and Ollama's leave all that is in brackets as it was.
    return token if kind != NORMAL or _BRACKETED.fullmatch(token) else f"##{token}"


def unigram(metadata: Metadata, stored: Strings, kinds: NDArray[Any]) -> Tokenizer:
    """XLM-R's, with the steps that transformers gives it. `stored` is without padding."""
    tokens = list(stored)
    scores = read_numbers(metadata, "scores", np.floating)[: len(tokens)]
    if not np.isfinite(scores).all():
        raise unusable("scores")
    pieces = list(zip(tokens, scores.tolist(), strict=True))
    backend = Tokenizer(models.Unigram(pieces, _special_id(metadata, tokens, "<unk>", "unknown")))
    if charsmap := _charsmap(metadata):
        backend.normalizer = normalizers.Precompiled(charsmap)
    scheme = "always" if read_flag(metadata, "add_space_prefix", True) else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    _finished(backend, tokens, kinds, _roberta_frame(metadata, tokens))
    # SentencePiece's model lacks the mask, so the converter pads the vocabulary in its place.
    if len(read_strings(metadata, "tokens")) > len(tokens):
        backend.add_special_tokens(["<mask>"])
    return backend


def _charsmap(metadata: Metadata) -> bytes:
    stored = metadata.get("tokenizer.ggml.precompiled_charsmap", [])
    try:
        # Some of Ollama's files have it in base64, as a string for each character.
        is_text = bool(stored) and isinstance(stored[0], str)
        table = base64.b64decode("".join(stored)) if is_text else bytes(value & 0xFF for value in stored)
    except (TypeError, ValueError):
        raise unusable("precompiled_charsmap") from None
    if table and not is_sound_charsmap(table):
        raise unusable("precompiled_charsmap")
    return table


def framed_byte_level(backend: Tokenizer, metadata: Metadata, stored: Strings, kinds: NDArray[Any]) -> Tokenizer:
    """RoBERTa's or ModernBERT's, from one that is complete but for the frame and its added tokens' flags."""
    tokens = list(stored)
    is_roberta = metadata.get("general.architecture") == "bert"
    frame = _roberta_frame(metadata, tokens) if is_roberta else _bert_frame(metadata, tokens, second_type=0)
    return _finished(backend, tokens, kinds, frame)


def _finished(backend: Tokenizer, tokens: list[str], kinds: NDArray[Any], frame: processors.PostProcessor) -> Tokenizer:
    """Adds the frame and the tokens that are matched whole. A mask takes the space before it, as a word does."""
    added = []
    for index in np.flatnonzero((kinds >= UNKNOWN) & (kinds <= USER_DEFINED)).tolist():
        token, is_special = tokens[index], bool(kinds[index] != USER_DEFINED)
        added.append(AddedToken(token, lstrip=token in _MASKS, normalized=not is_special, special=is_special))
    backend.add_tokens(added)
    backend.post_processor = frame
    return backend


def _bert_frame(metadata: Metadata, tokens: Sequence[str], second_type: int) -> processors.PostProcessor:
    ends = (
        _special_id(metadata, tokens, "[CLS]", "cls", "bos"),
        _special_id(metadata, tokens, "[SEP]", "seperator", "eos"),
    )
    return _frame(tokens, *ends, pair=f"open $A close $B:{second_type} close:{second_type}")


def _roberta_frame(metadata: Metadata, tokens: Sequence[str]) -> processors.PostProcessor:
    ends = _special_id(metadata, tokens, "<s>", "bos", "cls"), _special_id(metadata, tokens, "</s>", "eos", "seperator")
    return _frame(tokens, *ends, pair="open $A close close $B:0 close")


def _frame(tokens: Sequence[str], opening: int, closing: int, pair: str) -> processors.PostProcessor:
    ends = {"open": opening, "close": closing}
    special_tokens = [{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ends.items()]
    return processors.TemplateProcessing(single="open $A close", pair=pair, special_tokens=special_tokens)


def _special_id(metadata: Metadata, tokens: Sequence[str], usual: str, *roles: str) -> int:
    """The usual name wins, since early files take BOS and EOS from config.json, where they may mean nothing."""
    if usual in tokens:
        return tokens.index(usual)
    for role in roles:
        for index in id_of_role(metadata, role, tokens):
            return index
    raise unusable(f"{roles[0]}_token_id")
