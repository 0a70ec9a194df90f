"""Tokenizers that transformers builds anew from a vocabulary, against transformers."""

import json
import random
import shutil
import string

import pytest
import tokenizers
import transformers

from tests.support import edit_json
from treadle import CheckpointError
from treadle.checkpoint.hub import Repository
from treadle.text.tokenizer import Tokenizer

PARTS = [
    *(
        "Weft",
        "warp",
        " ",
        "  ",
        "\n",
        "\t",
        "É",
        "naïve",
        "İ",
        "ΟΔΟΣ",
        "中文",
        "😀",
        "\u200b",
        "\0",
        "\u00a0",
        "ﬁ",
        ".",
    ),
    *("[SEP]", "[MASK]", "[UNK]", "<mask>", "</s>", "<pad>", "##s", "▁", "a" * 101),
]
_RANDOM = random.Random(0)
TEXTS = ["", *PARTS, *("".join(_RANDOM.choices(PARTS, k=4)) for _ in range(200))]
LETTERS = [*string.ascii_letters, *"Ééï中文"]
PIECES = [
    *("<s>", "<pad>", "</s>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    # Neither of these ends a line, and the later of two equal pieces counts.
    *("\u2028", "\x85", "warp", *LETTERS, *(f"##{each}" for each in LETTERS), "warp", "."),
]


def assert_alike(folder):
    ours, theirs = Tokenizer.from_folder(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
    assert ours.special_tokens_map == theirs.special_tokens_map
    pair, their_pair = (each.backend_tokenizer.encode("warp", "a") for each in (ours, theirs))
    assert (pair.ids, pair.type_ids) == (their_pair.ids, their_pair.type_ids)


def write_files(folder, model_type, **settings):
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n", encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("distilbert", {}),
        ("mpnet", {}),
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("roberta", {"tokenizer_class": "BertTokenizerFast", "do_lower_case": False, "strip_accents": True}),
        ("bert", {"cls_token": "<s>", "additional_special_tokens": ["Weft"]}),
    ],
)
def test_word_pieces_follow_tokenizer_config(tmp_path, model_type, settings, has_json):
    write_files(tmp_path, model_type, **settings)
    if has_json:
        # Nothing but its vocabulary is right.
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece.from_file(str(tmp_path / "vocab.txt")))
        backend.normalizer = tokenizers.normalizers.Lowercase()
        backend.save(str(tmp_path / "tokenizer.json"))
    assert_alike(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("openai-community/gpt2", "roberta", {"add_prefix_space": True}),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "camembert", {}),
        (
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "bert",
            {"tokenizer_class": "XLMRobertaTokenizer"},
        ),
    ],
)
def test_the_classes_of_roberta_and_xlm_r_split_in_their_own_way(tmp_path, name, model_type, settings):
    write_files(tmp_path, model_type, **settings)
    shutil.copyfile(Repository(name).tokenizer_folder() / "tokenizer.json", tmp_path / "tokenizer.json")
    assert_alike(tmp_path)


def test_a_piece_that_is_listed_twice_takes_no_id_away(tmp_path):
    write_files(tmp_path, "bert")
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert tokenizer.encode(PIECES[-1], add_special_tokens=False) == [len(PIECES) - 1]
    assert len(tokenizer) == len(PIECES) > len(set(PIECES))


def test_a_vocabulary_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(tmp_path):
    write_files(tmp_path, "mpnet")
    clean = Tokenizer.from_folder(tmp_path).get_vocab()
    (tmp_path / "vocab.txt").write_bytes(("\ufeff" + "\r\n".join(PIECES) + "\r\n\r\n").encode())
    assert Tokenizer.from_folder(tmp_path).get_vocab() == clean


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "only be read for the tokenizer_class of BERT"),
        ({"do_lower_case": "yes"}, "unusable do_lower_case"),
        ({"unk_token": "<unk>"}, "lacks its unk_token"),
        ({"sep_token": None}, "lacks its sep_token"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused(tmp_path, settings, message):
    write_files(tmp_path, "bert")
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.from_folder(tmp_path)
