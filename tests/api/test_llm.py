import functools
import gc
import itertools
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import (
    assert_no_block_is_held,
    generate_one,
    greedy,
    ids_prompt,
    interrupted_step,
    random_ids,
    run_to_end,
)
from treadle import (
    LLM,
    ConfigError,
    EngineArgs,
    EngineStateError,
    GenerationStatus,
    InvalidRequestError,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
    TokenGenerator,
)
from treadle.sampling_params import BeamSearchParams

ENDLESS = greedy(500, ignore_eos=True)


def test_a_real_model_answers_a_chat(smol):
    questions = ["What is the capital of France?", "What is the capital of Japan?"]
    results = smol.chat([[{"role": "user", "content": question}] for question in questions], greedy(12))
    assert "Paris" in results[0].outputs[0].text
    assert "Tokyo" in results[1].outputs[0].text
    times = results[0].metrics
    assert times.arrival_time <= times.first_scheduled_time < times.first_token_time < times.finished_time


def test_every_form_of_prompt(tiny, like):
    llm = tiny()
    token_ids = llm.get_tokenizer().encode("hi")
    prompts = ["hi", {"prompt": "hi"}, {"prompt_token_ids": token_ids}, {"prompt_token_ids": np.array(token_ids)}]
    first, *others = llm.generate(prompts, greedy())
    assert [other.outputs for other in others] == like([first.outputs] * 3)
    assert llm.generate([]) == []
    with pytest.raises(InvalidRequestError, match="4 prompts but 1 entries"):
        llm.generate(prompts, [greedy()])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (ids_prompt([]), "empty"),
        (ids_prompt([50257]), "id 50257, outside the vocabulary"),
        (ids_prompt([-1]), "outside the vocabulary"),
        (ids_prompt([262] * 1025), "1025 tokens, but the context holds 1024"),
        ({"prompt_token_ids": [1], "prompt": 5}, "must be a string"),
        ({"prompt_token_ids": [1.5]}, "integers"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "has an image, but this model takes only text"),
        ("a\ud800", "not valid Unicode"),
        pytest.param("a" * 10**7, "10000000 characters", id="huge"),
        (None, "a prompt is a string"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_is_run(gpt2, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        gpt2.generate(["fine", prompt])
    assert not gpt2.llm_engine.has_unfinished_requests()
    assert generate_one(gpt2, "fine", greedy(1)).finished


def test_an_answer_ends_with_the_context(gpt2):
    output = generate_one(gpt2, ids_prompt([262] * 1020), greedy(None)).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantization", "bitsandbytes"),
        ("block_size", 8),
        ("lora_dtype", "float16"),
        ("enable_tower_connector_lora", True),
        ("device", "tpu"),
        ("num_threads", 0),
        ("max_model_len", "long"),
        ("gpu_memory_utilization", 2),
        ("gpu_memory_utilization", "all"),
        ("max_logprobs", -2),
        ("seed", "x"),
        ("enable_prefix_caching", "false"),
    ],
)
def test_bad_engine_arguments_are_refused_by_name(tiny, name, value):
    with pytest.raises(ConfigError, match=name):
        tiny(**{name: value})


def test_vllms_harmless_keywords_are_accepted_and_closing_ends_the_engine(tiny):
    with tiny(
        enforce_eager=True,
        trust_remote_code=True,
        gpu_memory_utilization=0.9,
        dtype="float",
        enable_lora=False,
        seed=np.int64(1),
    ) as llm:
        assert llm.generate("hi", SamplingParams(best_of=1, max_tokens=5.0), lora_request=None)[0].finished
    with pytest.raises(EngineStateError, match="closed"):
        llm.generate("hi")


def test_threads_share_one_llm(tiny, like):
    llm, prompts = tiny(), [ids_prompt(random_ids(30, seed)) for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda prompt: generate_one(llm, prompt, greedy(40)).outputs, prompts))
    assert results == like([result.outputs for result in tiny().generate(prompts, greedy(40))])


