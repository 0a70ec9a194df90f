"""Packed weights on disk."""

import errno
import hashlib
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from tests.backends.harness import ROTATED_FORMATS
from tests.checkpoint.gguf_files import write_llama
from tests.support import TREADLE, all_logits, copy_model, edit_tensors, greedy, random_ids, save_tiny_model
from treadle import LLM, ConfigError, EngineArgs, InferEngine
from treadle.backends.cpu.weights import PackedWeights
from treadle.executor import packing, weight_cache
from treadle.executor.rank_worker import RankWorker

IDS = random_ids(40)
UP = "model.layers.0.mlp.up_proj.weight"
GGUF_TYPES = {
    "attn_q": "Q4_0",
    "attn_k": "Q5_0",
    "attn_v": "Q6_K",
    "attn_output": "Q5_K",
    "ffn_down": "Q4_K",
    "output": "MXFP4",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


@pytest.fixture
def start(monkeypatch):
    """Loads a model. Returns the engine, and whether it had to pack any matrix."""
    packed, write = [], PackedWeights.write

    def spy(self, weight, *arguments):
        packed.append(weight.inputs is not None)
        write(self, weight, *arguments)

    def load(model, quantization="q4", **options):
        packed.clear()
        return InferEngine.from_pretrained(model, quantization=quantization, **options), any(packed)

    monkeypatch.setattr(PackedWeights, "write", spy)
    return load


def assert_same(first, second):
    np.testing.assert_array_equal(all_logits(first, IDS), all_logits(second, IDS))
    assert first.fingerprint() == second.fingerprint()


def double_a_matrix(folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {UP: tensors[UP] * 2})


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"quantization": "q8"}),
        ("llama", {"tensor_parallel_size": 2}),
        ("gpt2", {"quantization": "q5"}),
        ("qwen3_5_moe_text", {"quantization": "q6"}),
        ("gemma4_text", {}),
    ],
    ids=str,
)
def test_a_second_start_packs_nothing_and_has_the_same_bits(tmp_path, start, model_type, options):
    save_tiny_model(tmp_path / "model", model_type)
    first, first_packed = start(tmp_path / "model", **options)
    second, second_packed = start(tmp_path / "model", **options)
    assert first_packed
    assert not second_packed
    assert_same(first, second)
    assert_same(first, start(tmp_path / "model", weight_cache_bytes=0, **options)[0])


@pytest.fixture
def gguf_file(tiny_folder, tmp_path):
    write_llama(tmp_path / "model.gguf", tiny_folder, GGUF_TYPES)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}], ids=str)
def test_a_gguf_file_answers_before_it_is_hashed_or_saved(gguf_file, start, cache, monkeypatch, options):
    may_save, save = threading.Event(), weight_cache.save
    monkeypatch.setattr(weight_cache, "save", lambda *arguments: may_save.wait(30) and save(*arguments))
    first, _ = start(gguf_file, None, **options)
    logits = all_logits(first, IDS)
    assert not any(path.is_file() for path in cache.parent.rglob("*"))
    # A process that ends without its exit handlers, as those of multiprocessing do, still waits for such threads.
    assert {thread.daemon for thread in threading.enumerate() if thread.name == "treadle-save-weights"} == {False}
    may_save.set()
    first.close()
    second, packed = start(gguf_file, None, **options)
    assert not packed
    np.testing.assert_array_equal(all_logits(second, IDS), logits)


def test_a_weight_that_is_replaced_at_once_does_not_reach_the_saved_file(gguf_file, start, monkeypatch):
    save = weight_cache.save
    monkeypatch.setattr(weight_cache, "save", lambda *arguments: time.sleep(0.2) or save(*arguments))
    first, _ = start(gguf_file, None)
    logits = all_logits(first, IDS)
    first.load_param("model.layers.0.self_attn.q_proj.weight", np.ones((256, 256), np.float32))
    first.close()
    second, packed = start(gguf_file, None)
    assert not packed
    np.testing.assert_array_equal(all_logits(second, IDS), logits)


def test_a_gguf_file_that_was_written_again_is_packed_again(gguf_file, tiny_folder, start):
    start(gguf_file, None)[0].close()
    with gguf_file.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"other")
    assert start(gguf_file, None)[1]


