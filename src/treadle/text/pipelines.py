"""The steps before and after merging, as tokenizer.json describes them, for vocabularies that do not come with any."""

from typing import Any

# SentencePiece's spelling of a space.
_SPACE = "\u2581"
# Byte-level vocabularies spell the bytes that print as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
CHARACTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE}
CHARACTER_OF_BYTE |= {byte: chr(0x100 + index) for index, byte in enumerate(_UNPRINTABLE)}

# The pieces of the patterns that split a text into words.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# The one space or sign that a word may begin with.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_PLAIN_WORD = (_CONTRACTION, _LEAD + r"\p{L}+")


def _splitter(
    words: tuple[str, ...], *, max_digits: int, after_signs: str = "", letters: str = r"\p{L}"
) -> list[dict[str, Any]]:
    """Splits into words, short runs of digits, runs of signs and white space. `after_signs` may end a run of signs."""
    digits = rf"\p{{N}}{{1,{max_digits}}}"
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*"
    white_space = r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return splitting_by("|".join((*words, digits, signs, white_space)))


def splitting_by(pattern: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(splits_as_gpt2=False)]


def _byte_level(*, splits_as_gpt2: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": splits_as_gpt2}


_LLAMA3_SPLITTER = _splitter(_PLAIN_WORD, max_digits=3)
_QWEN2_SPLITTER = _splitter(_PLAIN_WORD, max_digits=1)
_TEKKEN_SPLITTER = _splitter(_CASED_WORD, max_digits=1, after_signs="/")
# A GGUF file does not hold its pre-tokenizer, which splits text before merging. It has only one of these names.
PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(splits_as_gpt2=True)],
    "roberta-bpe": [_byte_level(splits_as_gpt2=True)],
    "modern-bert": [_byte_level(splits_as_gpt2=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(splits_as_gpt2=True)],
    "llama-bpe": _LLAMA3_SPLITTER,
    "llama3": _LLAMA3_SPLITTER,
    "llama-v3": _LLAMA3_SPLITTER,
    "smaug-bpe": _LLAMA3_SPLITTER,
    "dbrx": _LLAMA3_SPLITTER,
    "falcon3": _LLAMA3_SPLITTER,
    "lfm2": _LLAMA3_SPLITTER,
    "qwen2": _QWEN2_SPLITTER,
    "deepseek-r1-qwen": _QWEN2_SPLITTER,
    "qwen35": _splitter((_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+"), max_digits=1, letters=r"\p{L}\p{M}"),
    "gpt-4o": _splitter(tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORD), max_digits=3, after_signs="/"),
    "tekken": _TEKKEN_SPLITTER,
    # The converter gives this name to some files of Tekken's vocabulary.
    "pixtral": _TEKKEN_SPLITTER,
}


def byte_level_pipeline(pre_tokenizers: list[dict[str, Any]], composes_accents: bool = False) -> dict[str, Any]:
    return {
        "normalizer": {"type": "NFC"} if composes_accents else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "decoder": _byte_level(splits_as_gpt2=True),
    }


def sentence_piece_pipeline(adds_space: bool) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
