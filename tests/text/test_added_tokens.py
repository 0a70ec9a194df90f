"""Tokens that a model declares outside its tokenizer.json, against transformers."""

import pytest
import transformers

from tests.support import edit_json, greedy, save_tiny_model, save_tiny_tokenizer
from tests.text.vocabularies import random_texts
from treadle import LLM, CheckpointError
from treadle.text.tokenizer import Tokenizer

# The first id that the tiny tokenizer does not have.
NEXT = 259
TEXTS = random_texts("<think>", "<|tool|>", "<|end|>", "<|pad|>", "<image>", "word", "  <think>  ")


def token(content, **flags):
    return dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word", "special"], False) | {
        "content": content,
        **flags,
    }


def decoder(tokens):
    return {"tokenizer_config.json": {"added_tokens_decoder": tokens}}


CASES = {
    "new tokens": decoder({NEXT + 1: token("<|tool|>", special=True), NEXT: token("<think>")}),
    "new flags": decoder({1: token("<|end|>", special=True, rstrip=True), 2: token("<|pad|>", lstrip=True)}),
    "whole words": decoder({NEXT: token("word", single_word=True, normalized=True)}),
    "a token of the vocabulary": decoder({16: token(".", special=True)}),
    "a gap": decoder({NEXT + 5: token("<think>")}),
    "an id that is taken": decoder({2: token("<think>")}),
    "a role makes it special": {
        "tokenizer_config.json": {"added_tokens_decoder": {NEXT: token("<think>")}, "pad_token": "<think>"}
    },
    "only roles": {
        "tokenizer_config.json": {
            "image_token": "<image>",
            "pad_token": "<think>",
            "unk_token": {"__type": "AddedToken", **token("word", rstrip=True)},
            "additional_special_tokens": ["<|tool|>", "<|end|>"],
        }
    },
    "extra roles": {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<image>"}}},
    "the old files": {
        "added_tokens.json": {"<|tool|>": NEXT + 1, "<think>": NEXT},
        "special_tokens_map.json": {"pad_token": "<|tool|>", "additional_special_tokens": ["<image>"]},
    },
    "the old files give way": decoder({NEXT: token("<image>")}) | {"added_tokens.json": {"<think>": NEXT}},
}


def declare(folder, files):
    for name, content in files.items():
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        edit_json(folder / name, **content)


@pytest.mark.parametrize("case", CASES)
def test_ids_and_texts_are_those_of_transformers(tmp_path, case):
    def behaviour_of(tokenizer):
        rows = [tokenizer.encode(text) for text in TEXTS]
        return len(tokenizer), tokenizer.pad_token_id, rows, tokenizer.batch_decode(rows, skip_special_tokens=True)

    save_tiny_tokenizer(tmp_path)
    before = behaviour_of(Tokenizer.from_folder(tmp_path))
    declare(tmp_path, CASES[case])
    theirs = behaviour_of(transformers.AutoTokenizer.from_pretrained(tmp_path))
    assert behaviour_of(Tokenizer.from_folder(tmp_path)) == theirs != before


def test_an_id_that_cannot_be_given_is_warned_of(tmp_path, caplog):
    save_tiny_tokenizer(tmp_path)
    declare(tmp_path, CASES["new tokens"])
    Tokenizer.from_folder(tmp_path)
    assert not caplog.text
    declare(tmp_path, CASES["a gap"])
    Tokenizer.from_folder(tmp_path)
    assert f"'<think>' is declared with the id {NEXT + 5}, but gets {NEXT}" in caplog.text


def test_a_declared_token_reaches_the_model_from_a_template_and_not_from_a_user(tmp_path):
    save_tiny_model(tmp_path, vocab_size=NEXT + 2)
    declare(tmp_path, CASES["new tokens"])
    template = "{{ messages[0].content }}<think>"
    (result,) = LLM(tmp_path).chat([{"role": "user", "content": "<think>"}], greedy(1), chat_template=template)
    assert result.prompt_token_ids.index(NEXT) == len("<think>")


@pytest.mark.parametrize(
    "tokens", [[], {"a": token("b")}, {"1": {}}, {"1": token(7)}, {"1": token("b", special="yes")}]
)
def test_a_damaged_declaration_is_named(tmp_path, tokens):
    save_tiny_tokenizer(tmp_path)
    declare(tmp_path, decoder(tokens))
    with pytest.raises(CheckpointError, match=r"added tokens in .*tokenizer_config\.json"):
        Tokenizer.from_folder(tmp_path)
