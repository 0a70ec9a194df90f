"""A hybrid model reuses prefixes through snapshots of its recurrent state."""

import functools

import pytest

from tests.support import (
    assert_no_block_is_held,
    generate_one,
    greedy,
    ids_prompt,
    random_ids,
    run_to_end,
    save_tiny_model,
)
from treadle import LLM, ConfigError, InvalidRequestError, SamplingParams

# As Qwen's does, it opens the reasoning for the answer to come, and drops that of earlier answers.
DROPS_REASONING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}assistant: <think>"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny_model(folder, "qwen3_5_text")
    return folder


@pytest.fixture
def hybrid(folder, engine_options):
    return functools.partial(LLM, folder, **engine_options)


@pytest.mark.parametrize("length", [41, 50, 55, 57])
@pytest.mark.parametrize("cache_type", ["paged", "static"])
def test_a_second_turn_computes_only_what_follows_the_previous_question(hybrid, length, cache_type, like):
    llm, params = hybrid(cache_type=cache_type), greedy(20, ignore_eos=True, logprobs=0)
    chat = [{"role": "user", "content": "x" * length}]
    llm.chat(chat, params, chat_template=DROPS_REASONING)
    chat += [{"role": "assistant", "content": "Hm.</think>Yes."}, {"role": "user", "content": "Why?"}]
    before = llm.llm_engine.stats.num_computed_tokens
    (second,) = llm.chat(chat, params, chat_template=DROPS_REASONING)
    history = len("user: ") + length + 1
    assert second.num_cached_tokens == history
    assert llm.llm_engine.stats.num_computed_tokens - before == len(second.prompt_token_ids) - history + 19
    assert second.outputs == like(hybrid().chat(chat, params, chat_template=DROPS_REASONING)[0].outputs)


def test_a_turn_that_keeps_the_answer_goes_on_from_its_end(hybrid, like):
    llm, prompt = hybrid(), random_ids(37)
    longer = (
        prompt + generate_one(llm, ids_prompt(prompt), greedy(9, ignore_eos=True)).outputs[0].token_ids + random_ids(5)
    )
    result = generate_one(llm, ids_prompt(longer), greedy(logprobs=0))
    assert result.num_cached_tokens == 37 + 8
    assert result.outputs == like(generate_one(hybrid(), ids_prompt(longer), greedy(logprobs=0)).outputs)


@pytest.mark.parametrize(("budget", "steps_apart"), [(512, 0), (512, 50), (64, 0), (64, 2), (100, 1)])
def test_a_common_system_prompt_is_computed_at_most_twice(hybrid, budget, steps_apart):
    engine, system = hybrid(max_num_batched_tokens=budget).llm_engine, random_ids(400)
    for index in range(8):
        engine.add_request(str(index), ids_prompt(system + random_ids(30 - index, seed=1 + index)), greedy(1))
        for _ in range(steps_apart):
            engine.core.step()
    run_to_end(engine)
    assert engine.stats.num_computed_tokens <= 2 * 400 + 8 * 30
    assert_no_block_is_held(engine)


def test_snapshots_stay_within_their_slots_and_the_oldest_go_first(hybrid):
    llm, prompts = hybrid(num_state_slots=3), [random_ids(40, seed) for seed in range(4)]
    for prompt in prompts:
        generate_one(llm, ids_prompt(prompt), greedy(1))
    assert "and 3 states" in llm.llm_engine.infer_engine.describe()
    assert [generate_one(llm, ids_prompt([*prompts[index], 5]), greedy(1)).num_cached_tokens for index in (3, 0)] == [
        40,
        0,
    ]
    with pytest.raises(InvalidRequestError, match="n may be at most half of num_state_slots=3"):
        generate_one(llm, "a", SamplingParams(n=2))


@pytest.mark.usefixtures("eager_drafts")
def test_drafts_take_no_slot_and_no_right_one_is_computed_twice(hybrid, like):
    llm, earlier = hybrid(num_state_slots=2, speculative_config={"method": "ngram"}), random_ids(40)
    generate_one(llm, ids_prompt(earlier), greedy(1))
    # With few tokens to choose from, lookup is often right, and often wrong.
    prompt, params = random_ids(9, seed=1), greedy(90, allowed_token_ids=[5, 6, 7], logprobs=0)
    before = llm.llm_engine.stats.num_computed_tokens
    result, stats = generate_one(llm, ids_prompt(prompt), params), llm.llm_engine.stats
    num_wrong = stats.num_draft_tokens - stats.num_accepted_tokens
    assert min(num_wrong, stats.num_accepted_tokens) > 10
    assert stats.num_computed_tokens - before == 9 + 89 + num_wrong
    assert result.outputs == like(generate_one(hybrid(), ids_prompt(prompt), params).outputs)
    assert generate_one(llm, ids_prompt([*earlier, 5]), greedy(1)).num_cached_tokens == 40


@pytest.mark.usefixtures("eager_drafts")
def test_an_answer_that_ends_within_its_drafts_leaves_a_snapshot_at_its_end(hybrid, like):
    llm, prompt = hybrid(speculative_config={"method": "ngram"}), [9, 8] + [5] * 30
    params = greedy(30, logit_bias={5: 100}, stop=llm.get_tokenizer().decode([5] * 6))
    generate_one(llm, "b", greedy(2))
    answer = generate_one(llm, ids_prompt(prompt), params).outputs[0].token_ids
    stats = llm.llm_engine.stats
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    longer = ids_prompt(prompt + answer + random_ids(5))
    result = generate_one(llm, longer, greedy(logprobs=0))
    assert result.num_cached_tokens == 32 + 5
    assert result.outputs == like(generate_one(hybrid(), longer, greedy(logprobs=0)).outputs)


def test_the_slots_count_towards_the_caches_memory(folder):
    engine = LLM(folder, kv_cache_memory_bytes="2M").llm_engine.infer_engine
    assert engine.cache_config.num_state_slots > 4
    assert 1.8 * 2**20 < engine.plan.cache_bytes <= 2 * 2**20
    with pytest.raises(ConfigError, match="recurrent layers"):
        LLM(folder, cache_eviction={})
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes must be at least"):
        LLM(folder, kv_cache_memory_bytes="10K")


def test_a_short_context_leaves_every_running_sequence_its_slots(folder):
    engine = LLM(folder, max_model_len=32, max_num_seqs=20).llm_engine.infer_engine
    assert engine.cache_config.num_state_slots == 80
