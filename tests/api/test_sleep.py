"""A whole engine pauses, takes new weights, gives its memory back, and goes on."""

import asyncio
import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file

from tests.lora.adapter_files import lora_request, write_adapter
from tests.support import (
    copy_model,
    edit_tensors,
    generate_one,
    greedy,
    ids_prompt,
    random_ids,
    run_to_end,
    save_tiny_model,
    wait_until,
)
from treadle import LLM, AsyncLLM, EngineArgs, SamplingParams, TokenGenerator
from treadle.errors import ConfigError, EngineStateError
from treadle.executor import ledger

native_only = pytest.mark.backend("native")
PROMPT = random_ids(40)
PARAMS = greedy(40, logprobs=1, ignore_eos=True)
NORM = "model.norm.weight"


def answer(llm, prompt=PROMPT, params=PARAMS):
    return generate_one(llm, ids_prompt(prompt), params).outputs[0]


@pytest.fixture
def doubled(tiny_folder):
    return {name: 2 * tensor for name, tensor in load_file(tiny_folder / "model.safetensors").items()}


class Rollouts:
    """An `AsyncLLM` whose steps a test can count out."""

    def __init__(self, folder, **options):
        self.llm = AsyncLLM(EngineArgs(folder, **options))
        self.steps = threading.Semaphore(0)
        self._is_counted = True
        executor = self.llm.llm_engine.infer_engine
        forward = executor.forward
        executor.forward = lambda inputs: (self._is_counted and self.steps.acquire(), forward(inputs))[1]

    def start(self, request_id, **options):
        async def last():
            return [each async for each in self.llm.generate(ids_prompt(PROMPT), PARAMS, request_id, **options)][-1]

        return asyncio.create_task(last())

    async def pause_midway(self, **options):
        """Returns a request that was under way when the pause began, and one that came just after that."""
        earlier = self.start("earlier")
        self.steps.release(20)
        await asyncio.to_thread(wait_until, lambda: self.llm.llm_engine.stats.num_steps == 20)
        pausing = asyncio.create_task(self.llm.pause_generation(**options))
        later = self.start("later")
        await asyncio.sleep(0)
        self.run_freely()
        await pausing
        return earlier, later

    def run_freely(self):
        self._is_counted = False
        self.steps.release()

    async def assert_stands_still(self):
        before = self.llm.llm_engine.stats.num_steps
        await asyncio.sleep(0.05)
        assert await self.llm.is_paused()
        assert self.llm.llm_engine.stats.num_steps == before


@pytest.fixture
def run(tiny_folder):
    def run(test, **options):
        rollouts = Rollouts(tiny_folder, **options)
        try:
            return asyncio.run(asyncio.wait_for(test(rollouts, rollouts.llm), 60))
        finally:
            rollouts.run_freely()
            rollouts.llm.shutdown()

    return run


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "abort"),
        ({"mode": "wait"}, "length"),
        ({"wait_for_inflight_requests": True}, "length"),
        ({"mode": "keep"}, None),
        ({"mode": "keep", "clear_cache": False}, None),
    ],
)
def test_a_pause_deals_with_earlier_requests_and_later_ones_queue(tiny_folder, run, options, reason):
    expected = answer(LLM(tiny_folder))

    async def test(rollouts, llm):
        earlier, later = await rollouts.pause_midway(**options)
        await rollouts.assert_stands_still()
        if reason:
            assert (await earlier).outputs[0].finish_reason == reason
        assert (earlier.done(), later.done()) == (bool(reason), False)
        num_computed = llm.llm_engine.stats.num_computed_tokens
        await llm.resume_generation()
        assert not await llm.is_paused()
        assert (await later).outputs[0] == expected
        assert ((await earlier).outputs[0] == expected) == (reason != "abort")
        # Two requests have at most 40 tokens each to generate, and a prompt is 40 more.
        assert (llm.llm_engine.stats.num_computed_tokens - num_computed < 79) == ("clear_cache" in options)

    run(test)