def test_the_core_imports_neither_torch_nor_transformers(tiny_folder):
    script = (
        f"import sys, treadle; treadle.LLM({str(tiny_folder)!r}).chat([dict(role='user', content='hi')]);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        (RequestOutputKind.CUMULATIVE, [1, 2, 3]),
        (RequestOutputKind.DELTA, [1, 1, 1]),
        (RequestOutputKind.FINAL_ONLY, [3]),
    ],
)
def test_every_step_of_a_lone_request_has_an_output(tiny_folder, kind, lengths):
    engine, seen = LLMEngine.from_engine_args(EngineArgs(tiny_folder, max_num_batched_tokens=8)), []
    engine.add_request("a", ids_prompt(random_ids(50)), greedy(3, output_kind=kind, ignore_eos=True))
    with pytest.raises(InvalidRequestError, match="already in use"):
        engine.add_request("a", "again", greedy())
    while engine.has_unfinished_requests():
        seen.append(len(engine.step()[0].outputs[0].token_ids))
    assert (seen, engine.step()) == (lengths, [])


def test_stop_keeps_the_output_and_cancel_drops_it(tiny):
    engine = tiny().llm_engine
    stopped, cancelled, aborted = (engine.add_request(name, "hi", ENDLESS) for name in "abc")
    assert not stopped.can_read()
    engine.step(), engine.step()
    assert len(stopped.read()[0].token_ids) == 2
    assert (stopped.can_read(), stopped.read()) == (False, {})
    engine.step()
    stopped.stop(), cancelled.cancel(), engine.abort_request(["c", "unknown"])
    assert_no_block_is_held(engine)
    assert [each.status for each in (stopped, cancelled, aborted)] == [
        GenerationStatus.STOP,
        *[GenerationStatus.CANCEL] * 2,
    ]
    assert [(len(each.token_ids), each.finish_reason) for each in stopped.read().values()] == [(1, "abort")]
    assert len(stopped.read_all()[0].token_ids) == 3
    assert (cancelled.read(), cancelled.read_all()) == ({}, [])
    engine.add_request("a", "another", ENDLESS)
    assert [output.prompt for output in engine.step()] == ["another"]


def test_beams_are_delivered_only_at_the_end_and_samples_best_first(tiny):
    engine = tiny().llm_engine
    beams = engine.add_request("beams", "hi", SamplingParams(num_beams=3, n=2, ignore_eos=True))
    draws = engine.add_request("draws", "hi", SamplingParams(n=5, seed=0, ignore_eos=True))
    assert [output.request_id for output in engine.step()] == ["draws"]
    assert not beams.can_read()
    run_to_end(engine)
    assert list(beams.read()) == [0, 1]
    sums = [each.cumulative_logprob for each in draws.read_all()]
    assert sums == sorted(set(sums), reverse=True)


def test_a_request_may_end_while_the_model_is_computing_it(tiny, monkeypatch, like):
    engine = tiny().llm_engine
    prompt = ids_prompt(random_ids(40))
    leaving, staying = (engine.add_request(name, prompt, greedy(logprobs=0)) for name in "ab")
    forward = engine.infer_engine.forward
    monkeypatch.setattr(engine.infer_engine, "forward", lambda inputs: leaving.cancel() or forward(inputs))
    run_to_end(engine)
    assert staying.read_all() == like(generate_one(tiny(), prompt, greedy(logprobs=0)).outputs)
    assert_no_block_is_held(engine)


