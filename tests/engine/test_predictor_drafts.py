"""Drafts by the layer for multi-token prediction. No answer shows a wrong draft, so these look at the drafts."""

import functools
import math
import random

import numpy as np
import pytest

from tests.predictors import save_with_predictor
from tests.support import assert_no_block_is_held, generate_one, greedy, ids_prompt, random_ids, run_to_end
from treadle import LLM, CacheConfig, SamplingParams
from treadle.engine.speculation import predictor
from treadle.engine.speculation.budget import DraftBudget

pytestmark = pytest.mark.usefixtures("eager_drafts")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(model_type="qwen3_5_text", agrees=True):
        folder = tmp_path_factory.mktemp("predictor")
        return folder, save_with_predictor(folder, model_type, agrees)

    return saved


@pytest.fixture
def every_draft(monkeypatch):
    """Once a step has been timed, any draft that there is room for is worthwhile, however unlikely it is."""
    seconds_saved = DraftBudget.seconds_saved

    def always_some(budget, gain, extra_rows=1, extra_seconds=0.0):
        has_room = seconds_saved(budget, gain, extra_rows) > -math.inf
        return extra_rows if has_room and budget.cost.seconds(1) else -math.inf

    monkeypatch.setattr(DraftBudget, "seconds_saved", always_some)


def drafting(folder, num_drafts=3, **options):
    return LLM(folder, speculative_config={"method": "mtp", "num_speculative_tokens": num_drafts}, **options)


def note_guesses(monkeypatch):
    """Returns a dictionary that gets each guess: by the sequence's tokens and the earlier guesses, its token."""
    guesses, append = {}, predictor.PredictorDrafter._append_guess

    def note(self, chain, token):
        real = tuple(chain.candidate.sequence.token_ids[:])
        guesses[real, tuple(chain.lookahead.token_ids[len(real) :])] = token
        append(self, chain, token)

    monkeypatch.setattr(predictor.PredictorDrafter, "_append_guess", note)
    return guesses


def assert_like_the_reference(guesses, reference):
    # A chain's last guess comes last, and one call of the reference gives the logits of all.
    longest = dict(guesses.keys())
    expected = {real: reference.guesses(real, guessed) for real, guessed in longest.items()}
    for (real, guessed), token in guesses.items():
        logits = expected[real][len(guessed)]
        assert token.logprob == pytest.approx(logits[token.id] - np.logaddexp.reduce(logits), abs=2e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_layer_that_predicts_saves_steps(saved, engine_options, like, model_type, temperature):
    folder, _ = saved(model_type)
    llm, prompt = drafting(folder, **engine_options), ids_prompt(random_ids(50))
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=100, ignore_eos=True, logprobs=1)
    result = generate_one(llm, prompt, params)
    assert result.outputs == like(generate_one(LLM(folder, **engine_options), prompt, params).outputs)
    stats = llm.llm_engine.stats
    assert stats.num_steps < 60
    assert stats.num_accepted_tokens < stats.num_draft_tokens


@pytest.mark.parametrize("agrees", [True, False])
@pytest.mark.usefixtures("every_draft")
def test_every_guess_is_the_references_after_chunks_prefix_hits_forks_and_preemptions(
    saved, engine_options, monkeypatch, agrees
):
    folder, reference = saved(agrees=agrees)
    guesses, rng, system = note_guesses(monkeypatch), random.Random(0), random_ids(40)
    options = engine_options | {"dtype": "float32", "max_num_batched_tokens": 23, "scheduling_policy": "priority"}
    engine = drafting(folder, num_kv_blocks=12, num_state_slots=8, **options).llm_engine
    handles = []
    for index in range(5):
        params = SamplingParams(n=1 + index % 2, seed=index, max_tokens=30, ignore_eos=True)
        prompt = ids_prompt(system + random_ids(rng.randint(1, 30), seed=1 + index))
        handles.append(engine.add_request(str(index), prompt, params, priority=-index))
        for _ in range(5 if agrees else 9):
            engine.core.step()
    run_to_end(engine)
    assert engine.stats.num_preemptions > 0
    assert sum(handle.whole_output().num_cached_tokens > 0 for handle in handles) > 1
    assert sum(bool(guessed) for _, guessed in guesses) > 20
    assert_like_the_reference(guesses, reference)
    assert_no_block_is_held(engine)


@pytest.mark.backend("native")
@pytest.mark.parametrize("block_size", [16, 1024])
@pytest.mark.usefixtures("every_draft")
def test_long_drafts_go_on_in_spare_blocks_while_there_are_any(saved, engine_options, monkeypatch, block_size):
    """All three sequences are near the end of a block. With large blocks, only one of them is spare."""
    folder, reference = saved()
    guesses = note_guesses(monkeypatch)
    longer = {"max_position_embeddings": 2048}
    llm = drafting(folder, 20, dtype="float32", block_size=block_size, hf_overrides=longer, max_num_batched_tokens=4096)
    generate_one(llm, "a", greedy(3))
    guesses.clear()
    prompts = [ids_prompt(random_ids(block_size - 2, seed)) for seed in range(3)]
    llm.generate(prompts, greedy(6, ignore_eos=True), use_tqdm=False)
    beyond = {key: each for key, each in guesses.items() if len(key[0]) <= block_size < len(key[0]) + len(key[1])}
    first_steps = {real for real, _ in beyond if len(real) == block_size - 1}
    assert len(first_steps) == (3 if block_size == 16 else 1)
    assert_like_the_reference(dict([*beyond.items()][:4]), reference)


@pytest.mark.backend("native")
@pytest.mark.parametrize("hook", ["_catch_up_seconds", "_make_room"])
@pytest.mark.usefixtures("every_draft")
def test_a_request_may_be_cancelled_while_it_is_drafted_for(saved, engine_options, monkeypatch, hook):
    folder, _ = saved()
    engine, params = drafting(folder).llm_engine, greedy(20, ignore_eos=True, logprobs=0)
    doomed, other = (engine.add_request(str(seed), ids_prompt(random_ids(20, seed)), params) for seed in range(2))
    for _ in range(4):
        engine.core.step()
    original = getattr(engine.core.drafter, hook)
    monkeypatch.setattr(engine.core.drafter, hook, lambda each: doomed.cancel() or original(each))
    run_to_end(engine)
    assert doomed.whole_output().outputs[0].finish_reason == "abort"
    assert other.whole_output().outputs == generate_one(LLM(folder), ids_prompt(random_ids(20, 1)), params).outputs
    assert_no_block_is_held(engine)


@pytest.mark.backend("native")
@pytest.mark.usefixtures("every_draft")
def test_more_sequences_than_spare_slots_and_a_new_cache_do_no_harm(saved, engine_options):
    folder, _ = saved()
    llm, params = drafting(folder, num_state_slots=80), greedy(8, ignore_eos=True, logprobs=0)
    prompts = [ids_prompt(random_ids(5, seed)) for seed in range(70)]
    expected = [each.outputs for each in LLM(folder).generate(prompts, params, use_tqdm=False)]
    for _ in range(2):
        before = llm.llm_engine.stats.num_accepted_tokens
        assert [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)] == expected
        assert llm.llm_engine.stats.num_accepted_tokens > before
        llm.llm_engine.reset_cache(CacheConfig(block_size=32, num_blocks=99, num_state_slots=75))
