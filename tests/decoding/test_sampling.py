import json
import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers

from tests.support import copy_model, edit_json, generate_one, greedy, ids_prompt, random_ids, samples
from treadle import LLM, CheckpointError, InvalidRequestError, RequestOutputKind, SamplingParams

THE, EOS = 262, 50256


def answer(llm, prompt="Once upon a time", **fields):
    return generate_one(llm, prompt, SamplingParams(**{"temperature": 0, **fields})).outputs[0]


def streamed(llm, prompt, params):
    engine, outputs = llm.llm_engine, []
    engine.add_request("streamed", prompt, params.replace(output_kind=RequestOutputKind.DELTA))
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def assert_same_logprobs(ours, recorded):
    assert (ours is None) == (recorded is None)
    for position, expected in zip(ours or (), recorded or (), strict=True):
        found = position and {str(token): [each.logprob, each.rank] for token, each in position.items()}
        assert found == (expected and {token: pytest.approx(pair, abs=1e-3) for token, pair in expected.items()})


def test_what_vllm_returned(smol):
    cases = [json.loads(line) for line in samples("vllm-outputs.jsonl").read_text().splitlines()]
    results = smol.generate([case["prompt"] for case in cases], [SamplingParams(**case["params"]) for case in cases])
    for case, result in zip(cases, results, strict=True):
        (output,) = result.outputs
        assert result.prompt_token_ids == case["prompt_token_ids"]
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(output, name) == case[name], case
        assert_same_logprobs(output.logprobs, case["logprobs"])
        assert_same_logprobs(result.prompt_logprobs, case["prompt_logprobs"])


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": ["e th"]}, " th", "stop"),
        ({"stop": ["e th"], "include_stop_str_in_output": True}, " the th", "stop"),
        ({"stop": ["the the", "he t"]}, " t", "stop"),
        ({"stop": [" the the end"], "max_tokens": 2}, " the the", "length"),
        ({"stop": ["he"], "min_tokens": 2}, " the the t", "stop"),
    ],
)
def test_stop_strings_streamed_or_not(gpt2, fields, text, reason):
    params = SamplingParams(temperature=0, logit_bias={THE: 100}, **fields)
    output = generate_one(gpt2, "Hello", params).outputs[0]
    assert (output.text, output.finish_reason) == (text, reason)
    assert "".join(each.outputs[0].text for each in streamed(gpt2, "Hello", params)) == text


def test_min_tokens_counts_output_only(gpt2):
    output = answer(gpt2, ids_prompt([THE] * 20), logit_bias={EOS: 100}, min_tokens=3)
    assert [token == EOS for token in output.token_ids] == [False, False, False, True]


def test_eos_is_the_union_of_all_that_declare_one(tiny_folder, tmp_path):
    folder = copy_model(tiny_folder, tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=[0, 70])
    edit_json(folder / "config.json", eos_token_id=80)
    llm = LLM(folder)
    for token in (0, 70, 80, 1):
        output = answer(llm, logit_bias={token: 100})
        assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([token], "", "stop", None)
        assert answer(llm, logit_bias={token: 100}, ignore_eos=True).token_ids == [token] * 16
        assert len(answer(llm, logit_bias={token: 100}, min_tokens=2).token_ids) == 3


def test_suppressed_tokens_are_never_written(tiny, tiny_folder, tmp_path, engine_options):
    folder, prompt = copy_model(tiny_folder, tmp_path), random_ids(8)
    suppressed = answer(tiny(), ids_prompt(prompt)).token_ids[::3]
    edit_json(folder / "generation_config.json", suppress_tokens=[*suppressed, 10**6])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([list(prompt)]), do_sample=False, max_new_tokens=16)[0, len(prompt) :]
    llm = LLM(folder, generation_config="vllm", **engine_options)
    assert answer(llm, ids_prompt(prompt)).token_ids == expected.tolist()
    assert set(suppressed).isdisjoint(answer(llm, ids_prompt(prompt), num_beams=3).token_ids)
    edit_json(folder / "generation_config.json", suppress_tokens=["<audio|>"])
    with pytest.raises(CheckpointError, match="suppress_tokens"):
        LLM(folder)


def test_generation_config_supplies_defaults_only_when_no_params_are_given(tiny_folder, tmp_path, like):
    folder = copy_model(tiny_folder, tmp_path)
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=7)
    llm = LLM(folder)
    assert llm.generate("hi")[0].outputs == like(llm.generate("hi", greedy(7))[0].outputs)
    assert answer(llm, "hi", temperature=1, seed=0).token_ids != answer(llm, "hi").token_ids


@pytest.mark.parametrize("fields", [{"temperature": 1e-8}, {"temperature": 1e-45}, {"temperature": 1, "top_p": 1e-9}])
def test_vanishing_settings_give_the_greedy_text(gpt2, fields):
    assert answer(gpt2, **fields).text == answer(gpt2).text


def test_seeds(tiny):
    def draw(llm, **fields):
        return [
            tuple(each.token_ids) for each in generate_one(llm, "hi", SamplingParams(min_tokens=16, **fields)).outputs
        ]

    llm = tiny()
    assert draw(llm, seed=0) == draw(llm, seed=0) != draw(llm, seed=1)
    assert draw(llm) != draw(llm)
    assert draw(llm, seed=5, n=3) == draw(llm, seed=5, n=3)
    assert len(set(draw(llm, seed=5, n=3))) == 3
    first, second = ([draw(seeded), draw(seeded)] for seeded in (tiny(seed=3), tiny(seed=3)))
    assert first == second
    assert first[0] != first[1]


