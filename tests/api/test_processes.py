"""Forks, threads and exits, each in a process of its own, where a hang or a crash shows."""

import subprocess
import sys

import pytest

OPENING = """
import asyncio, os, sys, threading, time, warnings
from treadle import LLM, AsyncLLM, EngineArgs, EngineStateError, SamplingParams

warnings.simplefilter("ignore", DeprecationWarning)
MODEL, OPTIONS = sys.argv[1], eval(sys.argv[2])
SHORT, LONG = (SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (9, 1000))

def answer(llm):
    return llm.generate("abab", SHORT, use_tqdm=False)[0].outputs[0].token_ids

def keep_busy(llm):
    def work():
        try:
            while True:
                llm.generate(["ab" * 9] * 8, LONG, use_tqdm=False)
        except EngineStateError:
            pass
    threading.Thread(target=work, daemon=True).start()
    while not llm.llm_engine.stats.num_steps:
        time.sleep(0.01)

def in_a_child(check):
    if (child := os.fork()) == 0:
        # An ordinary exit, so that the finalisers run.
        sys.exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""
SCRIPTS = {
    "a fork while another thread steps": """
llm = LLM(MODEL, **OPTIONS)
expected = answer(llm)
keep_busy(llm)
for _ in range(3):
    in_a_child(lambda: answer(llm) == expected)
assert answer(llm) == expected
""",
    "a fork of an AsyncLLM with a stream in flight": """
async def stream(params, name):
    return [output async for output in llm.generate("abab", params, name)][-1].outputs[0].token_ids

llm = AsyncLLM(EngineArgs(MODEL, **OPTIONS))
expected = asyncio.run(stream(SHORT, "first"))
other = threading.Thread(target=lambda: asyncio.run(stream(LONG, "long")))
other.start()
time.sleep(0.02)
in_a_child(lambda: asyncio.run(stream(SHORT, "child")) == expected and not llm.llm_engine.has_unfinished_requests())
other.join()
""",
    "two engines under several threads, and an exit in their midst": """
from concurrent.futures import ThreadPoolExecutor

engines = [LLM(MODEL, **OPTIONS) for _ in range(2)]
expected = answer(engines[0])
for llm in engines:
    keep_busy(llm)
with ThreadPoolExecutor(6) as pool:
    assert list(pool.map(answer, engines * 6)) == [expected] * 12
""",
}


def run(script, folder, options):
    command = [sys.executable, "-c", OPENING + script, folder, repr(options)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("layout", ["one rank", "two ranks", "a draft model"])
def test_it_neither_hangs_nor_crashes(tiny_folder, name, layout):
    options = {
        "two ranks": {"tensor_parallel_size": 2},
        "a draft model": {"speculative_config": {"model": str(tiny_folder)}},
    }
    run(SCRIPTS[name], tiny_folder, options.get(layout, {}))


def test_a_child_is_refused_its_parents_worker_processes_and_leaves_them_alone(tiny_folder):
    script = """
def is_refused():
    try:
        answer(llm)
    except EngineStateError as error:
        return "forked" in str(error)

llm = LLM(MODEL, **OPTIONS)
expected = answer(llm)
in_a_child(is_refused)
assert answer(llm) == expected
"""
    run(script, tiny_folder, {"pipeline_parallel_size": 2})
