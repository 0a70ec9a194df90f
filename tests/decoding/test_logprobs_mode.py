"""`logprobs_mode` changes what is reported of a token, and nothing else."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import TINY_EOS, generate_one, greedy, ids_prompt, random_ids
from treadle import BeamSearchParams, SamplingParams
from treadle.errors import ConfigError

OTHER_MODES = ["raw_logits", "processed_logprobs", "processed_logits"]
PROMPT = random_ids(12)
RULES = {"repetition_penalty": 1.3, "logit_bias": {7: 2.5}, "min_tokens": 3, "no_repeat_ngram_size": 2}
DRAW = {"temperature": 0.7, "min_p": 0.01, "top_k": 30, "top_p": 0.9, "seed": 1}


def processors(draws):
    """Those of `RULES` and `DRAW`, in vLLM's order."""
    rules = [
        transformers.NoRepeatNGramLogitsProcessor(2),
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 3, TINY_EOS),
        transformers.SequenceBiasLogitsProcessor([[[7], 2.5]]),
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
    ]
    warpers = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.MinPLogitsWarper(0.01),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
    ]
    return transformers.LogitsProcessorList(rules + warpers if draws else rules)


def assert_lists(position, values):
    """Every possible token, and no other."""
    expected = {token: value for token, value in enumerate(values.tolist()) if value > -torch.inf}
    assert {token: each.logprob for token, each in position.items()} == pytest.approx(expected, abs=2e-4)
    by_rank = [each.logprob for each in sorted(position.values(), key=lambda each: each.rank)]
    assert by_rank == sorted(by_rank, reverse=True)
    assert {each.rank for each in position.values()} == set(range(1, len(expected) + 1))


@pytest.mark.parametrize("mode", OTHER_MODES)
def test_values_are_those_of_transformers_processors(tiny, tiny_folder, mode):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32).requires_grad_(False)
    llm = tiny(dtype="float32", logprobs_mode=mode, max_logprobs=-1)
    asked = {"max_tokens": 6, "logprobs": -1, "prompt_logprobs": -1, **RULES}
    # A greedy request has no temperature, and nothing is cut from its distribution.
    all_params = [SamplingParams(**asked, **DRAW), SamplingParams(**asked, **DRAW | {"temperature": 0})]
    finish = (lambda values: values) if mode.endswith("logits") else (lambda values: values.log_softmax(0))
    for params, result in zip(all_params, llm.generate([ids_prompt(PROMPT)] * 2, all_params, False), strict=True):
        (output,) = result.outputs
        ids = torch.tensor([PROMPT + output.token_ids])
        logits = model(ids).logits[0]
        for position, row in zip(result.prompt_logprobs[1:], logits, strict=False):
            assert_lists(position, finish(row))
        for length, position in enumerate(output.logprobs, len(PROMPT)):
            row = logits[length - 1]
            if mode.startswith("processed"):
                (row,) = processors(params.temperature > 0)(ids[:, :length], row[None])
            assert_lists(position, finish(row))
        chosen = [position[token].logprob for token, position in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == sum(chosen)


def mixed_params():
    return [
        SamplingParams(max_tokens=20, logprobs=3, n=2, **RULES, **DRAW),
        greedy(40, logprobs=2, prompt_logprobs=1, ignore_eos=True),
        SamplingParams(max_tokens=8, logprobs=2, num_beams=3, n=3, **RULES),
        SamplingParams(max_tokens=8, logprobs=2, top_k=1, temperature=2, seed=0),
    ]


@pytest.mark.parametrize("mode", OTHER_MODES)
def test_the_same_tokens_come_in_any_mode_and_the_same_values_in_any_company(tiny, like, eager_drafts, mode):
    all_params, prompt = mixed_params(), ids_prompt(PROMPT * 3)
    default, llm = tiny(), tiny(logprobs_mode=mode)
    alone = [generate_one(llm, prompt, params).outputs for params in all_params]
    for outputs, params in zip(alone, all_params, strict=True):
        expected = generate_one(default, prompt, params).outputs
        # Nothing processes the logits of a greedy request without rules.
        assert (outputs == expected) == (mode == "processed_logprobs" and params is all_params[1])
        assert [(each.token_ids, each.score) for each in outputs] == like([(e.token_ids, e.score) for e in expected])
    beams = BeamSearchParams(3, 5)
    found, expected = (
        [beam.score for beam in each.beam_search([prompt], beams)[0].sequences] for each in (llm, default)
    )
    assert found == like(expected)
    assert llm.llm_engine.fingerprint() != default.llm_engine.fingerprint()

    crowded = tiny(logprobs_mode=mode, speculative_config={"method": "ngram"}, max_num_batched_tokens=24)
    assert [each.outputs for each in crowded.generate([prompt] * 4, all_params, False)] == like(alone)
    assert crowded.llm_engine.stats.num_draft_tokens > 0


@pytest.mark.backend("native")
def test_a_draft_model_guesses_as_well_in_any_mode(tiny, tiny_folder, eager_drafts):
    counts = set()
    for mode in ["raw_logprobs", *OTHER_MODES]:
        llm = tiny(logprobs_mode=mode, speculative_config={"model": str(tiny_folder)})
        generate_one(llm, ids_prompt(PROMPT), replace(mixed_params()[0], n=1))
        counts.add((llm.llm_engine.stats.num_draft_tokens, llm.llm_engine.stats.num_accepted_tokens))
    ((_, num_accepted),) = counts
    assert num_accepted > 0


@pytest.mark.backend("native")
def test_an_unknown_mode_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"logprobs_mode.*processed_logits"):
        tiny(logprobs_mode="processed")