def test_pairs_of_samples_follow_the_models_joint_distribution(tiny):
    """This would show noise that is shared between positions, between samples or between seeds."""
    llm, allowed, count = tiny(max_logprobs=-1), [40, 41, 42], 6000

    def distribution(prompt):
        row = answer(llm, ids_prompt(prompt), logprobs=-1, max_tokens=1).logprobs[0]
        weights = {token: math.exp(row[token].logprob / 3) for token in allowed}
        return {token: weight / sum(weights.values()) for token, weight in weights.items()}

    expected = {(a, b): count * p * q for a, p in distribution([9]).items() for b, q in distribution([9, a]).items()}
    params = [
        SamplingParams(n=60, seed=seed, temperature=3, max_tokens=2, allowed_token_ids=allowed) for seed in range(100)
    ]
    observed = Counter(
        tuple(each.token_ids) for result in llm.generate([ids_prompt([9])] * 100, params) for each in result.outputs
    )
    # Exceeded once in 10,000 tries, at eight degrees of freedom.
    assert sum((observed[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 31.8


def test_truncation_leaves_logprobs_alone(gpt2, like):
    truncated = answer(gpt2, temperature=0.5, top_k=1, logprobs=5).logprobs
    assert truncated == like(answer(gpt2, logprobs=5).logprobs)
    assert all(
        len(position) == 5 and all(math.isfinite(each.logprob) for each in position.values()) for position in truncated
    )


@pytest.mark.backend("native")
def test_scoring_gives_the_generations_own_logprobs_despite_the_prefix_cache(tiny, like):
    llm, prompt = tiny(quantization="q8", max_num_batched_tokens=32), random_ids(70)
    output = answer(llm, ids_prompt(prompt), temperature=1, logprobs=2, max_tokens=30, ignore_eos=True)
    whole, scoring = ids_prompt(prompt + output.token_ids), SamplingParams(max_tokens=0, prompt_logprobs=2)
    first, second = (generate_one(llm, whole, scoring) for _ in range(2))
    assert first.prompt_logprobs == like(second.prompt_logprobs)
    assert (first.prompt_logprobs[0], first.prompt_logprobs[70:]) == like((None, output.logprobs))
    assert (first.outputs[0].token_ids, first.outputs[0].finish_reason) == ([], "length")
    slices = [each.prompt_logprobs for each in streamed(llm, whole, scoring)]
    assert [len(each) for each in slices] == [33, 32, 32, 3]
    assert [entry for each in slices for entry in each] == like(first.prompt_logprobs)


def test_echo_puts_the_prompt_in_front_once(gpt2, like):
    plain = generate_one(gpt2, "Hello there", greedy(3, logprobs=1, prompt_logprobs=1))
    echoed = answer(gpt2, "Hello there", max_tokens=3, logprobs=1, echo=True)
    assert echoed.text == "Hello there" + plain.outputs[0].text
    assert echoed.token_ids == plain.prompt_token_ids + plain.outputs[0].token_ids
    assert echoed.logprobs == like(plain.prompt_logprobs + plain.outputs[0].logprobs)


def test_bad_words_and_repeated_ngrams_are_banned(smol):
    assert "young man" in answer(smol).text
    text = answer(smol, bad_words=["young man"]).text
    assert "young" in text
    assert "young man" not in text
    tokens = answer(smol, "a b a b", no_repeat_ngram_size=2, max_tokens=30).token_ids
    assert len(set(pairwise(tokens))) == len(tokens) - 1


@pytest.mark.parametrize("beams", [1, 2])
def test_rules_that_leave_no_token_end_only_their_request(tiny, beams):
    impossible = SamplingParams(allowed_token_ids=[1], min_tokens=1, num_beams=beams)
    stuck, fine = (each.outputs[0] for each in tiny().generate(["a", "b"], [impossible, greedy(ignore_eos=True)]))
    assert (stuck.finish_reason, stuck.stop_reason, len(fine.token_ids)) == ("abort", "no token was allowed", 16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", 1.5),
        ("n", 0),
        ("n", 1025),
        ("n", True),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("seed", 2**70),
        ("stop", [""]),
        ("stop", 5),
        ("stop", 0),
        ("stop", ["a"] * 257),
        ("bad_words", [" "]),
        ("ignore_eos", "yes"),
        ("stop_token_ids", [259]),
        ("stop_token_ids", [-1]),
        ("logit_bias", {259: 1}),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: 10**400}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [259]),
        ("logprobs", 21),
        ("logprobs", -1),
        ("prompt_logprobs", 21),
        ("num_beam_groups", 2),
        ("best_of", 2),
        ("top_k", math.inf),
    ],
)
def test_bad_parameters_are_refused_by_name(tiny, name, value):
    llm = tiny()
    with pytest.raises(InvalidRequestError, match=name) as refusal:
        llm.generate("hi", SamplingParams(**{name: value}))
    assert refusal.value.parameter == name
    assert answer(llm).finish_reason
