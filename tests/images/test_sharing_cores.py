"""The encoder's thread: beside other requests, and when things end."""

import asyncio
import functools
import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref
from inspect import CO_GENERATOR
from unittest import mock

import numpy as np
import pytest

from tests.images.asking import PARAMS, ask, prompt_with
from tests.images.tiny import picture, save_tiny_vlm
from tests.support import ROOT, assert_no_block_is_held, greedy, interrupted_step, run_to_end, wait_until
from treadle import LLM, AsyncLLM, EngineArgs, GenerationStatus
from treadle.executor.image_encoder import ImageEncoder

ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


class Gate:
    """While it is shut, a tile goes on for ever, and calls its `pause` as a real one does."""

    def __init__(self):
        self.is_open, self.is_reached, self.is_left = threading.Event(), threading.Event(), threading.Event()
        self.failures, self.tiles = [], []

    def encode(self, encoder, pixels, pause, encode=ImageEncoder.encode):
        self.is_reached.set()
        try:
            while not self.is_open.wait(0.001):
                pause()
        finally:
            self.is_left.set()
        self.tiles.append(pixels.tobytes())
        if self.failures:
            raise self.failures.pop()
        return encode(encoder, pixels, pause)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setattr(ImageEncoder, "encode", lambda *arguments: gate.encode(*arguments))
    yield gate
    gate.is_open.set()
    wait_until(lambda: not is_encoding())


def is_encoding():
    return any(thread.name == "treadle-images" for thread in threading.enumerate())


def start_within_a_tile(engine, gate, prompt):
    handle = engine.add_request("image", prompt, PARAMS)
    engine.core.step()
    assert gate.is_reached.wait(30)
    return handle


def test_a_stream_gets_all_its_tokens_while_the_encoder_is_within_a_tile(vlm_folder, gate):
    async def tokens_of(llm, prompt):
        return [each async for each in llm.generate(prompt, PARAMS, str(prompt))][-1].outputs

    async def main():
        llm = AsyncLLM(EngineArgs(vlm_folder()))
        seeing = asyncio.create_task(tokens_of(llm, prompt_with(0)))
        await asyncio.to_thread(gate.is_reached.wait, 30)
        text = await asyncio.wait_for(tokens_of(llm, "Only text"), 30)
        assert not gate.is_left.is_set()
        gate.is_open.set()
        answers = [text, await seeing]
        llm.shutdown()
        return answers

    assert asyncio.run(main()) == [ask(LLM(vlm_folder()), each).outputs for each in ("Only text", prompt_with(0))]


def test_the_native_plan_pauses_within_one_long_attention(tmp_path):
    """Up to the end of its attention the plan has fewer calls than this takes pauses."""
    save_tiny_vlm(tmp_path, "qwen3_5", vision={"depth": 1})
    llm = LLM(tmp_path, num_threads=1, max_model_len=512)
    ask(llm, prompt_with(0, model_type="qwen3_5"))
    encoder = llm.llm_engine._model.sight._encoder
    pixels = np.zeros((1536, 1536, 3), np.float32)

    def multiply_adds_within(num_pauses):
        before = sum(encoder._backend.multiply_adds().values())
        with pytest.raises(InterruptedError):
            encoder.encode(pixels, mock.Mock(side_effect=[None] * num_pauses + [InterruptedError]))
        return sum(encoder._backend.multiply_adds().values()) - before

    # On a busy machine, the first product alone may take a dozen pauses.
    done = next(filter(None, map(multiply_adds_within, (12, 48, 192))))
    # No product has run but those of the patches, and of the queries, keys and values.
    assert done <= 192**2 * (384 * 64 + 64 * 192)
    assert ask(llm, prompt_with(1, model_type="qwen3_5")).num_encoded_tiles == 1


@pytest.mark.parametrize("how", ["cancel", "pause", "close", "drop"])
def test_the_encoder_stops_within_a_tile_that_nobody_wants_any_more(vlm_folder, gate, how):
    engine = LLM(vlm_folder()).llm_engine
    handle, executor = start_within_a_tile(engine, gate, prompt_with(0)), weakref.ref(engine.infer_engine)
    if how == "drop":
        del engine, handle
        gc.collect()
    elif how == "close":
        engine.close()
        assert gate.is_left.is_set()
        assert handle.status is GenerationStatus.STOP
    else:
        getattr(handle, how)()
        assert not engine.step()
    wait_until(lambda: not is_encoding())
    assert not gate.tiles
    if how == "drop":
        gc.collect()
        assert executor() is None
    if how == "pause":
        gate.is_open.set()
        handle.resume()
        assert run_to_end(engine)["image"].outputs == ask(LLM(vlm_folder()), prompt_with(0)).outputs


def test_a_signals_handler_may_close_the_engine_from_within_a_step(vlm_folder, gate):
    engine = LLM(vlm_folder()).llm_engine
    start_within_a_tile(engine, gate, prompt_with(0))
    engine.add_request("text", "Only text", PARAMS)

    def close_and_exit(inputs):
        engine.close()
        sys.exit()

    engine.infer_engine.forward = close_and_exit
    with pytest.raises(SystemExit):
        engine.step()
    assert gate.is_left.is_set()


