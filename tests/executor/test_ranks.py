"""Several ranks on one host: threads on the native back end, and processes on torch or in a pipeline."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import httpx
import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

from benchmarks.servers import running
from tests.support import (
    SMOL,
    TREADLE,
    all_logits,
    generate_one,
    greedy,
    has_ended,
    random_ids,
    save_tiny_model,
    wait_until,
)
from treadle import LLM, CacheConfig, ConfigError, EngineStateError, InferEngine, SamplingParams, TokenGenerator
from treadle.backends.cpu.backend import CpuBackend
from treadle.checkpoint.hub import Repository
from treadle.executor import machine
from treadle.executor.ranks.threads import cpus_by_rank

WIDE = {"intermediate_size": 200, "attention_bias": True, "mlp_bias": True}
PROMPT = "a prompt that is longer than a block"
SAMPLES = SamplingParams(n=3, seed=1, top_p=0.9, logprobs=2, prompt_logprobs=1)


@pytest.mark.parametrize("num_ranks", [2, 3])
def test_ranks_give_the_logits_of_one_and_hold_their_share(smol, num_ranks):
    token_ids, whole = list(range(1000, 1100)), smol.llm_engine.infer_engine
    engine = InferEngine.from_pretrained(SMOL, dtype="float32", tensor_parallel_size=num_ranks)
    np.testing.assert_allclose(all_logits(engine, token_ids), all_logits(whole, token_ids), atol=1e-3, rtol=0)
    smol.reset_prefix_cache()
    # Two ranks cannot split three KV heads evenly.
    np.testing.assert_allclose(engine._weight_bytes_by_rank, whole.weight_bytes / num_ranks, rtol=0.07)


@pytest.mark.parametrize(
    ("model_type", "options", "num_ranks"),
    [
        ("llama", WIDE, 2),
        ("llama", WIDE | {"tie_word_embeddings": True}, 5),
        ("llama", WIDE | {"num_key_value_heads": 1}, 4),
        ("gpt2", {}, 2),
        ("gpt2", {}, 3),
    ],
)
def test_uneven_and_replicated_heads_and_biases(tmp_path, model_type, options, num_ranks):
    save_tiny_model(tmp_path, model_type, **options)
    one, several = (
        InferEngine.from_pretrained(tmp_path, dtype="float32", tensor_parallel_size=n) for n in (1, num_ranks)
    )
    np.testing.assert_allclose(
        all_logits(several, random_ids(300)), all_logits(one, random_ids(300)), atol=1e-4, rtol=0
    )


def test_each_rank_keeps_its_slice(tmp_path):
    save_tiny_model(tmp_path, **WIDE)
    tensors = load_file(tmp_path / "model.safetensors")
    first, second = InferEngine.from_pretrained(tmp_path, tensor_parallel_size=2).state_dict()
    assert first.keys() == tensors.keys()
    for name, tensor in tensors.items():
        is_summed = "o_proj" in name or "down_proj" in name
        if "norm" in name or (is_summed and name.endswith("bias")):
            assert (name in second) != is_summed
            np.testing.assert_array_equal(first[name], tensor)
        else:
            np.testing.assert_array_equal(np.concatenate([first[name], second[name]], int(is_summed)), tensor)


@pytest.mark.parametrize("layout", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_a_live_engine_takes_new_weights_and_a_new_cache(tiny, tmp_path, layout):
    save_tiny_model(tmp_path, dtype="float16")
    with tiny(quantization="q8", **layout) as llm, LLM(tmp_path, quantization="q8", **layout) as fresh:
        expected = generate_one(fresh, PROMPT, greedy(logprobs=1)).outputs
        assert generate_one(llm, PROMPT, greedy(logprobs=1)).outputs != expected
        llm.load_weights(load_file(tmp_path / "model.safetensors"))
        for cache in (CacheConfig(num_blocks=4), CacheConfig("static"), CacheConfig(block_size=32)):
            llm.llm_engine.reset_cache(cache)
            assert generate_one(llm, PROMPT, greedy(logprobs=1)).outputs == expected


@pytest.mark.parametrize("options", [{"quantization": "q4"}, {"backend": "torch"}], ids=str)
def test_stages_give_the_same_bits_as_one_and_read_only_their_files(tmp_path, options):
    save_tiny_model(tmp_path, num_hidden_layers=5, tie_word_embeddings=True, shard_size="100KB", dtype="bfloat16")
    expected = generate_one(LLM(tmp_path, num_threads=1, **options), PROMPT, SAMPLES)
    with LLM(tmp_path, pipeline_parallel_size=3, num_threads=1, **options) as llm:
        found, engine = generate_one(llm, PROMPT, SAMPLES), llm.llm_engine.infer_engine
        assert (found.outputs, found.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
        assert ["model.embed_tokens.weight" in state for state in engine.state_dict()] == [True, False, True]
        files = [Repository(str(tmp_path)).weight_files(state) for state in engine.state_dict()]
        assert all(len(each) < len(list(tmp_path.glob("*.safetensors"))) for each in files)


@pytest.mark.parametrize(("num_ranks", "num_stages"), [(3, 1), (2, 2)])
def test_torch_ranks_give_the_logits_and_the_tokens_of_one(tmp_path, num_ranks, num_stages):
    save_tiny_model(tmp_path, **WIDE)
    layout = {"tensor_parallel_size": num_ranks, "pipeline_parallel_size": num_stages, "num_threads": 1}
    with LLM(tmp_path, dtype="float32") as one, LLM(tmp_path, dtype="float32", backend="torch", **layout) as several:
        answers = [[each.token_ids for each in generate_one(llm, PROMPT, SAMPLES).outputs] for llm in (one, several)]
        logits = [all_logits(llm.llm_engine.infer_engine, random_ids(100)) for llm in (one, several)]
    assert answers[0] == answers[1]
    np.testing.assert_allclose(*logits, atol=1e-4, rtol=0)


def test_the_token_generator_and_the_server_take_ranks(tiny_folder):
    prompt = random_ids(20)
    expected = list(TokenGenerator(tiny_folder, 2).generate(prompt, temperature=0, max_tokens=9))
    with running([TREADLE, "serve", tiny_folder, "-tp", 2]) as server:
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 9, "return_token_ids": True}
        assert httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize("failure", [MemoryError("rank 1 is full"), None], ids=["an error", "Ctrl-C"])
def test_a_failing_rank_fails_the_call_and_the_next_works(tiny_folder, monkeypatch, failure):
    engine, forward = InferEngine.from_pretrained(tiny_folder, tensor_parallel_size=3), CpuBackend.forward
    expected = all_logits(engine, random_ids(40))

    def fail_on_one_rank(backend, inputs, pause):
        if threading.current_thread().name == "treadle-rank-1":
            time.sleep(0.1)
            if failure:
                raise failure
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        return forward(backend, inputs, pause)

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "forward", fail_on_one_rank)
        with pytest.raises(type(failure) if failure else KeyboardInterrupt):
            all_logits(engine, random_ids(40))
    np.testing.assert_array_equal(all_logits(engine, random_ids(40)), expected)


def test_a_killed_process_gives_its_rank_and_ends_the_others(tiny):
    llm = tiny(backend="torch", tensor_parallel_size=2)
    processes = [child.process for child in llm.llm_engine.infer_engine._ranks._children]
    processes[1].kill()
    for _ in range(2):
        with pytest.raises(EngineStateError, match="rank 1 died: it got signal 9"):
            generate_one(llm, PROMPT, greedy())
    assert all(process.poll() is not None for process in processes)


def test_workers_end_with_a_parent_that_is_killed(tiny_folder):
    script = (
        f"import treadle; llm = treadle.LLM({str(tiny_folder)!r}, pipeline_parallel_size=2); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        listening = [
            each.laddr.ip for worker in workers for each in worker.net_connections() if each.status == "LISTEN"
        ]
        parent.kill()
    assert len(workers) == 2
    assert set(listening) == {"127.0.0.1"}
    wait_until(lambda: all(has_ended(worker) for worker in workers))


def test_child_processes_start_although_sys_path_holds_a_path_object(tiny_folder):
    program = f"""
