"""Blocks and states outlive the engine and their place in memory, and serve only what would have computed the same."""

import functools
import gc
import hashlib
import itertools
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.cache.disk import FAMILY, NUM_SKIPPABLE, PARAMS, PROMPT, answer, pieces_in, run_once
from tests.engine.mixes import check_mixes
from tests.predictors import save_with_predictor
from tests.support import (
    assert_no_block_is_held,
    copy_model,
    edit_tensors,
    greedy,
    ids_prompt,
    random_ids,
    run_to_end,
    save_tiny_model,
    wait_until,
)
from treadle import LLM, CacheEvictionConfig, ConfigError, EngineArgs, models
from treadle.engine import disk_cache
from treadle.engine.disk_cache import restorer, store
from treadle.engine.disk_cache.folder import Folder
from treadle.executor import identity, infer_engine

# Full attention, windows beside it, windows alone, shared caches, and both kinds of state.
FAMILIES = ["llama", "gpt_oss", "mistral", "gemma4_text", "lfm2", "qwen3_5_text"]
MATRIX = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        if model_type == "qwen3_5_text":
            save_with_predictor(folder)
        else:
            save_tiny_model(folder, model_type)
        return folder

    return save


def check_restart(model, cache_dir, like=lambda expected: expected, **options):
    """The same prompt comes again, and then one that goes on from its answer."""
    cold = run_once(model, cache_dir, **options)
    longer = PROMPT + cold.outputs[0].token_ids + random_ids(9, seed=1)
    with LLM(model, prefix_cache_dir=cache_dir, num_kv_blocks=64, **options) as llm:
        again = answer(llm)
        stats = llm.llm_engine.stats
        assert (cold.num_cached_tokens, again.num_cached_tokens) == (0, NUM_SKIPPABLE)
        assert stats.num_restored_tokens == NUM_SKIPPABLE
        assert stats.num_computed_tokens - stats.num_draft_tokens <= len(PROMPT) - NUM_SKIPPABLE + 4
        assert again.outputs == like(cold.outputs)
        assert_no_block_is_held(llm.llm_engine)
        llm.reset_prefix_cache()
        next_turn = answer(llm, longer)
        assert next_turn.num_cached_tokens >= NUM_SKIPPABLE
        llm.reset_prefix_cache(reset_connector=True)
        computed = answer(llm, longer)
        assert (computed.num_cached_tokens, next_turn.outputs) == (0, like(computed.outputs))
    return next_turn


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_kind_of_cache_outlives_the_engine(saved, tmp_path, model_type, engine_options, like):
    next_turn = check_restart(saved(model_type), tmp_path, like, **engine_options)
    # A state is saved where the answer ends, even within a block.
    assert next_turn.num_cached_tokens == (len(PROMPT) + 4 if model_type in ("lfm2", "qwen3_5_text") else NUM_SKIPPABLE)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "q8"},
        {"kv_cache_dtype": "int8"},
        {"kv_cache_dtype": "float32", "block_size": 48},
        {"quantization": "q8", "tensor_parallel_size": 2},
    ],
    ids=str,
)
def test_with_every_kv_format_and_with_tensor_ranks(saved, tmp_path, model_type, options):
    check_restart(saved(model_type), tmp_path, **options)


@pytest.mark.slow
def test_with_pipeline_stages_whose_entries_differ_in_size(saved, tmp_path):
    check_restart(saved("qwen3_5_text"), tmp_path, pipeline_parallel_size=2, num_threads=1)


