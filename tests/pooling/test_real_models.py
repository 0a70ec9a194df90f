"""Published models in float32, against sentence-transformers, and against transformers where that has no files."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from treadle import LLM, PoolingParams
from treadle.checkpoint.hub import Repository
from treadle.errors import ContextOverflowError

pytestmark = pytest.mark.slow

WEAVING = "A loom holds the warp under tension, so that the weft can be passed through it by a shuttle. "
RIVERS = "Волга впадает в Каспийское море. 長江是亞洲最長的河流。 The Nile floods each summer. "
SHORT_TEXTS = [
    "",
    " \n\t",
    "How is cloth made?",
    "  Spaces before, and  after. \n",
    "Ça coûte très cher à İstanbul, ΟΔΟΣ 😀",
    "東京は日本の首都です。 서울은 한국의 수도입니다.",
    "القاهرة عاصمة مصر. दिल्ली भारत की राजधानी है।",
    "Special tokens: [SEP] [MASK] [PAD] </s> <mask> <pad> <unk>",
]
LONG_TEXTS = [WEAVING * 40, RIVERS * 30]


def folder_of(name):
    """Treadle has fetched all that the libraries need, and with a folder they make no requests."""
    return str(Repository(name).folder_with("config.json"))


def assert_within(ours, theirs, bound, record_property):
    difference = np.abs(np.array(ours) - theirs).max()
    record_property("largest_difference", float(difference))
    assert difference < bound


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        ("sentence-transformers/all-mpnet-base-v2", 384),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128),
        ("intfloat/e5-small-v2", 512),
    ],
)
def test_an_embedder_gives_the_librarys_vectors(name, length, record_property):
    texts = SHORT_TEXTS + LONG_TEXTS
    with LLM(name, dtype="float32") as llm:
        results = llm.embed(texts, use_tqdm=False)
    theirs = SentenceTransformer(folder_of(name), device="cpu")
    assert [each.prompt_token_ids for each in results] == theirs.tokenizer(texts, truncation=True)["input_ids"]
    assert [len(each.prompt_token_ids) for each in results if each.truncated] == [length] * len(LONG_TEXTS)
    assert_within(
        [each.outputs.embedding for each in results], theirs.encode(texts, batch_size=2), 1e-4, record_property
    )


def test_a_cross_encoder_gives_the_librarys_scores(record_property):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    short_pairs = list(zip(SHORT_TEXTS, itertools.cycle([WEAVING, "", RIVERS])))
    long, longer = LONG_TEXTS
    long_pairs = [("What is a loom?", long), (long, "A shuttle."), (long, longer), (longer, long), (long, long)]
    pairs = [*short_pairs, ("", ""), *long_pairs]
    with LLM(name, dtype="float32") as llm:
        results = llm.score(*map(list, zip(*pairs, strict=True)), use_tqdm=False)
    theirs = CrossEncoder(folder_of(name), device="cpu")
    assert [each.prompt_token_ids for each in results] == theirs.tokenizer(pairs, truncation=True)["input_ids"]
    assert [len(each.prompt_token_ids) for each in results if each.truncated] == [512] * len(long_pairs)
    assert_within([each.outputs.score for each in results], theirs.predict(pairs, batch_size=2), 1e-3, record_property)


def test_a_classifier_gives_transformers_logits_and_refuses_to_cut_unasked(record_property):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [*SHORT_TEXTS, "A dull, lifeless film.", *LONG_TEXTS]
    with LLM(name, dtype="float32") as llm:
        with pytest.raises(ContextOverflowError, match="takes 512"):
            llm.classify(LONG_TEXTS[0], use_tqdm=False)
        raw = PoolingParams(use_activation=False, truncate_prompt_tokens=-1)
        results = llm.classify(texts, pooling_params=raw, use_tqdm=False)
        probabilities = [each.outputs.probs for each in llm.classify(SHORT_TEXTS, use_tqdm=False)]
    token_ids = transformers.AutoTokenizer.from_pretrained(folder_of(name))(texts, truncation=True)["input_ids"]
    assert [each.prompt_token_ids for each in results] == token_ids
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of(name))
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([each])).logits for each in token_ids])
    assert_within([each.outputs.probs for each in results], logits.numpy(), 1e-3, record_property)
    assert_within(probabilities, logits[: len(SHORT_TEXTS)].softmax(1).numpy(), 1e-3, record_property)
