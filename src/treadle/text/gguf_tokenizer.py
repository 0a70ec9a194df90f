"""Builds a tokenizer from a GGUF file's vocabulary, whether llama.cpp's converter wrote it or Ollama's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from treadle.checkpoint.gguf.encoders import ENCODERS
from treadle.checkpoint.gguf.header import MAX_QUOTED
from treadle.checkpoint.gguf.strings import Strings
from treadle.errors import CheckpointError
from treadle.text.bpe import BpeCodec, BpeTables
from treadle.text.gguf_encoder_tokenizers import framed_byte_level, unigram, word_piece
from treadle.text.gguf_vocabulary import (
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    id_of_role,
    id_to_add,
    read_flag,
    read_numbers,
    read_strings,
)
from treadle.text.pipelines import PRE_TOKENIZERS, byte_level_pipeline, sentence_piece_pipeline
from treadle.text.rerank_template import RERANK, as_chat_template
from treadle.text.tokenizer import Tokenizer

# The roles of the special tokens, and GGUF's names for them.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_MODELS = ("bert", "gemma4", "gpt2", "llama", "t5")
_TEMPLATE_KEY = "tokenizer.chat_template"
_PADDING = re.compile(r"\[PAD\d+\]")

# With these pre-tokenizers, a text starts with BOS unless the file says otherwise.
_STARTS_WITH_BOS = {"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "pixtral", "tekken"}
# With these, a word that is in the vocabulary becomes that token, whatever the merges would make of it.
_TAKES_WHOLE_WORDS = _STARTS_WITH_BOS | {"smaug-bpe", "gpt-4o"}
# Ollama's converter names few pre-tokenizers, and calls the others "default". Most architectures have only one.
_PRE_TOKENIZER_OF_ARCHITECTURE = {
    "gpt-oss": "gpt-4o",
    "gptoss": "gpt-4o",
    "lfm2": "lfm2",
    "mistral3": "tekken",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}
# Among the many that say "llama", a vocabulary is known by where it has a special token.
_PRE_TOKENIZER_OF_TOKEN = {
    ("<|eot_id|>", 128009): "llama-bpe",
    ("[INST]", 3): "tekken",
    ("<empty_output>", 16): "smollm",
}


def _has_ids_for_scores(metadata: Mapping[str, Any]) -> bool:
    """Only Ollama's converter writes such scores, and it does when it reads the vocabulary from tokenizer.json."""
    scores = metadata.get("tokenizer.ggml.scores")
    return isinstance(scores, np.ndarray) and scores[:3].tolist() == [0, 1, 2]


def _pre_tokenizer_of(metadata: Mapping[str, Any], tokens: Strings) -> str:
    name = str(metadata.get("tokenizer.ggml.pre") or "default")[:MAX_QUOTED]
    if name == "default":
        by_token = (known for (token, at), known in _PRE_TOKENIZER_OF_TOKEN.items() if tokens.markup.get(token) == at)
        name = _PRE_TOKENIZER_OF_ARCHITECTURE.get(str(metadata.get("general.architecture"))) or next(by_token, name)
    if name not in PRE_TOKENIZERS:
        raise CheckpointError(
            f"the GGUF pre-tokenizer {name!r} is not supported; these are: {', '.join(PRE_TOKENIZERS)}."
            " The argument `tokenizer` can name the original model"
        )
    return name


def _byte_level_tables(metadata: Mapping[str, Any], tokens: Strings, kinds: NDArray[Any]) -> BpeTables:
    name = _pre_tokenizer_of(metadata, tokens)
    usually_bos = name in _STARTS_WITH_BOS
    # Ollama's converter says no wherever tokenizer_config.json is silent, though tokenizer.json adds BOS.
    always_bos = usually_bos and _has_ids_for_scores(metadata)
    adds_bos = always_bos or read_flag(metadata, "add_bos_token", usually_bos)
    return BpeTables(
        tokens=tokens,
        merges=read_strings(metadata, "merges"),
        takes_whole_words=name in _TAKES_WHOLE_WORDS,
        pipeline=byte_level_pipeline(PRE_TOKENIZERS[name], composes_accents="qwen" in name or name == "modern-bert"),
        added_tokens=_added_tokens(tokens, kinds, eats_spaces=False),
        ids_before=id_to_add(metadata, "bos", tokens) if adds_bos else (),
    )


def _sentence_piece_tables(metadata: Mapping[str, Any], tokens: Strings, kinds: NDArray[Any]) -> BpeTables:
    architecture = metadata.get("general.architecture")
    is_gemma4 = "gemma4" in (metadata["tokenizer.ggml.model"], metadata.get("tokenizer.ggml.pre"))
    is_gemma = is_gemma4 or architecture in ("gemma3", "gemma-embedding")
    order: dict[str, Any]
    if is_gemma4 or _has_ids_for_scores(metadata):
        order = {"merges": read_strings(metadata, "merges")}
    else:
        scores = read_numbers(metadata, "scores", np.floating)[: len(tokens)]
        if is_gemma:
            kinds = _with_gemmas_tags(tokens, kinds, scores)
        order = {"scores": np.where(kinds == NORMAL, scores, np.nan).astype(np.float32)}
    # Gemma is lost without BOS. Early files of Gemma 4 say that it takes none, and so do Ollama's.
    adds_bos = is_gemma or read_flag(metadata, "add_bos_token", True)
    return BpeTables(
        tokens=tokens,
        byte_fallback=True,
        # Ollama's converter never writes this key.
        pipeline=sentence_piece_pipeline(adds_space=read_flag(metadata, "add_space_prefix", not is_gemma)),
        added_tokens=_added_tokens(tokens, kinds, eats_spaces=architecture == "phi3"),
        ids_before=id_to_add(metadata, "bos", tokens) if adds_bos else (),
        **order,
    )


