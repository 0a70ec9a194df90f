"""vLLM's Python interface to adapters, and which adapters stay in memory."""

import asyncio
import dataclasses
import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lora.adapter_files import WEIGHTS, lora_request, write_adapter
from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import greedy, run_to_end
from treadle import LLM, AsyncLLM, EngineArgs, InvalidRequestError, LLMEngine, PoolingParams, RequestOutput
from treadle.checkpoint import adapters as adapter_reading
from treadle.lora.request import LoRARequest

PROMPT, PARAMS = "A loom is", greedy(4, logprobs=1)


@pytest.fixture
def loras(tmp_path, tiny_folder):
    """Four adapters, with the ids 1 to 4."""
    return [lora_request(write_adapter(tmp_path / f"a{n}", tiny_folder, seed=n), n) for n in range(1, 5)]


@pytest.fixture
def reads(monkeypatch):
    """The thread of each reading of an adapter."""
    threads, read = [], adapter_reading.read_adapter

    def slow_read(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.02)
        return read(*arguments)

    monkeypatch.setattr(adapter_reading, "read_adapter", slow_read)
    return threads


def answer(llm, lora):
    return llm.generate(PROMPT, PARAMS, use_tqdm=False, lora_request=lora)[0].outputs


def test_an_output_names_its_adapter_and_compares_as_it_did(tiny, loras):
    twin = LoRARequest("twin", 9, loras[0].path)
    llm = tiny(enable_lora=True)
    outputs = llm.generate([PROMPT] * 3, PARAMS, lora_request=[loras[0], None, twin])
    assert [each.lora_request for each in outputs] == [loras[0], None, twin]
    assert outputs[0].outputs == outputs[2].outputs != outputs[1].outputs
    assert llm.llm_engine.list_loras() == {1, 9}
    released_fields = [getattr(outputs[0], field.name) for field in dataclasses.fields(RequestOutput)][:8]
    assert RequestOutput(*released_fields) == outputs[0]


