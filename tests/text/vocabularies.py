"""Texts that tell tokenizers apart, and vocabularies as Ollama's converter writes them."""

import json
import random

import gguf
from gguf import TokenType

from tests.frontend.histories import llama_cpp
from treadle.checkpoint.gguf.header import read_header

_PIECES = (
    *(
        "the",
        " The",
        "camelCase",
        "HTTPServer",
        "it's",
        "I'LL",
        " don't",
        "aaaa",
        "naïve",
        "e\u0301",
        "\u0338",
        "\u212a",
    ),
    *("1", "23", "4567890", "½", " ", "  ", " " * 37, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u2581", "\0", "\x04"),
    *(
        "天気",
        "です",
        "привет",
        "हिन्दी",
        "😀",
        "👩‍👧",
        "\U0010ffff",
        "\ufffd",
        ".",
        "...",
        "/",
        ";\n/",
        "<",
        ">",
        "|",
        "[",
    ),
)


def random_texts(*markers, count=200):
    generator = random.Random(0)
    return ["".join(generator.choices([*_PIECES, *markers], k=generator.randint(0, 12))) for _ in range(count)]


def llama_cpp_vocabulary(name):
    return llama_cpp(f"ggml-vocab-{name}.gguf")


def written(path, architecture, vocabulary):
    """The metadata of a file with these values under tokenizer.ggml."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in vocabulary.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_header(path).metadata


def as_ollama_reads_json(backend, num_padding=0, **roles):
    """By convert/tokenizer.go and convert.go, for a pre-tokenizer that it does not know and no add_bos_token."""
    added = backend.get_added_tokens_decoder()
    ids = range(backend.get_vocab_size())
    kinds = {index: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for index, token in added.items()}
    vocabulary = {
        "model": "gpt2",
        "pre": "default",
        "tokens": [*map(backend.id_to_token, ids), *(f"[PAD{index}]" for index in range(num_padding))],
        "scores": [*map(float, ids), *[-1.0] * num_padding],
        "token_type": [*(kinds.get(index, TokenType.NORMAL) for index in ids), *[TokenType.USER_DEFINED] * num_padding],
        "merges": [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
    }
    for role, token in roles.items():
        vocabulary |= {f"{role}_token_id": backend.token_to_id(token), f"add_{role}_token": False}
    return vocabulary


def as_ollama_reads_sentencepiece(model):
    """By convert/tokenizer_spm.go, which has no user-defined type, and knows Gemma's turns by name."""

    def kind_of(index):
        if model.is_control(index) or model.id_to_piece(index) in ("<start_of_turn>", "<end_of_turn>"):
            return TokenType.CONTROL
        if model.is_unknown(index):
            return TokenType.UNKNOWN
        return TokenType.BYTE if model.is_byte(index) else TokenType.NORMAL

    ids = range(len(model))
    return {
        "model": "llama",
        "pre": "default",
        "tokens": [*map(model.id_to_piece, ids)],
        "scores": [*map(model.get_score, ids)],
        "token_type": [*map(kind_of, ids)],
        "bos_token_id": model.bos_id(),
        "add_bos_token": True,
        "eos_token_id": model.eos_id(),
        "add_eos_token": False,
    }