def _with_gemmas_tags(tokens: Strings, kinds: NDArray[Any], scores: NDArray[Any]) -> NDArray[Any]:
    """Ollama's converter calls user-defined pieces normal, though no merge leads to <table>. They have no score."""
    tags = np.fromiter(tokens.markup.values(), np.int64)
    kinds = kinds.copy()
    kinds[tags[(kinds[tags] == NORMAL) & (scores[tags] == 0)]] = USER_DEFINED
    return kinds


def _added_tokens(tokens: Strings, kinds: NDArray[Any], eats_spaces: bool) -> list[tokenizers.AddedToken]:
    """The tokens that are matched whole. With `eats_spaces`, as in Phi-3, most take the white space after them too."""
    indices = np.flatnonzero((kinds >= UNKNOWN) & (kinds <= USER_DEFINED))
    return [
        tokenizers.AddedToken(
            token := tokens[index],
            rstrip=eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>"),
            normalized=False,
            special=kind != USER_DEFINED,
        )
        for index, kind in zip(indices.tolist(), kinds[indices].tolist(), strict=True)
    ]


def _size_without_padding(tokens: Strings, kinds: NDArray[Any]) -> int:
    """Converters pad the vocabulary to the size of the head, and padding must never be sampled."""
    size = len(tokens)
    while size and (kinds[size - 1] == UNUSED or _PADDING.fullmatch(tokens[size - 1])):
        size -= 1
    return size


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key, value in metadata.items():
        if key.startswith(_TEMPLATE_KEY) and isinstance(value, str):
            name = key.removeprefix(_TEMPLATE_KEY).lstrip(".")
            templates[name or "default"] = as_chat_template(value) if name == RERANK else value
    return templates


class _GgufTokenizer(Tokenizer):
    """Knows why a file may have no template."""

    _without_template = (
        "this GGUF file has no chat template (Ollama keeps its own outside the file, in another language); give one,"
        " let the argument `tokenizer` name the original model, or send a plain prompt"
    )


def _bpe_codec(metadata: Mapping[str, Any], tokens: Strings, kinds: NDArray[Any]) -> BpeCodec:
    # Ollama's converter says "gpt2" of whatever it reads from tokenizer.json. Only SentencePiece spells bytes so.
    has_byte_pieces = _has_ids_for_scores(metadata) and "<0x0A>" in tokens.markup
    is_byte_level = metadata["tokenizer.ggml.model"] == "gpt2" and not has_byte_pieces
    tables = (_byte_level_tables if is_byte_level else _sentence_piece_tables)(metadata, tokens, kinds)
    if read_flag(metadata, "add_eos_token", False):
        tables = replace(tables, ids_after=id_to_add(metadata, "eos", tokens))
    return BpeCodec(tables)


def _backend(metadata: Mapping[str, Any], tokens: Strings, kinds: NDArray[Any]) -> tokenizers.Tokenizer | BpeCodec:
    """Encoders' vocabularies are left to the library, which knows pairs of texts."""
    model = metadata["tokenizer.ggml.model"]
    if model in ("bert", "t5"):
        return (word_piece if model == "bert" else unigram)(metadata, tokens, kinds)
    codec = _bpe_codec(metadata, tokens, kinds)
    if str(metadata.get("general.architecture")) in ENCODERS:
        return framed_byte_level(tokenizers.Tokenizer.from_str(codec.to_json()), metadata, tokens, kinds)
    return codec


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    model = metadata.get("tokenizer.ggml.model")
    tokens = read_strings(metadata, "tokens")
    if model not in _MODELS:
        raise CheckpointError(
            f"the GGUF tokenizer {str(model)[:MAX_QUOTED]!r} is not supported; these are: {', '.join(_MODELS)}"
        )
    kinds = read_numbers(metadata, "token_type", np.integer)
    size = _size_without_padding(tokens, kinds)
    tokens, kinds = tokens.first(size), kinds[:size]
    try:
        backend = _backend(metadata, tokens, kinds)
    except CheckpointError:
        raise
    # The library raises plain exceptions.
    except Exception as error:
        raise CheckpointError(f"the GGUF file's vocabulary is damaged: {error}") from None
    ids = {role: index for role, name in _ROLES.items() for index in id_of_role(metadata, name, tokens)}
    roles = {role: backend.id_to_token(index) or tokens[index] for role, index in ids.items()}
    return _GgufTokenizer(backend, roles, _chat_templates(metadata))
