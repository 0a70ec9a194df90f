import pytest

from benchmarks import needle
from tests.support import ROOT, SMOL
from treadle import EngineArgs, InferEngine
from treadle.text.loading import load_tokenizer

LENGTH = 300


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(EngineArgs(SMOL))


@pytest.fixture(scope="module")
def text_ids(tokenizer):
    return tokenizer.encode((ROOT / "LICENSE").read_text(), add_special_tokens=False)


@pytest.fixture
def trials(tokenizer, text_ids):
    engine = InferEngine.from_pretrained(SMOL, quantization="q8", cache_type="static", max_model_len=2 * LENGTH)
    return lambda facts, asked: list(
        needle.trials(engine, tokenizer, needle.haystack(tokenizer, text_ids, facts, LENGTH), asked)
    )


def test_facts_lie_from_the_first_token_of_a_haystack_to_its_last(tokenizer, text_ids):
    facts = needle.draw_facts(5, seed=0)
    token_ids = needle.haystack(tokenizer, text_ids, facts, 1000)
    assert len(token_ids) == 1000
    for fifth, fact in enumerate(facts):
        assert f"{fact.lead}{fact.number}." in tokenizer.decode(token_ids[200 * fifth : 200 * (fifth + 1)])


def test_a_fact_is_found_only_if_it_is_there_and_no_question_sees_another(trials):
    present, other, absent = needle.draw_facts(3, seed=0)
    first, missing, again = trials([present, other], asked=[present, absent, present])
    assert (first.is_found, missing.is_found) == (True, False)
    assert again == first