@pytest.mark.usefixtures("eager_drafts")
def test_a_predictor_drafts_after_a_restart_as_it_did_before(saved, tmp_path):
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}, "prefix_cache_dir": tmp_path}
    results, guesses = [], []
    for _ in range(2):
        with LLM(saved("qwen3_5_text"), **options) as llm:
            executor = llm.llm_engine.infer_engine
            guesses.append([])

            def forward(inputs, forward=executor.forward):
                sampled = forward(inputs)
                guesses[-1] += [sampled.chosen.tobytes()] * inputs.for_predictor
                return sampled

            executor.forward = forward
            results.append(answer(llm, params=greedy(12, ignore_eos=True, logprobs=0)))
    assert (results[1].num_cached_tokens, results[1].outputs) == (NUM_SKIPPABLE, results[0].outputs)
    assert guesses[0] == guesses[1] != []


@pytest.mark.usefixtures("eager_drafts")
def test_an_answer_that_ends_in_right_drafts_leaves_its_state_from_before_them(saved, tmp_path):
    model, params = saved("lfm2"), greedy(21, allowed_token_ids=[7])
    run_once(model, tmp_path, params=params, speculative_config={"method": "ngram"})
    longer = PROMPT + [7] * 21 + [8]
    result = run_once(model, tmp_path, longer)
    assert len(PROMPT) <= result.num_cached_tokens < len(PROMPT) + 20
    assert result.outputs == run_once(model, None, longer).outputs


def test_a_hybrid_model_goes_on_from_the_last_turn_of_a_chat(saved, tmp_path):
    chat, results = [{"role": "user", "content": "x" * 50}], []
    for _ in range(2):
        with LLM(saved("qwen3_5_text"), prefix_cache_dir=tmp_path) as llm:
            results += llm.chat(chat, PARAMS, use_tqdm=False)
    assert results[1].num_cached_tokens == len(results[1].prompt_token_ids) - len("assistant: ")
    assert results[1].outputs == results[0].outputs


def test_a_hybrid_model_learns_across_restarts_where_prompts_branch(saved, tmp_path):
    prompts = [PROMPT[:100] + random_ids(40, seed) for seed in (1, 2, 3)]
    results = [run_once(saved("lfm2"), tmp_path, prompt) for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 96]
    assert results[2].outputs == run_once(saved("lfm2"), None, prompts[2]).outputs


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "lfm2"])
def test_what_memory_has_evicted_comes_back(saved, tmp_path, model_type):
    with LLM(saved(model_type), prefix_cache_dir=tmp_path, num_kv_blocks=11, num_state_slots=2) as llm:
        first = answer(llm)
        answer(llm, random_ids(170, seed=1))
        again = answer(llm)
        assert again.num_cached_tokens == llm.llm_engine.stats.num_restored_tokens == NUM_SKIPPABLE
        assert again.outputs == first.outputs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a structured output was cut off")
@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen3_5_text"])
def test_any_mix_of_requests_gives_what_each_gives_alone(saved, tmp_path, model_type):
    engines = []

    def make(**options):
        can_use_disk = options["enable_prefix_caching"] and options.get("cache_type") == "paged"
        engines.append(
            LLM(saved(model_type), quantization="q8", prefix_cache_dir=tmp_path if can_use_disk else None, **options)
        )
        return engines[-1]

    # The second round is the first again, with all that it left on the disk.
    for _ in range(2):
        check_mixes(make, "disk", 6, speculative_config={"method": "ngram"})
    assert sum(llm.llm_engine.stats.num_restored_tokens > 0 for llm in engines) >= 4


# What decides the bits.