import pathlib, sys, treadle
sys.path.append(pathlib.Path("lib"))
llm = treadle.LLM({str(tiny_folder)!r}, pipeline_parallel_size=2)
print(llm.generate("a", treadle.SamplingParams(structured_outputs={{"choice": ["fine"]}}))[0].outputs[0].text)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "fine\n"


def test_threads_end_when_the_engine_is_collected(tiny):
    gc.collect()
    before, llm = set(threading.enumerate()), tiny(tensor_parallel_size=2)
    generate_one(llm, PROMPT, greedy())
    threads = set(threading.enumerate()) - before
    del llm
    gc.collect()
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_ranks_are_pinned_to_numa_nodes(tiny_folder, monkeypatch):
    monkeypatch.setattr(machine, "numa_nodes", lambda: [{0}, {1}, {2}, {3}])
    assert cpus_by_rank(2) == [{0, 1}, {2, 3}]
    assert cpus_by_rank(6) == [{0}, {0}, {1}, {2}, {2}, {3}]
    if hasattr(os, "sched_getaffinity") and len(cpus := sorted(os.sched_getaffinity(0))) > 1:
        monkeypatch.setattr(machine, "numa_nodes", lambda: [{cpus[0]}, {cpus[1]}])
        engine = InferEngine.from_pretrained(tiny_folder, tensor_parallel_size=2)
        assert engine._ranks.call(lambda _: os.sched_getaffinity(0)) == [{cpus[0]}, {cpus[1]}]
        assert sorted(os.sched_getaffinity(0)) == cpus


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tensor_parallel_size": 7}, "6 attention heads"),
        ({"tensor_parallel_size": 5}, "100 wide"),
        ({"pipeline_parallel_size": 3}, "2 layers"),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, "native back end"),
        ({"distributed_executor_backend": "ray", "device": "auto"}, "'cpu' or 'cuda'"),
        ({"tensor_parallel_size": 0}, "positive"),
        ({"tensor_parallel_size": 10**6}, "at most 256"),
    ],
)
def test_an_impossible_layout_is_refused(tiny, layout, message):
    with pytest.raises(ConfigError, match=message):
        tiny(**layout)
