"""GGUF's vocabularies, against llama.cpp's test vectors and the tokenizers that they were converted from."""

import io
import pickle
import struct
import unicodedata
from pathlib import Path

import llguidance
import numpy as np
import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from tests.support import SMOL, samples
from tests.text.vocabularies import (
    as_ollama_reads_json,
    as_ollama_reads_sentencepiece,
    llama_cpp_vocabulary,
    random_texts,
    written,
)
from treadle import CheckpointError, InvalidRequestError
from treadle.checkpoint.gguf.generation import eos_ids
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.strings import Strings
from treadle.checkpoint.hub import Repository
from treadle.text.gguf_tokenizer import tokenizer_from_gguf

SEPARATOR = "\n__ggml_vocab_test__\n"
GEMMA_TAGS = ["<start_of_turn>", "<end_of_turn>", "<table>", "</s>", "<unused0>", "[multimodal]"]


def check_vectors(path, metadata=None):
    tokenizer = tokenizer_from_gguf(metadata or read_header(path).metadata)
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
    return tokenizer


def as_ollama_would_write(path, architecture, **changes):
    """A vocabulary of llama.cpp's, with what Ollama's converter writes otherwise when it reads tokenizer.json."""
    metadata = read_header(path).metadata | {"general.architecture": architecture}
    metadata.pop("tokenizer.ggml.add_space_prefix", None)
    scores = np.arange(len(metadata["tokenizer.ggml.tokens"]), dtype=np.float32)
    changes = {"pre": "default", "scores": scores, "add_bos_token": False} | changes
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}


@pytest.fixture(scope="module")
def gemma3():
    """SentencePiece, trained with Gemma's options."""
    model = io.BytesIO()
    runs = [character * length for character in "\n\u2581" for length in range(2, 32)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(count=500)),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        character_coverage=0.98,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        split_digits=True,
        user_defined_symbols=[*GEMMA_TAGS, "\n", *runs],
        bos_piece="<bos>",
        eos_piece="<eos>",
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The original tokenizer, and the metadata of Ollama's file of it."""
    backend = tokenizers.Tokenizer.from_file(str(Repository(SMOL).tokenizer_folder() / "tokenizer.json"))
    vocabulary = as_ollama_reads_json(backend, num_padding=7, bos="<|im_start|>", eos="<|im_end|>")
    return backend, written(
        tmp_path_factory.mktemp("smollm2") / "blob", "llama", vocabulary | {"eos_token_ids": [2, 9]}
    )


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_sample_vocabularies(name):
    check_vectors(samples(f"gguf-vocab/{name}.gguf"))


@pytest.mark.parametrize("name", ["gemma-4", "llama-bpe", "phi-3", "qwen2", "qwen35"])
def test_vocabularies_in_llama_cpps_source(name):
    check_vectors(llama_cpp_vocabulary(name))


@pytest.mark.parametrize(
    ("name", "architecture", "changes", "bos"),
    [
        ("gemma-4", "gemma4", {"model": "llama", "pre": "gemma4"}, [2]),
        # Gemma 3, from a folder without tokenizer.model. Its pieces are those of Gemma 4.
        ("gemma-4", "gemma3", {"model": "gpt2"}, [2]),
        ("llama-bpe", "llama", {"pre": "llama-bpe"}, [128000]),
        ("llama-bpe", "llama", {}, [128000]),
        ("llama-bpe", "lfm2", {}, [128000]),
        ("qwen2", "qwen3", {}, []),
        ("qwen35", "qwen35", {}, []),
    ],
)
def test_the_same_as_ollama_writes_them(name, architecture, changes, bos):
    path = llama_cpp_vocabulary(name)
    assert check_vectors(path, as_ollama_would_write(path, architecture, **changes)).encode("") == bos


