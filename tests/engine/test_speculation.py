import pytest

from tests.support import GPT2, generate_one, greedy, ids_prompt, random_ids
from treadle import LLM, ConfigError, EngineArgs, SamplingParams
from treadle.executor.machine import usable_memory


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("max_tokens", range(2, 12, 3))
@pytest.mark.parametrize("stop", [None, "aaaaaa"])
def test_a_stop_string_or_the_limit_inside_an_accepted_draft(tiny, max_tokens, stop, like):
    plain, drafting = tiny(), tiny(speculative_config={"method": "ngram"})
    (letter,) = plain.get_tokenizer().encode("a", add_special_tokens=False)
    params = greedy(max_tokens + 1, stop=stop, logit_bias={letter: 100}, logprobs=1)
    # No draft is made until a step of decoding has been timed.
    generate_one(drafting, "b", greedy(2))
    assert generate_one(drafting, "a" * 40, params).outputs == like(generate_one(plain, "a" * 40, params).outputs)
    assert drafting.llm_engine.stats.num_accepted_tokens > 0


@pytest.mark.backend("native")
@pytest.mark.usefixtures("eager_drafts")
def test_a_model_that_drafts_for_itself_is_always_right_also_when_it_samples(tiny, tiny_folder):
    llm = tiny(quantization="q8", speculative_config={"model": str(tiny_folder), "num_speculative_tokens": 3})
    params = SamplingParams(n=2, max_tokens=41, ignore_eos=True, temperature=1.5, top_k=30, frequency_penalty=1)
    # From these it learns that rows cost nothing, and so to draft all that it may.
    for n in (1, 9) * 6:
        generate_one(llm, "a", params.replace(n=n, max_tokens=6))
    before = llm.llm_engine.stats
    generate_one(llm, ids_prompt(random_ids(50)), params)
    names = "num_steps", "num_draft_tokens", "num_accepted_tokens"
    assert [getattr(llm.llm_engine.stats, name) - getattr(before, name) for name in names] == [12, 60, 60]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "eagle"}, "method='eagle' is not supported"),
        ({"method": "draft_model"}, "a model to draft with"),
        ({"method": "ngram", "num_speculative_tokens": 65}, "at most 64"),
        ({"method": "ngram", "prompt_lookup_max": 17}, "prompt_lookup_min to 16"),
        ({"method": "ngram", "tree": 2}, "has 'tree', which is not supported"),
        ("ngram", "must be a dictionary"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(config, cause):
    with pytest.raises(ConfigError, match=cause):
        EngineArgs("any", speculative_config=config)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_folder):
    with pytest.raises(ConfigError, match="another vocabulary"):
        LLM(tiny_folder, speculative_config={"model": GPT2})


@pytest.mark.parametrize("options", [{"gpu_memory_utilization": 0.25}, {"num_kv_blocks": 9}])
def test_a_draft_model_shares_the_memory_and_needs_no_larger_cache_than_its_target(tiny_folder, options):
    longer = {"max_position_embeddings": 1 << 22}
    engine = LLM(tiny_folder, hf_overrides=longer, speculative_config={"model": str(tiny_folder)}, **options).llm_engine
    target, drafter = engine.infer_engine, engine.core.drafter.executor
    assert 9 <= drafter.num_kv_blocks <= target.num_kv_blocks
    assert sum(each.weight_bytes + each.plan.cache_bytes for each in (target, drafter)) < 0.25 * usable_memory()
