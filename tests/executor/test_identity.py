"""The identity of the weights, and the fingerprints that rest on it."""

import hashlib
import json
import os
import re
import shutil
import threading
import time

import numpy as np
import pytest

from tests.cache.disk import FAMILY
from tests.checkpoint.gguf_files import write_llama
from tests.support import all_logits, edit_json, random_ids, save_tiny_model
from treadle import LLM, EngineArgs, InferEngine, models
from treadle.api.loading import load
from treadle.checkpoint import versions
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Ranks

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read for their hash."""
    names, read = [], versions._read_and_hash

    def spy(version, stop):
        names.append(version.path.name)
        return read(version, stop)

    monkeypatch.setattr(versions, "_read_and_hash", spy)
    return names


def fingerprint(model, **options):
    return InferEngine.from_pretrained(model, **options).fingerprint()


def flip_bit(path, offset):
    """In place, and with the time of modification set back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def middles_of_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    return {name: start + sum(entry["data_offsets"]) // 2 for name, entry in header.items() if name != "__metadata__"}


def change_weights(folder):
    flip_bit(folder / "model.safetensors", middles_of_tensors(folder / "model.safetensors")[UP])


def test_one_bit_of_any_tensor_in_any_shard_counts(tmp_path):
    save_tiny_model(tmp_path, "gemma4_text", shard_size="400KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    seen = [fingerprint(tmp_path)]
    for shard in shards:
        for name, offset in middles_of_tensors(shard).items():
            # The table of per-layer embeddings stays in its file.
            if ".layers." not in name or name == UP or name.endswith("mlp.down_proj.weight"):
                flip_bit(shard, offset)
                seen.append(fingerprint(tmp_path))
    assert len(set(seen)) == len(seen) > 5


def test_every_part_of_a_gguf_model_counts_and_its_name_does_not(tiny_folder, tmp_path):
    write_llama(tmp_path / "split.gguf", tiny_folder, {}, split_max_tensors=5)
    parts = sorted(tmp_path.glob("split-*"))
    seen = [fingerprint(parts[0])]
    for part in parts:
        flip_bit(part, part.stat().st_size - 64)
        seen.append(fingerprint(parts[0]))
    assert len(set(seen)) == len(parts) + 1 > 2
    renamed = [part.rename(part.with_name(part.name.replace("split", "other"))) for part in parts]
    assert fingerprint(renamed[-1]) == seen[-1]


def test_a_file_is_hashed_only_when_needed_and_only_once(folder, tiny_folder, hashed):
    llm = LLM(folder, tensor_parallel_size=2)
    llm.generate("a")
    assert hashed == []
    first = llm.llm_engine.infer_engine.fingerprint()
    assert fingerprint(folder, tensor_parallel_size=2) == first != fingerprint(folder)
    assert hashed == ["model.safetensors"]
    assert fingerprint(tiny_folder, tensor_parallel_size=2) == first


def test_steps_go_on_while_a_file_is_hashed(folder, monkeypatch):
    engine = InferEngine.from_pretrained(folder)
    has_begun, has_stepped, waits = threading.Event(), threading.Event(), []

    def slow_hash(*_):
        has_begun.set()
        waits.append(has_stepped.wait(20))

    monkeypatch.setattr(versions, "_read_and_hash", slow_hash)
    thread = threading.Thread(target=engine.fingerprint)
    thread.start()
    has_begun.wait()
    all_logits(engine, random_ids(3))
    has_stepped.set()
    thread.join()
    assert waits == [True]


def test_ranks_on_other_hosts_hash_their_own_files(folder, monkeypatch):
    expected = fingerprint(folder, tensor_parallel_size=2)
    monkeypatch.setattr(Ranks, "are_on_this_host", False)
    assert fingerprint(folder, tensor_parallel_size=2) == expected
    change_weights(folder)
    assert fingerprint(folder, tensor_parallel_size=2) != expected


def test_a_blob_of_the_hubs_cache_is_not_read_unless_it_was_edited(folder, tmp_path, hashed):
    expected = fingerprint(folder)
    link = folder / "model.safetensors"
    (tmp_path / "blobs").mkdir()
    link.symlink_to(link.rename(tmp_path / "blobs" / hashlib.sha256(link.read_bytes()).hexdigest()))
    hashed.clear()
    assert fingerprint(folder) == expected
    assert hashed == []
    change_weights(folder)
    assert fingerprint(folder) != expected


@pytest.mark.parametrize("when", ["during the load", "after the load"])
def test_a_file_that_changes_does_not_lend_its_identity(folder, monkeypatch, when):
    if when == "during the load":
        original = fingerprint(folder)
        load_weights = RankWorker.load
        with monkeypatch.context() as patch:
            patch.setattr(RankWorker, "load", lambda *arguments: change_weights(folder) or load_weights(*arguments))
            engine = InferEngine.from_pretrained(folder)
        assert engine.fingerprint() != original
    else:
        engine = InferEngine.from_pretrained(folder)
        change_weights(folder)
    assert fingerprint(folder) != engine.fingerprint() == engine.fingerprint()


def test_a_file_is_not_read_within_the_tick_of_its_last_change(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"a")
    monkeypatch.setattr(versions, "_FINE_TICK_NS", 200_000_000)
    versions.note_versions([path])
    assert time.time_ns() - path.stat().st_ctime_ns >= 200_000_000


def test_a_damaged_or_unusable_cache_changes_nothing(folder, cache):
    expected = fingerprint(folder)
    (record,) = cache.glob("*/*")
    good = record.read_bytes()
    for damaged in (b"", b"\xff" * 130, good[:64], b"0" * 64 + good[64:]):
        record.write_bytes(damaged)
        assert fingerprint(folder) == expected
        assert record.read_bytes() == good
    record.unlink()
    record.mkdir()
    assert fingerprint(folder) == expected
    assert list(cache.glob("*/*")) == [record]
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    assert fingerprint(folder) == expected


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_replaced_tensors_count_by_their_content(folder, num_ranks):
    values = InferEngine.from_pretrained(folder).state_dict()[0][UP]
    changed = values.copy()
    changed[len(changed) - 5, 7] += 1
    norm = np.ones(values.shape[1], np.float32)

    def after(*writes):
        engine = InferEngine.from_pretrained(folder, tensor_parallel_size=num_ranks)
        for name, tensor in writes:
            engine.fingerprint()
            engine.load_param(name, tensor)
        return engine.fingerprint()

    assert len({after(), after((UP, changed)), after((UP, 2 * values)), after((UP, values))}) == 4
    one_order = after((UP, values), ("model.norm.weight", norm), (UP, changed))
    assert one_order == after((UP, changed), ("model.norm.weight", norm))


def test_a_loaded_models_fingerprint_covers_all_that_decides_an_answer(folder):
    def whole(*extras, **options):
        return load(EngineArgs(folder, **options)).fingerprint(*extras)

    seen = [whole()]
    assert re.fullmatch(r"treadle-[\d.]+-bf16-f16-[0-9a-f]{12}", seen[0])
    assert whole(num_threads=1, max_num_seqs=3, block_size=32, speculative_config={"method": "ngram"}) == seen[0]
    seen += [whole({"enable_thinking": False}), whole({"enable_thinking": True})]
    for options in ({"max_model_len": 99}, {"num_kv_blocks": 4}, {"reasoning_parser": "qwen3"}, {"seed": 1}):
        seen.append(whole(**options))
    for name, changes in [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("generation_config.json", {"eos_token_id": [7, 8]}),
        ("generation_config.json", {"repetition_penalty": 1.1}),
    ]:
        edit_json(folder / name, **changes)
        seen.append(whole())
    (folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / name).write_text(f"{{{{ messages }}}} {name}")
        seen.append(whole())
    change_weights(folder)
    seen.append(whole())
    assert len(set(seen)) == len(seen)


def test_the_code_of_a_registered_family_is_in_the_fingerprint_and_in_the_key_of_calibrated_weights(
    tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(models, "_FAMILIES", dict(models._FAMILIES))
    path, fingerprints = tmp_path / "family.py", []
    for scale in (0.5, 0.75):
        path.write_text(FAMILY % scale)
        exec(compile(FAMILY % scale, path, "exec"), {})
        engine = InferEngine.from_pretrained(tiny_folder, quantization="q4")
        packed_afresh = InferEngine.from_pretrained(tiny_folder, quantization="q4", weight_cache_bytes=0)
        np.testing.assert_array_equal(all_logits(engine, random_ids(20)), all_logits(packed_afresh, random_ids(20)))
        fingerprints.append(engine.fingerprint())
    assert fingerprints[0] != fingerprints[1]