@pytest.mark.parametrize("speculation", [None, {"method": "ngram"}])
def test_kept_requests_go_on_under_new_weights_and_nothing_stale_is_found(
    tiny_folder, tmp_path, run, doubled, speculation
):
    old, new = LLM(tiny_folder), LLM(tiny_folder)
    new.load_weights(doubled)

    async def test(rollouts, llm):
        earlier, later = await rollouts.pause_midway(mode="keep", clear_cache=False)
        count = len(llm.llm_engine.core.find("earlier").whole_output().outputs[0].token_ids)
        await llm.load_weights(iter(doubled.items()))
        await llm.resume_generation()
        return count, (await earlier).outputs[0], (await later).outputs[0]

    count, earlier, later = run(test, prefix_cache_dir=tmp_path, speculative_config=speculation)
    assert 20 <= count < 40
    assert earlier.logprobs[:count] == answer(old).logprobs[:count]
    assert earlier.logprobs[count:] == answer(new, PROMPT + earlier.token_ids[:count]).logprobs[: 40 - count]
    assert later == answer(new)
    # The disk has blocks of the same tokens under both weights.
    tokens = PROMPT + earlier.token_ids
    for weights, expected in [({}, old), (doubled, new)]:
        with LLM(tiny_folder, prefix_cache_dir=tmp_path) as restarted:
            restarted.load_weights(weights)
            result = generate_one(restarted, ids_prompt(tokens), PARAMS)
        assert result.num_cached_tokens >= 48
        assert result.outputs[0] == answer(expected, tokens)


def test_weights_need_a_pause_and_an_adapter_does_not(tiny_folder, tmp_path, run, doubled):
    write_adapter(tmp_path, tiny_folder)
    adapter = lora_request(tmp_path)
    (expected,) = LLM(tiny_folder, enable_lora=True).generate(ids_prompt(PROMPT), PARAMS, False, lora_request=adapter)

    async def test(rollouts, llm):
        running = rollouts.start("running")
        await asyncio.sleep(0)
        with pytest.raises(EngineStateError, match="unfinished"):
            await llm.load_weights(doubled)
        rollouts.run_freely()
        await llm.sleep(2, mode="keep")
        assert await llm.add_lora(adapter)
        assert await llm.reset_prefix_cache()
        queued, dropped = rollouts.start("queued", lora_request=adapter), rollouts.start("dropped")
        await rollouts.assert_stands_still()
        await llm.abort("dropped")
        assert (await dropped).outputs[0].finish_reason == "abort"
        with pytest.raises(EngineStateError, match="wake_up"):
            await llm.resume_generation()
        assert await llm.wake_up()
        assert (await queued).outputs == expected.outputs != (await running).outputs
        # The back end loses the adapter that it now has.
        await llm.sleep(2)
        await llm.wake_up()
        assert (await rollouts.start("again", lora_request=adapter)).outputs == expected.outputs

    run(test, enable_lora=True)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_sleeping_engine_refuses_to_block_and_wakes_as_it_was(tiny, level):
    llm = tiny(enable_sleep_mode=True)
    before = answer(llm), llm.llm_engine.fingerprint()
    llm.sleep(level)
    llm.sleep(level)
    assert llm.is_sleeping()
    with pytest.raises(EngineStateError, match="asleep"):
        answer(llm)
    assert llm.llm_engine.fingerprint() == before[1]
    assert llm.wake_up(["scheduling"]) == (level == 0)
    assert llm.wake_up(["kv_cache"]) == (level == 0)
    assert llm.wake_up(["weights"])
    assert not llm.is_sleeping()
    assert generate_one(llm, ids_prompt(PROMPT), PARAMS).num_cached_tokens == (0 if level else 32)
    assert (answer(llm), llm.llm_engine.fingerprint()) == before


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {"quantization": "q4", "weight_cache_bytes": 0}),
        ("qwen3", {"quantization": "q8", "tensor_parallel_size": 2}),
        ("qwen3", {"cache_type": "static"}),
        ("qwen3_5_text", {}),
        ("gemma4_text", {}),
    ],
)
def test_kept_requests_of_every_kind_survive_the_deepest_sleep(tmp_path, eager_drafts, model_type, options):
    save_tiny_model(tmp_path, model_type)
    draft_model = {"speculative_config": {"model": str(tmp_path)}} if "tensor_parallel_size" in options else {}
    engine = LLM(tmp_path, **options, **draft_model).llm_engine
    all_params = [PARAMS, SamplingParams(max_tokens=9, logprobs=1, seed=0, structured_outputs={"regex": "[a-z]{7}"})]
    if "cache_type" not in options:
        all_params += [SamplingParams(max_tokens=9, n=3, seed=0), SamplingParams(max_tokens=9, num_beams=3)]

    def results(level=None):
        handles = [engine.add_request(str(n), ids_prompt(PROMPT), params) for n, params in enumerate(all_params)]
        for _ in range(4):
            engine.core.step()
        if level:
            engine.sleep(level, "keep")
            assert engine.step() == []
            engine.wake_up()
        run_to_end(engine)
        return [handle.whole_output().outputs for handle in handles]

    assert results() == results(1) == results(2)