@pytest.mark.parametrize("eos", [1, 106])
def test_gemma_4_always_has_bos_and_ends_where_its_generation_config_says(eos):
    metadata = read_header(llama_cpp_vocabulary("gemma-4")).metadata
    metadata = metadata | {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.eos_token_id": eos}
    tokenizer = tokenizer_from_gguf(metadata)
    assert tokenizer.tokenize("Hi", add_special_tokens=True) == ["<bos>", "Hi"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_dict=False)
    assert tokenizer.convert_ids_to_tokens(chat) == ["<bos>", "<|turn>", "user", "\n", "Hi", "<turn|>", "\n"]
    assert set(tokenizer.convert_ids_to_tokens(eos_ids(metadata))) == {"<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize("architecture", ["gemma3", "gemma-embedding"])
def test_ollamas_gemma_3_gives_sentencepieces_ids(gemma3, tmp_path, architecture):
    metadata = written(tmp_path / "blob", architecture, as_ollama_reads_sentencepiece(gemma3))
    tokenizer = tokenizer_from_gguf(metadata)
    for text in random_texts(*GEMMA_TAGS, "<tab", "rare ŧ"):
        token_ids = gemma3.encode(text)
        assert tokenizer.encode(text) == [gemma3.bos_id(), *token_ids]
        assert tokenizer.decode(token_ids) == gemma3.decode(token_ids)
    assert set(eos_ids(metadata)) == {gemma3.eos_id(), gemma3.piece_to_id("<end_of_turn>")}


def test_ollamas_smollm2_gives_the_originals_ids_and_none_of_its_padding(smollm2):
    original, metadata = smollm2
    tokenizer = tokenizer_from_gguf(metadata)
    assert tokenizer.get_vocab() == original.get_vocab()
    for text in random_texts("<|im_end|>", "<|im_", "[PAD0]"):
        token_ids = original.encode(text).ids
        assert tokenizer.encode(text) == token_ids
        for skips in (False, True):
            assert tokenizer.decode(token_ids, skips) == original.decode(token_ids, skips)
    assert set(eos_ids(metadata)) == {0, 2, 9}


def test_ollamas_gpt_oss_splits_words_as_llama_cpps_file_does(smollm2):
    _, metadata = smollm2
    ollamas = tokenizer_from_gguf(metadata | {"general.architecture": "gptoss"})
    named = tokenizer_from_gguf(metadata | {"tokenizer.ggml.pre": "gpt-4o"})
    texts = random_texts()
    assert ollamas(texts) == named(texts) != tokenizer_from_gguf(metadata)(texts)


def test_an_unnamed_pre_tokenizer_is_not_guessed_for_an_unknown_vocabulary():
    with pytest.raises(CheckpointError, match=r"pre-tokenizer 'default' is not supported.*`tokenizer`"):
        tokenizer_from_gguf(as_ollama_would_write(llama_cpp_vocabulary("gpt-2"), "llama"))


def test_a_missing_template_is_explained(smollm2):
    with pytest.raises(InvalidRequestError, match=r"no chat template \(Ollama keeps.*`tokenizer`"):
        tokenizer_from_gguf(smollm2[1]).apply_chat_template([{"role": "user", "content": "Hi"}])


def test_copies_and_the_librarys_tokenizer_give_the_same_ids(gemma3, tmp_path):
    vocabulary = as_ollama_reads_sentencepiece(gemma3) | {"add_eos_token": True}
    tokenizer = tokenizer_from_gguf(written(tmp_path / "blob", "gemma3", vocabulary))
    texts = random_texts(*GEMMA_TAGS)

    def ids_of(each):
        return each(texts), each(texts, truncation=True, max_length=5), each.all_special_ids

    expected = ids_of(tokenizer)
    assert ids_of(pickle.loads(pickle.dumps(tokenizer))) == expected
    backend = tokenizer.backend_tokenizer
    assert ids_of(tokenizer) == expected
    backend.add_tokens(["<new>"])
    assert tokenizer.encode("<new>") == [gemma3.bos_id(), len(gemma3), gemma3.eos_id()]


def test_grammars_see_the_same_vocabulary(gemma3, tmp_path):
    tokenizer = tokenizer_from_gguf(written(tmp_path / "blob", "gemma3", as_ollama_reads_sentencepiece(gemma3)))
    theirs = llguidance.LLTokenizer(tokenizer.codec.to_json(), len(tokenizer), gemma3.eos_id())
    for text in random_texts("<table>"):
        assert theirs.tokenize_str(text) == gemma3.encode(text)
        assert theirs.decode_bytes(gemma3.encode(text)).decode() == text.replace("\u2581", " ")


def test_merges_cannot_make_a_control_token_of_marked_text(tmp_path):
    vocabulary = {"model": "gemma4", "tokens": ["<", "s", ">", "<s", "<s>"], "merges": ["< s", "<s >"]}
    vocabulary["token_type"] = [TokenType.NORMAL] * 4 + [TokenType.CONTROL]
    tokenizer = tokenizer_from_gguf(written(tmp_path / "file", "gemma4", vocabulary))
    assert tokenizer.encode("<s>" + tokenizer.control_tokens.mark("<s>")) == [4, 0, 1, 2]


@pytest.mark.parametrize("key", ["tokens", "scores", "token_type", "add_eos_token"])
def test_the_digest_changes_with_each_part_of_a_vocabulary(gemma3, tmp_path, key):
    vocabulary = as_ollama_reads_sentencepiece(gemma3)
    last = {"tokens": "other", "scores": -0.5, "token_type": TokenType.CONTROL}
    changed = vocabulary | {key: [*vocabulary[key][:-1], last[key]] if key in last else True}
    digests = [
        tokenizer_from_gguf(written(tmp_path / str(index), "gemma3", each)).codec.digest()
        for index, each in enumerate([vocabulary, vocabulary, changed])
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("odd", ["", "\0", "a\0", "x" * 256, "x" * 300, "x" * 200_000, "a\1" + "\0" * 7 + "b"], ids=len)
def test_strings_are_found_even_if_their_bytes_look_like_lengths(odd):
    strings = [odd if index % 3001 == 0 else f"天{index}" for index in range(9004)]
    data = b"".join(struct.pack("<Q", len(each.encode())) + each.encode() for each in strings)
    for count in (0, 1, 2, 4096, 9003, 9004):
        assert list(Strings.read(b"pad" + data, 3, count, max_end=1 << 20)) == strings[:count]
    for short, max_end in ((data[:-1], 1 << 20), (data, len(data) - 1)):
        with pytest.raises((ValueError, struct.error)):
            Strings.read(short, 0, len(strings), max_end)
