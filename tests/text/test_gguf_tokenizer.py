"""llama.cpp's test vectors."""

import os
import unicodedata
from pathlib import Path

import pytest

from tests.support import samples
from treadle.checkpoint.gguf.header import read_header
from treadle.text.gguf_tokenizer import tokenizer_from_gguf

SEPARATOR = "\n__ggml_vocab_test__\n"


def check_vectors(path):
    tokenizer = tokenizer_from_gguf(read_header(path).metadata)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    # Qwen's own tokenizers compose accents first, as ours does, and llama.cpp's does not.
    composed = [
        pair
        for pair in zip(texts, expected, strict=True)
        if unicodedata.is_normalized("NFC", pair[0]) or "qwen" not in path.name
    ]
    texts, expected = map(list, zip(*composed, strict=True))
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert tokenizer.batch_decode(expected) == texts


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_sample_vocabularies(name):
    check_vectors(samples(f"gguf-vocab/{name}.gguf"))


@pytest.mark.skipif(
    not os.environ.get("TREADLE_LLAMA_CPP"), reason="TREADLE_LLAMA_CPP does not name llama.cpp's source"
)
@pytest.mark.parametrize("name", ["gemma-4", "llama-bpe", "phi-3", "qwen2", "qwen35"])
def test_vocabularies_in_llama_cpps_source(name):
    check_vectors(Path(os.environ["TREADLE_LLAMA_CPP"], f"models/ggml-vocab-{name}.gguf"))
