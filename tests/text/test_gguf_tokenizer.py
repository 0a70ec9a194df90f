"""llama.cpp's test vectors."""

import os
from pathlib import Path

import pytest

from tests.support import samples
from treadle.checkpoint.gguf.header import read_header
from treadle.text.gguf_tokenizer import tokenizer_from_gguf


def check_vectors(path):
    tokenizer = tokenizer_from_gguf(read_header(path).metadata)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
    assert tokenizer.batch_decode(expected) == texts


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_sample_vocabularies(name):
    check_vectors(samples(f"gguf-vocab/{name}.gguf"))


@pytest.mark.skipif(
    not os.environ.get("TREADLE_LLAMA_CPP"), reason="TREADLE_LLAMA_CPP does not name llama.cpp's source"
)
@pytest.mark.parametrize("name", ["llama-bpe", "phi-3", "qwen2"])
def test_vocabularies_in_llama_cpps_source(name):
    check_vectors(Path(os.environ["TREADLE_LLAMA_CPP"], f"models/ggml-vocab-{name}.gguf"))