def test_token_generators_are_lazy_and_do_not_mix(tiny, tiny_folder, engine_options, like):
    generator, prompts = TokenGenerator(tiny_folder, **engine_options), [random_ids(9, seed) for seed in (1, 2)]
    expected = [
        each.outputs[0] for each in tiny().generate([ids_prompt(each) for each in prompts], greedy(20, logprobs=0))
    ]
    first, second = (generator.generate(prompt, temperature=0) for prompt in prompts)
    assert [(next(first), next(second)) for _ in range(20)] == list(
        zip(*(each.token_ids for each in expected), strict=True)
    )
    assert generator.llm_engine.stats.num_generated_tokens == 40
    del first, second
    assert not generator.llm_engine.has_unfinished_requests()

    tokens, logprobs = expected[0].token_ids, expected[0].logprobs
    pairs = list(generator.generate(prompts[0], stop_tokens=[tokens[3]], temperature=0, return_logprobs=True))
    assert pairs == like([(token, entry[token].logprob) for token, entry in zip(tokens[:4], logprobs, strict=False)])
    assert list(generator.generate(prompts[0], temperature=0, max_tokens=2)) == tokens[:2]


def test_chat_goes_through_generate_with_prompts_as_dictionaries(tiny_folder):
    class Logged(LLM):
        def generate(self, prompts, *rest):
            self.seen = prompts
            return super().generate(prompts, *rest)

    llm = Logged(tiny_folder)
    (result,) = llm.chat([{"role": "user", "content": "hi"}], greedy(1))
    assert llm.seen == [{"prompt": result.prompt, "prompt_token_ids": result.prompt_token_ids}]
    llm.beam_search(["hi"], BeamSearchParams(beam_width=2, max_tokens=1))
    assert llm.seen == ["hi"]


@pytest.mark.parametrize(
    ("template", "call", "expected"),
    [
        ("{{ messages[0].content }}", {"function": {"name": "f", "arguments": {"a": "é"}}}, '"arguments": {"a": "é"}'),
        ("{{ messages[0].content }}", {"name": "f"}, '{"name": "f", "arguments": {}}'),
        ("{{ messages[0] | tojson }}", {"name": "f"}, '"content": "", "tool_calls": [{"name": "f"}]'),
    ],
)
def test_an_earlier_call_is_in_the_prompt_once(tiny_folder, template, call, expected):
    messages = [{"role": "assistant", "tool_calls": [call]}]
    (result,) = LLM(tiny_folder).chat(messages, greedy(1), chat_template=template)
    assert expected in result.prompt
    assert result.prompt.count('"f"') == 1


def test_tools_reach_a_template_that_can_take_them_as_they_are(tiny_folder):
    llm, tools = LLM(tiny_folder), [{"type": "function", "function": {"name": "f"}}]
    (result,) = llm.chat(
        [{"role": "user", "content": "hi"}], greedy(1), tools=tools, chat_template="{{ tools|tojson }}"
    )
    assert json.loads(result.prompt) == tools


@pytest.mark.parametrize("fields", [{"n": 3}, {"num_beams": 2}, {"max_tokens": 0}], ids=str)
def test_ctrl_c_at_any_call_of_a_step_leaves_the_engine_usable(tiny_folder, fields):
    llm = LLM(tiny_folder, enable_prefix_caching=False)
    params = SamplingParams(**{"seed": 0, "max_tokens": 2, "ignore_eos": True} | fields)
    expected, core = generate_one(llm, "hi", params).outputs, llm.llm_engine.core

    def is_counted(frame):
        return "treadle" in frame.f_globals["__name__"]

    step = core.step
    for num_calls in range(2000):
        core.step = functools.partial(interrupted_step, step, itertools.count(num_calls, -1), is_counted)
        try:
            assert generate_one(llm, "hi", params).outputs == expected
            break
        except KeyboardInterrupt:
            assert not llm.llm_engine.has_unfinished_requests()
            assert_no_block_is_held(llm.llm_engine)
            core.take_news()
    assert 50 < num_calls < 1999


def test_dropping_an_engine_frees_its_weights_without_a_collection(tiny):
    llm = tiny(enable_lora=True)
    llm.chat([{"role": "user", "content": "Hello"}], greedy(2), use_tqdm=False)
    executor = weakref.ref(llm.llm_engine.infer_engine)
    gc.disable()
    try:
        del llm
        assert executor() is None
    finally:
        gc.enable()