@pytest.mark.slow
def test_pipeline_stages_save_their_own_weights(tiny_folder, start, cache):
    first, _ = start(tiny_folder, pipeline_parallel_size=2)
    saved = {path: path.stat().st_ino for path in cache.iterdir()}
    assert len(saved) == 2
    assert_same(first, start(tiny_folder, pipeline_parallel_size=2)[0])
    assert {path: path.stat().st_ino for path in cache.iterdir()} == saved


@pytest.mark.parametrize("options", [{"quantization": None}, {"weight_cache_bytes": 0}], ids=str)
def test_nothing_is_saved_of_dense_weights_or_if_it_is_turned_off(tiny_folder, start, cache, options):
    start(tiny_folder, **options)
    assert not cache.parent.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "q5"},
        {"calibration": "none"},
        {"calibration": __file__},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"tensor_parallel_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_whatever_decides_the_bytes_is_in_the_key(tiny_folder, start, options):
    start(tiny_folder)
    assert start(tiny_folder, **options)[1]
    assert not start(tiny_folder)[1]


def test_the_key_has_the_rope_that_the_context_chooses_and_the_version_of_the_layout(tmp_path, start, monkeypatch):
    save_tiny_model(tmp_path / "model", "phi3")
    start(tmp_path / "model")
    assert start(tmp_path / "model", max_model_len=500)[1]
    monkeypatch.setattr(packing, "LAYOUT_VERSION", 0)
    assert start(tmp_path / "model")[1]


def test_the_key_is_of_the_weights_and_not_of_their_place_or_of_the_engine(tiny_folder, tmp_path, start):
    start(tiny_folder)
    folder = copy_model(tiny_folder, tmp_path)
    assert not start(folder, num_threads=1, kv_cache_dtype="float16", max_model_len=99, seed=3)[1]
    double_a_matrix(folder)
    assert start(folder)[1]


def test_a_checkpoint_that_changes_while_it_is_packed_is_not_saved(tiny_folder, tmp_path, start, cache, monkeypatch):
    folder, scale_inputs = copy_model(tiny_folder, tmp_path), RankWorker.scale_inputs
    monkeypatch.setattr(RankWorker, "scale_inputs", lambda rank: double_a_matrix(folder) or scale_inputs(rank))
    start(folder)
    assert not list(cache.iterdir())


def test_replacing_a_mapped_weight_changes_this_engine_alone(tiny_folder, start, cache):
    packed, _ = start(tiny_folder)
    (path,) = cache.iterdir()
    saved = path.read_bytes()
    mapped, bystander = LLM(tiny_folder, quantization="q4"), start(tiny_folder)[0]
    before = all_logits(packed, IDS), packed.fingerprint()

    values = 2 * packed.state_dict()[0][UP]
    packed.load_param(UP, values)
    mapped.load_weights({UP: values})
    assert_same(packed, mapped.llm_engine.infer_engine)
    assert packed.fingerprint() != before[1]
    assert (all_logits(packed, IDS) != before[0]).any()

    mapped.generate("Hello", greedy(2), use_tqdm=False)
    mapped.llm_engine.infer_engine.close()
    assert [each.read_bytes() for each in cache.iterdir()] == [saved]
    np.testing.assert_equal((all_logits(bystander, IDS), bystander.fingerprint()), before)


def flip_highest_bits(data, *places):
    return bytes(byte ^ 128 if place in places else byte for place, byte in enumerate(data))