@native_only
def test_sleep_can_finish_or_abort_what_is_under_way(tiny):
    engine = tiny().llm_engine
    for mode, reason in [("wait", "length"), ("abort", "abort")]:
        held, running = (engine.add_request(mode + name, "one", PARAMS) for name in ("held", "running"))
        held.pause()
        engine.sleep(1, mode)
        assert running.read_all()[0].finish_reason == reason
        engine.wake_up()
    for call, cause in [(lambda: engine.sleep(3), "level"), (lambda: engine.sleep(1, "drop"), "mode")]:
        with pytest.raises(ConfigError, match=cause):
            call()
    with pytest.raises(ConfigError, match="cache"):
        engine.wake_up(["cache"])
    assert not engine.is_sleeping()


@native_only
def test_a_call_on_another_thread_waits_while_its_request_is_kept(tiny):
    llm, params = tiny(), greedy(40, ignore_eos=True)
    with ThreadPoolExecutor(1) as pool:
        forward = llm.llm_engine.infer_engine.forward
        has_begun = threading.Event()

        def first_step(inputs):
            llm.llm_engine.infer_engine.forward = forward
            has_begun.set()
            wait_until(llm.is_sleeping)
            return forward(inputs)

        llm.llm_engine.infer_engine.forward = first_step
        future = pool.submit(answer, llm, PROMPT, params)
        has_begun.wait()
        llm.sleep(2, "keep")
        assert not future.done()
        llm.wake_up()
        assert future.result() == answer(llm, PROMPT, params)


@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_generator_does_not_wait_for_its_own_thread_to_wake_the_engine(tiny_folder, mode):
    generator = TokenGenerator(tiny_folder)
    tokens = generator.generate(PROMPT, temperature=0)
    next(tokens)
    generator.llm_engine.sleep(mode=mode)
    with pytest.raises(EngineStateError, match="wake_up"):
        next(tokens)


def test_replaced_weights_outlast_level_1_and_have_to_be_given_again_after_level_2(tiny, doubled):
    llm = tiny()
    llm.load_weights(doubled)
    expected = answer(llm), llm.llm_engine.fingerprint()
    llm.sleep(1)
    llm.wake_up()
    assert answer(llm) == expected[0]

    llm.sleep(2)
    assert not llm.wake_up(["weights"])
    norm = doubled.pop(NORM)
    llm.load_weights(doubled)
    for call in (lambda: llm.wake_up(["kv_cache"]), lambda: answer(llm), llm.llm_engine.fingerprint):
        with pytest.raises(EngineStateError, match=f"level=2.* 1 more tensors, such as {NORM}"):
            call()
    llm.load_weights({NORM: norm})
    assert llm.wake_up(["kv_cache"])
    assert (answer(llm), llm.llm_engine.fingerprint()) == expected


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_checkpoint_that_changed_during_the_sleep_is_not_read(tiny_folder, tmp_path, is_deleted):
    folder = copy_model(tiny_folder, tmp_path)
    llm = LLM(folder)
    expected = answer(llm)
    llm.sleep(2)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {NORM: 2 * tensors[NORM]})
    if is_deleted:
        shutil.rmtree(folder)
    with pytest.raises(EngineStateError, match="files have changed"):
        llm.wake_up()
    llm.load_weights(load_file(tiny_folder / "model.safetensors"))
    assert llm.wake_up()
    assert answer(llm) == expected


def test_memory_is_given_back_and_the_ledger_knows(tmp_path, engine_options):
    sizes = {"hidden_size": 64, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
    save_tiny_model(tmp_path, vocab_size=60_000, **sizes)
    gc.collect()

    def claimed():
        return sum(ledger.Claim(None).held_by_other_engines().values())

    of_others = claimed()
    llm = LLM(tmp_path, **engine_options | {"dtype": "float32"}, num_kv_blocks=64)
    llm.generate([ids_prompt(random_ids(127, seed)) for seed in range(8)], greedy(1), False)
    executor, process = llm.llm_engine.infer_engine, psutil.Process()
    awake = claimed()
    for level, num_bytes in [(1, executor.plan.cache_bytes), (2, executor.weight_bytes)]:
        assert num_bytes > 30e6
        before = process.memory_info().rss
        llm.sleep(level)
        assert before - process.memory_info().rss > 0.9 * num_bytes
        assert claimed() == (awake - num_bytes if level == 1 else of_others)
    llm.wake_up()
    assert claimed() == awake


@pytest.mark.backend("native")
@pytest.mark.parametrize("level", [None, 2])
def test_a_closed_engine_says_so_whether_or_not_it_was_asleep(tiny, level):
    llm = tiny()
    if level:
        llm.sleep(level)
    llm.close()
    engine = llm.llm_engine
    for call in (llm.wake_up, engine.sleeper.resume, lambda: llm.load_weights({}), lambda: engine.reset_cache(None)):
        with pytest.raises(EngineStateError, match="is closed"):
            call()