def test_a_wrong_lora_request_is_refused_by_name(tiny, loras, tmp_path):
    llm = tiny(enable_lora=True)
    for wrong, message in [
        (loras[0].path, "must be a LoRARequest, not str"),
        ([{}], "must be a LoRARequest, not dict"),
        (loras[:2], "1 prompts but 2 entries"),
        (LoRARequest("absent", 1, tmp_path / "none"), "the adapter 'absent' cannot be used"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            answer(llm, wrong)
    assert llm.llm_engine.list_loras() == set()
    with pytest.raises(InvalidRequestError, match="enable_lora=True"):
        answer(tiny(), loras[0])


def test_an_engine_with_vllms_arguments_and_one_slot_serves_two_adapters(tiny, tiny_folder, loras):
    unused = {"fully_sharded_loras": True, "lora_dtype": "auto", "lora_extra_vocab_size": 256}
    args = EngineArgs(tiny_folder, enable_lora=True, max_loras=1, max_lora_rank=8, max_cpu_loras=2, **unused)
    engine, asked = LLMEngine.from_engine_args(args), [None, *loras[:2]]
    for number, lora in enumerate(asked):
        engine.add_request(str(number), PROMPT, PARAMS, lora_request=lora)
    outputs, llm = run_to_end(engine), tiny(enable_lora=True)
    for number, lora in enumerate(asked):
        assert (outputs[str(number)].outputs, outputs[str(number)].lora_request) == (answer(llm, lora), lora)


def test_async_llm_reads_off_the_loop_and_answers_as_llm_does(tiny, tiny_folder, loras, reads):
    llm = AsyncLLM(EngineArgs(tiny_folder, enable_lora=True))

    async def last_output(number, lora):
        return [each async for each in llm.generate(PROMPT, PARAMS, str(number), lora_request=lora)][-1]

    async def main():
        assert await llm.add_lora(loras[0])
        outputs = await asyncio.gather(*map(last_output, range(4), [None, loras[0], loras[1], loras[1]]))
        assert await llm.list_loras() == {1, 2}
        assert [await llm.pin_lora(2), await llm.pin_lora(3)] == [True, False]
        assert [await llm.remove_lora(2), await llm.remove_lora(2), await llm.list_loras()] == [True, False, {1}]
        return outputs

    outputs = asyncio.run(main())
    llm.shutdown()
    assert len(reads) == 2
    assert threading.main_thread() not in reads
    alone = tiny(enable_lora=True)
    assert [each.outputs for each in outputs] == [answer(alone, each.lora_request) for each in outputs]
    assert len({each.outputs[0].cumulative_logprob for each in outputs}) == 3


def test_async_llm_embeds_with_an_adapter(tiny_folder, loras):
    options = {"convert": "embed", "enable_lora": True}
    llm = AsyncLLM(EngineArgs(tiny_folder, **options))

    async def encode():
        return [each.outputs async for each in llm.encode(PROMPT, PoolingParams(), "0", lora_request=loras[0])]

    adapted, bare = LLM(tiny_folder, **options).encode([PROMPT] * 2, lora_request=[loras[0], None])
    assert asyncio.run(encode()) == [adapted.outputs] != [bare.outputs]
    llm.shutdown()


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_list_of_adapters_has_one_for_each_pair(tmp_path, auto_class):
    base = tmp_path / "base"
    save_tiny(base, "bert", auto_class, num_labels=1)
    frame_texts(base, "<|begin|> $A <|end|>", "<|begin|> $A <|end|> $B:1 <|end|>:1")
    first, second = (lora_request(write_adapter(tmp_path / str(n), base, ["value"], seed=n), n) for n in (1, 2))
    llm, by_pair = LLM(base, enable_lora=True), [first, None, second]
    for queries in (["warp"], ["warp", "weft", "reed"]):
        scores = [each.outputs.score for each in llm.score(queries, ["loom"] * 3, lora_request=by_pair)]
        pairs = zip(queries * 3, by_pair, strict=False)
        assert scores == [llm.score(query, "loom", lora_request=lora)[0].outputs.score for query, lora in pairs]
        assert len(set(scores)) == 3
    with pytest.raises(InvalidRequestError, match="3 prompts but 4 entries"):
        llm.score("warp", ["loom"] * 3, lora_request=[first] * 4)


def test_the_least_recently_used_leaves_first_unless_it_is_pinned(tiny, loras, reads):
    llm = tiny(enable_lora=True, max_loras=1, max_cpu_loras=2)
    engine, expected = llm.llm_engine, answer(llm, loras[0])

    def kept_after(*ids):
        for each in ids:
            answer(llm, loras[each - 1])
        return engine.list_loras()

    assert (kept_after(2, 1, 3), len(reads)) == ({1, 3}, 3)
    assert engine.pin_lora(1)
    assert kept_after(2, 4) == {1, 4}
    assert engine.pin_lora(4)
    assert kept_after(2, 3) == {1, 3, 4}
    assert engine.remove_lora(1)
    assert kept_after(2) == {2, 4}
    assert answer(llm, loras[0]) == expected


def test_a_call_reads_each_adapter_once_however_few_are_kept(tiny, loras, reads):
    copies = [dataclasses.replace(each) for each in loras * 3]
    tiny(enable_lora=True, max_loras=1).generate([PROMPT] * 12, PARAMS, lora_request=copies)
    assert len(reads) == 4


def test_files_that_are_rewritten_are_noticed_and_those_that_are_deleted_are_not_missed(tiny, loras, reads):
    llm, (own, other, *_) = tiny(enable_lora=True), loras
    before, others = answer(llm, own), answer(llm, other)
    waiting = llm.llm_engine.add_request("waiting", PROMPT, PARAMS, lora_request=own)
    shutil.copy2(f"{other.path}/{WEIGHTS}", f"{own.path}/{WEIGHTS}")
    assert answer(llm, own) == others != before
    assert (waiting.whole_output().outputs, len(reads)) == (before, 3)
    assert (answer(llm, dataclasses.replace(own, load_inplace=True)), len(reads)) == (others, 4)
    shutil.rmtree(own.path)
    assert answer(llm, own) == others


def test_other_files_that_take_the_place_of_deleted_ones_are_noticed(tiny, loras):
    llm, own = tiny(enable_lora=True), loras[0]
    answer(llm, own)
    shutil.rmtree(own.path)
    Path(own.path).mkdir()
    Path(own.path, "step-2.gguf").write_bytes(b"no adapter")
    with pytest.raises(InvalidRequestError, match=r"step-2\.gguf"):
        answer(llm, own)


def test_a_relative_path_follows_the_working_folder(tiny, loras, monkeypatch):
    llm = tiny(enable_lora=True)
    for lora in loras[:2]:
        monkeypatch.chdir(lora.path)
        assert answer(llm, LoRARequest("here", 1, ".")) == answer(llm, lora)


def test_threads_that_ask_for_one_new_adapter_read_it_once(tiny, loras, reads):
    library = tiny(enable_lora=True).llm_engine.front_end.adapters
    with ThreadPoolExecutor(4) as threads:
        adapters = set(threads.map(library.resolve, loras[:1] * 4))
    assert (len(adapters), len(reads)) == (1, 1)


def test_removing_an_id_frees_all_that_it_named(tiny, loras, monkeypatch):
    llm = tiny(enable_lora=True)
    engine, slots, set_adapter = llm.llm_engine, {}, llm.llm_engine.infer_engine.set_adapter

    def note_slot(slot, adapter):
        slots[slot] = adapter and adapter.digest
        set_adapter(slot, adapter)

    monkeypatch.setattr(engine.infer_engine, "set_adapter", note_slot)
    steps = [LoRARequest("policy", 7, each.path) for each in loras[:2]]
    held = [weakref.ref(engine.front_end.adapters.resolve(each)) for each in steps]
    llm.generate([PROMPT] * 2, PARAMS, lora_request=steps)
    assert all(each() for each in held)
    assert engine.remove_lora(7)
    gc.collect()
    assert ([each() for each in held], slots) == ([None, None], {0: None, 1: None})


def test_a_request_goes_on_with_an_adapter_that_is_removed(tiny, loras):
    llm = tiny(enable_lora=True)
    engine, expected = llm.llm_engine, answer(llm, loras[0])
    engine.add_request("0", PROMPT, PARAMS, lora_request=loras[0])
    engine.step()
    assert engine.remove_lora(1)
    assert run_to_end(engine)["0"].outputs == expected
