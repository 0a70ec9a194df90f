"""Adapters on their way into the back end's slots: when they are packed, what they displace, and what can go wrong."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from tests.lora.adapter_files import lora_request, write_adapter
from tests.support import greedy, ints, run_to_end, step_inputs
from treadle import LLM
from treadle.backends.cpu import backend as cpu_backend
from treadle.engine import adapter_slots
from treadle.errors import EngineStateError

pytestmark = pytest.mark.backend("native")
PROMPT, PARAMS = "A loom is", greedy(4, logprobs=1, ignore_eos=True)


@pytest.fixture
def loras(tmp_path, tiny_folder):
    return [lora_request(write_adapter(tmp_path / f"a{n}", tiny_folder, seed=n), n) for n in range(1, 4)]


def answers(llm, loras):
    return [each.outputs for each in llm.generate([PROMPT] * len(loras), PARAMS, use_tqdm=False, lora_request=loras)]


def with_rank(adapter, rank):
    """No file could bring it, since `max_lora_rank` is less."""
    first = adapter.updates[0]
    halves = {
        "reducing": np.ones((rank, first.reducing.shape[1]), np.float32),
        "expanding": np.ones((len(first.expanding), rank), np.float32),
    }
    return replace(adapter, updates=(first._replace(**halves),), digest=b"too large")


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2}, pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow)],
    ids=["one rank", "threads", "processes"],
)
def test_what_no_rank_can_take_harms_no_other_request(tiny_folder, loras, options):
    with LLM(tiny_folder, enable_lora=True, max_loras=1, **options) as llm:
        engine, expected = llm.llm_engine, answers(llm, [loras[0], None])
        too_large = with_rank(engine.front_end.adapters.resolve(loras[0]), 4097)
        failing = engine.core.submit(engine.front_end.make_request("bad", PROMPT, PARAMS).with_adapter(too_large))
        assert answers(llm, [loras[0], None]) == expected
        (output,) = failing.whole_output().outputs
        assert output.finish_reason == "abort"
        assert "add up to more than 4,096" in output.stop_reason
        with pytest.raises(ValueError, match="adapter is not loaded"):
            engine.infer_engine.forward(step_inputs([([1, 2], 0, [0])], adapter_slots=ints([0, 1])))
        assert llm.reset_prefix_cache()
        assert answers(llm, [loras[0], None]) == expected


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("out of memory\nand much advice")], ids=type)
def test_a_lack_of_memory_fails_only_the_adapters_requests(tiny, loras, monkeypatch, error):
    llm = tiny(enable_lora=True, max_loras=1)
    expected = answers(llm, [loras[1], None, loras[0]])

    def fail(*arguments):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(cpu_backend, "pack_adapter", fail)
        (failed,), bare = answers(llm, [loras[1], None])
    assert (failed.finish_reason, failed.stop_reason.endswith("memory"), bare) == ("abort", True, expected[1])
    assert answers(llm, [loras[1], None, loras[0]]) == expected


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_bad_slots_in_a_step_are_refused(tiny, loras, backend):
    engine = tiny(enable_lora=True, backend=backend).llm_engine
    executor, adapter = engine.infer_engine, engine.front_end.adapters.resolve(loras[0])

    def logits(slots):
        return executor.forward(step_inputs([([1, 2], 0, [0])], adapter_slots=slots))

    executor.set_adapter(1, adapter)
    expected = logits(ints([1, 1]))
    for slots in ([1, 0], [1, 2], [1, -2], [1], [1, 1, 1], [[1, 1]]):
        with pytest.raises(ValueError, match="adapter"):
            logits(ints(slots))
    with pytest.raises(ValueError, match="0 or more"):
        executor.set_adapter(-1, None)
    assert np.array_equal(logits(ints([1, 1])), expected)
    engine.sleep(2)
    with pytest.raises(EngineStateError, match="wake_up"):
        executor.set_adapter(1, adapter)
    engine.wake_up()
    with pytest.raises(ValueError, match="adapter is not loaded"):
        logits(ints([1, 1]))


def test_a_kept_request_that_is_admitted_in_the_middle_of_a_step_waits_for_its_adapter(tiny, loras, monkeypatch):
    llm = tiny(enable_lora=True, max_num_seqs=1, scheduling_policy="priority")
    engine, expected = llm.llm_engine, answers(llm, loras[:1])
    engine.add_request("kept", PROMPT, PARAMS, priority=1, lora_request=loras[0])
    engine.step()
    urgent = engine.add_request("urgent", PROMPT, PARAMS)
    engine.sleep(2, mode="keep")
    engine.wake_up()
    schedule = engine.core.scheduler.schedule
    # As another thread might, once the step's adapters have been chosen.
    monkeypatch.setattr(engine.core.scheduler, "schedule", lambda *given: (urgent.cancel(), schedule(*given))[1])
    engine.core.step()
    assert [run_to_end(engine)["kept"].outputs] == expected


def test_an_adapter_that_is_written_over_leaves_its_slot_to_the_next(tiny, tiny_folder, loras, monkeypatch):
    llm, used = tiny(enable_lora=True), []
    set_adapter = llm.llm_engine.infer_engine.set_adapter
    monkeypatch.setattr(
        llm.llm_engine.infer_engine, "set_adapter", lambda slot, given: (used.append(slot), set_adapter(slot, given))
    )
    answers(llm, loras[:1])
    for step in range(4):
        write_adapter(loras[1].path, tiny_folder, seed=10 + step)
        gc.collect(0)
        answers(llm, loras[:2])
    assert used == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(("paced", "num_loads"), [(True, [1, 2, 3]), (False, [3, 3, 3])])
def test_streams_go_on_between_adapters_that_are_slow_to_pack(tiny, loras, monkeypatch, paced, num_loads):
    engine = tiny(enable_lora=True).llm_engine
    monkeypatch.setattr(adapter_slots, "_SECONDS_OF_PACKING", 0)
    handles = [engine.add_request(each.name, PROMPT, PARAMS, lora_request=each) for each in loras]
    assert [engine.core.step(paced) and engine.stats.num_adapter_loads for _ in loras] == num_loads
    run_to_end(engine)
    assert [each.whole_output().outputs for each in handles] == answers(tiny(enable_lora=True), loras)