@pytest.mark.parametrize(
    "change",
    [
        {"cache_salt": "another"},
        {"cache_salt": None},
        {"token_ids": [PROMPT[0] + 1, *PROMPT[1:]]},
        {"quantization": "q5"},
        {"calibration": __file__},
        {"kv_cache_dtype": "int8"},
        {"block_size": 32},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"tensor_parallel_size": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_change_gets_no_hit_and_takes_none_away(tiny_folder, tmp_path, change):
    options = {"quantization": "q4", "calibration": "none", "cache_salt": "one"}
    run_once(tiny_folder, tmp_path, **options)
    assert run_once(tiny_folder, tmp_path, **options | change).num_cached_tokens == 0
    assert run_once(tiny_folder, tmp_path, **options).num_cached_tokens == NUM_SKIPPABLE


@pytest.mark.slow
def test_the_back_ends_share_nothing(tiny_folder, tmp_path):
    run_once(tiny_folder, tmp_path, dtype="float32")
    assert run_once(tiny_folder, tmp_path, dtype="float32", backend="torch", num_threads=1).num_cached_tokens == 0


def test_the_key_has_the_rope_that_the_context_chooses_and_the_predictor(saved, tmp_path):
    run_once(saved("phi3"), tmp_path, PROMPT[:40], max_model_len=64)
    assert run_once(saved("phi3"), tmp_path, PROMPT[:40], max_model_len=500).num_cached_tokens == 0
    run_once(saved("qwen3_5_text"), tmp_path)
    names = {path.name for path in pieces_in(tmp_path)}
    assert run_once(saved("qwen3_5_text"), tmp_path, speculative_config={"method": "mtp"}).num_cached_tokens == 0
    assert names < {path.name for path in pieces_in(tmp_path)}


@pytest.mark.parametrize(
    "version",
    [(infer_engine, "__version__"), (disk_cache, "LAYOUT_VERSION"), (infer_engine.weight_cache, "LAYOUT_VERSION")],
)
def test_another_version_gets_no_hit(tiny_folder, tmp_path, monkeypatch, version):
    run_once(tiny_folder, tmp_path)
    monkeypatch.setattr(*version, 0)
    assert run_once(tiny_folder, tmp_path).num_cached_tokens == 0


@pytest.mark.parametrize("has_file", [True, False])
def test_a_registered_family_finds_only_what_the_same_code_saved(tiny_folder, tmp_path, monkeypatch, has_file):
    run_once(tiny_folder, tmp_path)
    monkeypatch.setattr(models, "_FAMILIES", dict(models._FAMILIES))
    path, hits = tmp_path / "family.py", []
    for scale in (0.5, 0.75, 0.75):
        if has_file:
            path.write_text(FAMILY % scale)
        exec(compile(FAMILY % scale, path, "exec"), {})
        result = run_once(tiny_folder, tmp_path)
        assert result.outputs == run_once(tiny_folder, None).outputs
        hits.append(result.num_cached_tokens)
    assert hits == [0, 0, NUM_SKIPPABLE if has_file else 0]


def test_the_key_is_of_the_weights_and_not_of_their_place_or_of_the_engine(tiny_folder, tmp_path):
    cache_dir, folder = tmp_path / "cache", copy_model(tiny_folder, tmp_path)
    run_once(tiny_folder, cache_dir)
    options = {"num_threads": 1, "num_kv_blocks": 20, "max_num_batched_tokens": 7, "max_model_len": 200}
    assert run_once(folder, cache_dir, **options).num_cached_tokens == NUM_SKIPPABLE
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {MATRIX: 2 * tensors[MATRIX]})
    assert run_once(folder, cache_dir).num_cached_tokens == 0


@pytest.mark.parametrize("directly", [False, True], ids=["load_weights", "load_param"])
def test_replaced_weights_neither_find_nor_spoil_what_the_old_ones_saved(tiny_folder, tmp_path, directly):
    def with_other_weights():
        llm = LLM(tiny_folder, prefix_cache_dir=tmp_path)
        answer(llm, PROMPT[:70])
        load = llm.llm_engine.infer_engine.load_param if directly else lambda *pair: llm.load_weights([pair])
        load(MATRIX, np.ones((72, 100), np.float32))
        return llm

    with with_other_weights() as llm:
        changed = answer(llm)
    original = run_once(tiny_folder, tmp_path)
    assert (changed.num_cached_tokens, original.num_cached_tokens) == (0, 64)
    assert original.outputs == run_once(tiny_folder, None).outputs != changed.outputs
    with with_other_weights() as llm:
        again = answer(llm)
    assert (again.num_cached_tokens, again.outputs) == (NUM_SKIPPABLE, changed.outputs)


def test_a_new_cache_has_a_key_of_its_own(tiny_folder, tmp_path):
    with LLM(tiny_folder, prefix_cache_dir=tmp_path) as llm:
        config = llm.llm_engine.infer_engine.cache_config
        answer(llm)
        for change, num_cached in [({"kv_format": "f32"}, 0), ({"cache_type": "static"}, 0), ({}, NUM_SKIPPABLE)]:
            llm.llm_engine.reset_cache(replace(config, **change))
            assert answer(llm).num_cached_tokens == num_cached


def test_the_checkpoint_is_hashed_before_the_first_request(tiny_folder, tmp_path, monkeypatch):
    with LLM(tiny_folder, prefix_cache_dir=tmp_path) as llm:
        monkeypatch.delattr(identity, "hash_files")
        answer(llm)
    assert pieces_in(tmp_path)


def test_a_sequence_that_evicts_takes_no_part(tiny_folder, tmp_path):
    run_once(tiny_folder, tmp_path, cache_eviction=CacheEvictionConfig(16, 16, 64))
    assert not pieces_in(tmp_path)


FILE_DIGESTS = {1: "41dbee68e3b65b6c"}


def test_other_files_come_with_another_version_of_the_layout(tmp_path):
    """If this fails, the layout or the arithmetic has changed. Raise LAYOUT_VERSION and give it the new digest."""
    digest = hashlib.sha256()
    for model_type in ("gpt_oss", "lfm2", "qwen3_5_text"):
        folder = tmp_path / model_type
        save_tiny_model(folder, model_type)
        # Weights from a hash, since torch's random numbers may differ between machines.
        tensors = {}
        for name, weight in load_file(folder / "model.safetensors").items():
            numbers = np.frombuffer(hashlib.shake_128(name.encode()).digest(weight.size), np.int8)
            tensors[name] = (numbers / np.float32(512) + np.float32(weight.ndim == 1)).reshape(weight.shape)
        save_file(tensors, folder / "model.safetensors")
        formats = [{}, {"dtype": "float32"}, {"kv_cache_dtype": "int8"}, {"quantization": "q8"}, {"quantization": "q4"}]
        for number, options in enumerate(formats):
            run_once(folder, folder / str(number), range(3, 73), greedy(1), **options)
            # A seal depends on the file's name, and that on the version of Treadle.
            digest.update(b"".join(sorted(path.read_bytes()[:-16] for path in pieces_in(folder / str(number)))))
    assert digest.hexdigest()[:16] == FILE_DIGESTS[disk_cache.LAYOUT_VERSION]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix_cache_dir": __file__}, "is a file"),
        ({"prefix_cache_dir": ""}, "path of a folder"),
        ({"prefix_cache_dir": True}, "path of a folder"),
        ({"prefix_cache_bytes": -1}, "prefix_cache_bytes must be a size"),
        ({"prefix_cache_bytes": "lots"}, "prefix_cache_bytes must be"),
        ({"cache_type": "static"}, "needs the paged cache"),
        ({"enable_prefix_caching": False}, "enable_prefix_caching"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs("any", **{"prefix_cache_dir": tmp_path, **options})


def test_it_is_off_by_default_and_with_a_bound_of_zero(tiny_folder, tmp_path):
    assert EngineArgs("any").disk_cache_config() is None
    run_once(tiny_folder, tmp_path, prefix_cache_bytes=0)
    assert not any(tmp_path.iterdir())


# A slow disk.


@pytest.fixture
def disk_works(monkeypatch):
    """Writes hang until this is set, and the queue has room for two or three blocks."""
    event, write = threading.Event(), Folder.write

    def slow_write(*arguments):
        assert event.wait(30)
        write(*arguments)

    monkeypatch.setattr(Folder, "write", slow_write)
    monkeypatch.setattr(store, "MAX_QUEUED_BYTES", 15_000)
    yield event
    event.set()


def test_no_step_waits_for_a_write_and_no_block_does(tiny_folder, tmp_path, disk_works):
    prompts = [random_ids(150, seed) for seed in range(3)]
    with LLM(tiny_folder, prefix_cache_dir=tmp_path, num_kv_blocks=10) as llm:
        queue = llm.llm_engine.core.roster.disk._store
        cold = [answer(llm, prompt) for prompt in prompts]
        assert_no_block_is_held(llm.llm_engine)
        assert not pieces_in(tmp_path)
        assert len(queue._queued_data) == 3
        threading.Timer(0.05, disk_works.set).start()
    # The second prompt's blocks were reused before the disk came back, and so were most of the first one's.
    results = [run_once(tiny_folder, tmp_path, prompt) for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [48, 0, NUM_SKIPPABLE]
    assert [result.outputs for result in results] == [result.outputs for result in cold]


def test_an_idle_engine_catches_up_even_if_it_is_dropped_and_is_then_freed(tiny_folder, tmp_path, disk_works):
    llm = LLM(tiny_folder, prefix_cache_dir=tmp_path)
    executor = weakref.ref(llm.llm_engine.infer_engine)
    answer(llm)
    del llm
    gc.collect()
    disk_works.set()
    wait_until(lambda: executor() is None)
    assert len(pieces_in(tmp_path)) == 9


@pytest.mark.parametrize("closes", [False, True], ids=["Ctrl-C", "a signal handler that closes the engine"])
def test_an_interrupted_step_saves_what_came_before_it_and_nothing_of_its_own(
    tiny_folder, tmp_path, disk_works, closes
):
    with LLM(tiny_folder, prefix_cache_dir=tmp_path, max_num_batched_tokens=96) as llm:
        engine = llm.llm_engine
        engine.add_request("0", ids_prompt(PROMPT), PARAMS)
        engine.core.step()

        def interrupt(inputs):
            engine.abort_request("0")
            disk_works.set()
            if closes:
                llm.close()
            raise KeyboardInterrupt

        engine.infer_engine.forward = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.core.step()
    result = run_once(tiny_folder, tmp_path)
    assert (result.num_cached_tokens, result.outputs) == (96, run_once(tiny_folder, None).outputs)


def test_streams_go_on_during_a_long_read(tiny_folder, tmp_path, monkeypatch):
    cold = run_once(tiny_folder, tmp_path)
    # The clock runs out with every block.
    monkeypatch.setattr(restorer, "_MAX_PIECES_PER_TURN", 1)
    monkeypatch.setattr(disk_cache, "monotonic", itertools.count().__next__)
    with LLM(tiny_folder, prefix_cache_dir=tmp_path) as llm:
        engine = llm.llm_engine
        engine.add_request("stream", ids_prompt([5]), greedy(40, ignore_eos=True))
        engine.step()
        engine.add_request("long", ids_prompt(PROMPT), PARAMS)
        assert [[output.request_id for output in engine.step()] for _ in range(9)] == [["stream"]] * 9
        result = run_to_end(engine)["long"]
        assert (result.num_cached_tokens, result.outputs) == (NUM_SKIPPABLE, cold.outputs)
        # With nobody beside it, a step that only reads is not taken for the end of the work.
        llm.reset_prefix_cache()
        engine.add_request("alone", ids_prompt(PROMPT), PARAMS)
        assert engine.step()[0].num_cached_tokens == NUM_SKIPPABLE


def test_requests_that_arrive_together_read_their_prefix_once(tiny_folder, tmp_path, monkeypatch):
    run_once(tiny_folder, tmp_path)
    counts, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    with LLM(tiny_folder, prefix_cache_dir=tmp_path) as llm:
        results = llm.generate([ids_prompt([*PROMPT, last]) for last in range(5)], PARAMS, use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [NUM_SKIPPABLE] * 5
    assert sum(counts) == 9