DAMAGE = {
    "the highest bits of two words": lambda data: flip_highest_bits(data, 1031, 1031 + 64),
    "empty": lambda data: b"",
    "cut off": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + b"\0",
    "a page of zeros": lambda data: data[:8192] + bytes(4096) + data[12288:],
    "one bit": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "the last bit before the seal": lambda data: data[:-33] + bytes([data[-33] ^ 128]) + data[-32:],
    "pages swapped": lambda data: data[4096:8192] + data[:4096] + data[8192:],
    "no seal": lambda data: data[:-32] + bytes(32),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_packed_again(tiny_folder, start, cache, damage):
    first, _ = start(tiny_folder)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    second, packed = start(tiny_folder)
    assert packed
    assert_same(first, second)
    assert path.read_bytes() == whole


def test_a_file_under_the_name_of_another_is_not_used(tiny_folder, start, cache):
    first, _ = start(tiny_folder)
    (path,) = cache.iterdir()
    start(tiny_folder, calibration="none")
    (other,) = set(cache.iterdir()) - {path}
    other.replace(path)
    assert_same(first, start(tiny_folder)[0])


def test_if_one_rank_lacks_its_file_all_calibrate_again(tiny_folder, start, cache):
    first, _ = start(tiny_folder, tensor_parallel_size=2)
    min(cache.iterdir()).unlink()
    assert_same(first, start(tiny_folder, tensor_parallel_size=2)[0])
    assert not start(tiny_folder, tensor_parallel_size=2)[1]


def test_a_running_engine_outlives_its_file(tiny_folder, start, cache):
    first, _ = start(tiny_folder)
    second, _ = start(tiny_folder)
    shutil.rmtree(cache)
    assert_same(first, second)


def test_a_disk_that_fills_up_leaves_no_file_and_fails_no_start(tiny_folder, start, cache, caplog):
    expected, _ = start(tiny_folder, weight_cache_bytes=0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (expected.weight_bytes // 2, limits[1]))
    try:
        engine, _ = start(tiny_folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(engine, expected)
    assert not list(cache.iterdir())
    assert os.strerror(errno.EFBIG) in caplog.text


def test_the_last_of_a_disk_is_left_free_and_nothing_is_evicted_in_vain(tiny_folder, start, cache, caplog, monkeypatch):
    size = start(tiny_folder)[0].weight_bytes
    saved = list(cache.iterdir())
    monkeypatch.setattr(weight_cache, "_LEAST_FREE_BYTES", 1 << 60)
    start(tiny_folder, calibration="none", weight_cache_bytes=size + 100)
    assert list(cache.iterdir()) == saved
    assert "nearly full" in caplog.text


def test_a_folder_that_cannot_be_made_fails_no_start(tiny_folder, start, cache, caplog):
    cache.parent.write_text("a file")
    assert_same(start(tiny_folder)[0], start(tiny_folder, weight_cache_bytes=0)[0])
    assert "TREADLE_CACHE_DIR" in caplog.text


def test_a_read_only_folder_that_has_nothing_is_reported(tiny_folder, start, caplog, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    start(tiny_folder)
    assert "is read-only" in caplog.text


def test_a_read_only_folder_still_serves_what_it_has(tiny_folder, start, cache, monkeypatch):
    """Permissions do not bind root, so the system's refusals are played."""
    first, _ = start(tiny_folder)
    saved, open_path = list(cache.iterdir()), Path.open

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_to_read(path, mode="r", *arguments, **options):
        return open_path(path, mode, *arguments, **options) if "r" in mode else refuse()

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
        patch.setattr(os, "utime", refuse)
        patch.setattr(Path, "open", open_to_read)
        second, packed = start(tiny_folder)
        start(tiny_folder, "q5")
    assert not packed
    assert_same(first, second)
    assert list(cache.iterdir()) == saved


def test_the_file_that_was_used_longest_ago_goes_first(tiny_folder, start, cache):
    size = start(tiny_folder, weight_cache_bytes=0)[0].weight_bytes

    def packs(epsilon):
        # Times of use must differ, however coarse the clock.
        for path in cache.glob("*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        return start(tiny_folder, hf_overrides={"rms_norm_eps": epsilon}, weight_cache_bytes=size * 5 // 2)[1]

    assert [packs(epsilon) for epsilon in (0.1, 0.2, 0.1, 0.3, 0.1, 0.2)] == [True, True, False, True, False, True]
    assert len(list(cache.iterdir())) == 2


def test_a_model_beyond_the_bound_is_not_saved_and_evicts_nothing(tiny_folder, start, cache):
    size = start(tiny_folder)[0].weight_bytes
    saved = list(cache.iterdir())
    start(tiny_folder, "q8", weight_cache_bytes=size + 100)
    assert list(cache.iterdir()) == saved


def partial_name(number):
    return f"{'a' * 64}-0.{number:016x}.partial"


def test_what_a_killed_process_left_is_deleted_and_nothing_else(tiny_folder, start, cache):
    start(tiny_folder)
    saved = {path.name for path in cache.iterdir()}
    dead, growing = partial_name(1), partial_name(2)
    for name in (dead, growing, "notes.partial"):
        (cache / name).write_text("some")
    for name in (dead, "notes.partial"):
        os.utime(cache / name, (0, 0))
    start(tiny_folder)
    assert {path.name for path in cache.iterdir()} == {*saved, growing, "notes.partial"}


def test_files_that_are_not_ours_are_neither_counted_nor_deleted(tiny_folder, start, cache):
    size = start(tiny_folder, weight_cache_bytes=0)[0].weight_bytes
    cache.mkdir(parents=True)
    others = [cache / name for name in ("holiday.packed", "holiday.partial", f"{'a' * 64}.packed")]
    for path in others:
        path.write_bytes(bytes(2 * size))
        os.utime(path, (0, 0))
    others.append(cache / f"{'a' * 64}-0.packed")
    others[-1].mkdir()
    start(tiny_folder, weight_cache_bytes=2 * size)
    assert not start(tiny_folder)[1]
    weight_cache.clear()
    assert set(cache.iterdir()) == set(others)


def test_what_processes_left_just_now_counts_toward_the_bound(tiny_folder, start, cache):
    size = start(tiny_folder, weight_cache_bytes=0)[0].weight_bytes
    cache.mkdir(parents=True)
    for number in range(5):
        (cache / partial_name(number)).write_bytes(bytes(size // 2))
    start(tiny_folder, weight_cache_bytes=2 * size)
    assert sum(path.stat().st_size for path in cache.iterdir()) <= 2 * size
    assert not start(tiny_folder)[1]


@pytest.mark.parametrize("value", [-1, "lots", 1.5, True])
def test_a_bound_that_is_no_size_is_refused(value):
    with pytest.raises(ConfigError, match="weight_cache_bytes"):
        EngineArgs("any", weight_cache_bytes=value)


@pytest.mark.slow
def test_processes_that_start_at_once_agree_and_leave_one_file(tiny_folder, start, cache):
    command = [TREADLE, "generate", tiny_folder, "Hello", "-q", "q4", "--temperature", "0", "--max-tokens", "20"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate(timeout=120)[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(list(cache.iterdir())) == 1
    assert not start(tiny_folder)[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
def test_two_processes_share_the_pages(tiny_folder, start, cache):
    start(tiny_folder)
    engine, _ = start(tiny_folder)
    program = "import sys, treadle; llm = treadle.LLM(sys.argv[1], quantization='q4'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tiny_folder], **pipes) as other:
        other.stdout.readline()
        (mapping,) = [each for each in psutil.Process().memory_maps() if each.path.startswith(str(cache))]
        other.communicate(b"\n")
    assert mapping.shared_clean + mapping.shared_dirty >= engine.weight_bytes
    assert mapping.anonymous == 0


PACKED_DIGESTS = {1: "abaafdf3fc09fa99"}


def test_other_packed_bytes_come_with_another_version_of_the_layout(tmp_path, start, cache):
    """If this fails, raise LAYOUT_VERSION and give it the new digest."""
    folder = tmp_path / "model"
    model = save_tiny_model(folder, "qwen3", hidden_size=320)
    # Weights from a hash, since torch's random numbers may differ between machines.
    tensors = {}
    for name, weight in model.named_parameters():
        numbers = np.frombuffer(hashlib.shake_128(name.encode()).digest(weight.numel()), np.int8)
        tensors[name] = (numbers / np.float32(512) + np.float32(weight.ndim == 1)).reshape(weight.shape)
    save_file(tensors, folder / "model.safetensors")
    digest = hashlib.sha256()
    write_llama(tmp_path / "model.gguf", folder, GGUF_TYPES)
    for arguments in [*((folder, name) for name in ROTATED_FORMATS), (tmp_path / "model.gguf", None)]:
        engine, _ = start(*arguments)
        engine.close()
        (path,) = cache.iterdir()
        digest.update(path.read_bytes()[: engine.weight_bytes])
        path.unlink()
    assert digest.hexdigest()[:16] == PACKED_DIGESTS[weight_cache.LAYOUT_VERSION]