def test_small_images_overtake_a_large_one_and_do_not_starve_it(vlm_folder, gate):
    engine = LLM(vlm_folder()).llm_engine
    start_within_a_tile(engine, gate, prompt_with(picture().point(lambda _: 0)))
    for seed in range(9):
        engine.add_request(str(seed), prompt_with(seed, **ONE_TILE), PARAMS)
    engine.core.step()
    gate.is_open.set()
    run_to_end(engine)
    # The large image is black, so its tiles are all like the first.
    order = "".join("L" if each == gate.tiles[0] else "s" for each in gate.tiles)
    assert order == "LLsLsLLsssssss"


@pytest.mark.parametrize("error", [MemoryError(), ValueError("a fault")], ids=repr)
def test_a_failure_ends_only_the_requests_that_wanted_the_tile(vlm_folder, gate, error):
    llm = LLM(vlm_folder())
    engine = llm.llm_engine
    start_within_a_tile(engine, gate, prompt_with(0))
    prompts = {"twin": prompt_with(0, before="Also: "), "other": prompt_with(1), "text": "Only text"}
    handles = {name: engine.add_request(name, prompt, PARAMS) for name, prompt in prompts.items()}
    engine.core.step()
    gate.failures.append(error)
    gate.is_open.set()
    outputs = run_to_end(engine)
    for name in ("image", "twin"):
        (answer,) = outputs[name].outputs
        assert answer.finish_reason == "abort"
        assert f"an image could not be encoded: {type(error).__name__}" in answer.stop_reason
    alone = LLM(vlm_folder())
    for name in ("other", "text"):
        assert handles[name].whole_output().outputs == ask(alone, prompts[name]).outputs
    assert_no_block_is_held(engine)
    assert ask(llm, prompt_with(0)).outputs == ask(alone, prompt_with(0)).outputs


def test_a_thread_that_cannot_be_started_ends_only_requests_with_images(vlm_folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    llm = LLM(vlm_folder())
    ask(llm, prompt_with(0))
    wait_until(lambda: not is_encoding())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    seeing, text = llm.generate([prompt_with(1), "Only text"], PARAMS, use_tqdm=False)
    assert ("can't start" in seeing.outputs[0].stop_reason, text.outputs[0].finish_reason) == (True, "length")


def test_ctrl_c_at_any_call_of_a_step_with_an_image_leaves_the_engine_usable(vlm_folder):
    llm, prompt, params = LLM(vlm_folder(), enable_prefix_caching=False), prompt_with(0, **ONE_TILE), greedy(1)
    expected, core = ask(llm, prompt, params).outputs, llm.llm_engine.core

    def is_counted(frame):
        # A generator that is being closed would swallow it.
        return "treadle.engine" in frame.f_globals["__name__"] and not frame.f_code.co_flags & CO_GENERATOR

    step = core.step
    for num_calls in range(2000):
        core.step = functools.partial(interrupted_step, step, itertools.count(num_calls, -1), is_counted)
        try:
            assert ask(llm, prompt, params).outputs == expected
            break
        except KeyboardInterrupt:
            assert_no_block_is_held(llm.llm_engine)
            core.take_news()
            # It could not end if the step had kept its turn.
            wait_until(lambda: not is_encoding())
    assert 50 < num_calls < 1999


PROGRAM = """
import os, resource, signal, sys, threading, psutil
from treadle import LLM, SamplingParams
llm = LLM(sys.argv[1], num_threads=2, num_kv_blocks=300, hf_overrides={"max_position_embeddings": 4800})
engine, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
llm.generate("Only text", params, use_tqdm=False)
unwanted = "PIL", "treadle.executor.image_encoder", "treadle.models.vision", "treadle.images.families"
assert not [name for name in sys.modules if name.startswith(unwanted)], sys.modules.keys()

from tests.images.asking import prompt_with
from treadle.executor.image_encoder import ImageEncoder

def prompt(side, seed=0):
    settings = {"max_pixels": side**2, "min_pixels": side**2}
    return prompt_with(seed, model_type="qwen3_5", mm_processor_kwargs=settings)

def answer(prompt):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]

def start(prompt):
    is_within.clear()
    handle = engine.add_request("long", prompt, params)
    engine.core.step()
    assert is_within.wait(60)
    return handle

def encode(self, pixels, pause, encode=ImageEncoder.encode):
    is_within.set()
    return encode(self, pixels, pause)

is_within, ImageEncoder.encode = threading.Event(), encode
expected = answer(prompt(64))

handle = start(prompt(480))
child = os.fork()
while engine.has_unfinished_requests():
    engine.step()
assert handle.whole_output().outputs[0].finish_reason == "length"
llm.reset_prefix_cache()
assert answer(prompt(64)) == expected
if not child:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0

def encode_without_memory(self, pixels, pause):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE, -1))
    try:
        return encode(self, pixels, pause)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))

SPARE, ImageEncoder.encode = 70 << 20, encode_without_memory
assert "MemoryError" in answer(prompt(1000)).stop_reason
ImageEncoder.encode = encode
llm.reset_prefix_cache()
assert answer(prompt(64)) == expected

start(prompt(1000))
print("within a tile", flush=True)
while True:
    engine.step()
"""


@pytest.mark.slow
def test_a_program_pays_nothing_for_text_and_survives_a_fork_and_a_lack_of_memory_and_ends_at_ctrl_c(vlm_folder):
    command = [sys.executable, "-c", PROGRAM, vlm_folder("qwen3_5")]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (line, process.returncode) == ("within a tile\n", -signal.SIGINT), errors
    assert errors.endswith("KeyboardInterrupt\n")
