"""Builds a tokenizer from a GGUF file's vocabulary."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from treadle.errors import CheckpointError
from treadle.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\u2581"
_TEMPLATE_KEY = "tokenizer.chat_template"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_PLAIN_WORD = _CONTRACTION, _LEAD + r"\p{L}+"


def _splitter(
    words: tuple[str, ...], digits: int, after_signs: str = "", letters: str = r"\p{L}"
) -> list[dict[str, Any]]:
    others = rf"\p{{N}}{{1,{digits}}}", rf" ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = {"Regex": "|".join((*words, *others))}
    return [{"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}, _byte_level(False)]


def _byte_level(splits_as_gpt2: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": splits_as_gpt2}


# A file only names the way in which text is split before merging.
_PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(True)],
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "falcon3", "lfm2"), _splitter(_PLAIN_WORD, 3)
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _splitter(_PLAIN_WORD, 1)),
    "qwen35": _splitter((_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+"), 1, letters=r"\p{L}\p{M}"),
    "gpt-4o": _splitter(tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORD), 3, "/"),
    "tekken": _splitter(_CASED_WORD, 1, "/"),
}
# These start with BOS unless the file says otherwise, and they and some others take a word that is a token whole.
_STARTS_WITH_BOS = {"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken"}
_TAKES_WHOLE_WORDS = _STARTS_WITH_BOS | {"smaug-bpe", "gpt-4o"}


def _column(metadata: Mapping[str, Any], key: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{key}")
    if not isinstance(values, list) or (values and type(values[0]) is not kind) or length not in (None, len(values)):
        raise CheckpointError(f"the GGUF file has no usable tokenizer.ggml.{key}")
    return values


def _listed_merges(metadata: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in _column(metadata, "merges", str)]


def _byte_pairs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    name = str(metadata.get("tokenizer.ggml.pre"))[:99]
    if name not in _PRE_TOKENIZERS:
        raise CheckpointError(
            f"the GGUF pre-tokenizer {name!r} is not supported; these are: {', '.join(_PRE_TOKENIZERS)}."
            " The argument `tokenizer` can name the original model"
        )
    return {
        "model": {
            "merges": _listed_merges(metadata),
            "ignore_merges": name in _TAKES_WHOLE_WORDS,
        },
        "normalizer": {"type": "NFC"} if "qwen" in name else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[name]},
        "decoder": _byte_level(True),
    }


def _merges_by_score(metadata: Mapping[str, Any], tokens: list[str], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece: BPE, with its merges in that order."""
    scores = _column(metadata, "scores", float)
    pieces = {token: score for token, kind, score in zip(tokens, kinds, scores, strict=False) if kind == _NORMAL}
    ranked = sorted(sorted(pieces, key=len, reverse=True), key=pieces.__getitem__, reverse=True)
    return [
        (left, right)
        for piece in ranked
        for cut in range(min(len(piece), 64) - 1, 0, -1)
        if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
    ]


def _sentence_pieces(metadata: Mapping[str, Any], tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    is_gemma4 = metadata["tokenizer.ggml.model"] == "gemma4"
    merges = _listed_merges(metadata) if is_gemma4 else _merges_by_score(metadata, tokens, kinds)
    has_prefix = bool(metadata.get("tokenizer.ggml.add_space_prefix", not is_gemma4))
    normalizers = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    respace = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    return {
        "model": {"merges": merges, "byte_fallback": True},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*normalizers, {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}],
        },
        "decoder": {"type": "Sequence", "decoders": [respace, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]},
    }


def _added_tokens(tokens: list[str], kinds: list[int], eats_spaces: bool) -> list[tokenizers.AddedToken]:
    return [
        tokenizers.AddedToken(
            token,
            rstrip=eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>"),
            normalized=False,
            special=kind != _USER_DEFINED,
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    family, tokens = metadata.get("tokenizer.ggml.model"), _column(metadata, "tokens", str)
    if family not in ("gemma4", "gpt2", "llama"):
        raise CheckpointError(
            f"the GGUF tokenizer {str(family)[:99]!r} is not supported; these are: gemma4, gpt2, llama"
        )
    kinds = _column(metadata, "token_type", int, len(tokens))
    # The converter pads the vocabulary to the size of the head, and padding must never be sampled.
    tokens = tokens[: next((index + 1 for index in reversed(range(len(kinds))) if kinds[index] != _UNUSED), 0)]
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):
        vocabulary[f"{token}[{index}]" if token in vocabulary else token] = index
    description = _byte_pairs(metadata) if family == "gpt2" else _sentence_pieces(metadata, tokens, kinds)
    # The library takes the large tables several times faster as objects than as JSON.
    model, description["model"] = description["model"], {"type": "BPE", "vocab": {}, "merges": []}
    is_phi = family == "llama" and metadata.get("general.architecture") == "phi3"

    roles = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
    ids = {role: metadata.get(f"tokenizer.ggml.{key}_token_id") for role, key in roles.items()}
    special = {role: tokens[index] for role, index in ids.items() if type(index) is int and 0 <= index < len(tokens)}
    usually_bos = family != "gpt2" or metadata.get("tokenizer.ggml.pre") in _STARTS_WITH_BOS
    before = ["bos_token"] * (
        "bos_token" in special and bool(metadata.get("tokenizer.ggml.add_bos_token", usually_bos))
    )
    after = ["eos_token"] * ("eos_token" in special and bool(metadata.get("tokenizer.ggml.add_eos_token")))
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        backend.model = tokenizers.models.BPE(vocabulary, **model)
        backend.add_tokens(_added_tokens(tokens, kinds, eats_spaces=is_phi))
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            [*before, "$A", *after],
            None,
            [{"id": role, "ids": [ids[role]], "tokens": [special[role]]} for role in before + after],
        )
    # The library raises plain exceptions.
    except Exception as error:
        raise CheckpointError(f"the GGUF file's vocabulary is damaged: {error}") from None
    templates = {
        key.removeprefix(_TEMPLATE_KEY).lstrip(".") or "default": value
        for key, value in metadata.items()
        if key.startswith(_TEMPLATE_KEY) and isinstance(value, str)
    }
    return Tokenizer(backend, special, templates)
