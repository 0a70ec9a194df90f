"""`treadle pull`, through the Hub's real client and a Hub on loopback."""

# ruff: noqa: F811

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess

import numpy as np
import pytest
from huggingface_hub import scan_cache_dir
from safetensors.numpy import load_file, save, save_file

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.gguf_files import write_llama
from tests.checkpoint.test_hub import cache, contents, hub  # noqa: F401
from tests.images.tiny import picture, save_tiny_vlm
from tests.lora.adapter_files import write_adapter
from tests.support import TREADLE, edit_json, generate_one, greedy
from treadle import LLM
from treadle.checkpoint.hub import client

WEIGHTS = "model.safetensors"
# What is read of a file, to say what it holds before it is downloaded.
PEEK = 1 << 14
GREEDY = "hello", "--temperature", 0, "--max-tokens", 4, "--num-threads", 1


@pytest.fixture
def pull(treadle, hub, cache, monkeypatch):
    monkeypatch.setattr(client, "_SECONDS_BEFORE_RETRIES", (0, 0))
    return lambda *arguments: treadle("pull", *arguments, "--download-dir", cache)


@pytest.fixture
def files(hub, tiny_folder):
    files = contents(tiny_folder)
    hub.publish(files | {"pytorch_model.bin": b"pickle"})
    return files


def listed(treadle, cache):
    return {each["name"]: each["status"] for each in treadle("list", "--json", "--download-dir", cache)}


def test_the_command_that_it_suggests_needs_no_hub(pull, treadle, hub, cache, files, tiny_folder):
    result = pull(NAME)
    assert result.out == f"{NAME} is ready (219 kB). Next: treadle chat {NAME} --download-dir {cache}\n"
    assert f"downloading {WEIGHTS}: 219 kB\n" in result.err
    assert "\r" not in result.err
    assert "pytorch_model.bin" not in hub.sent
    assert hub.sent_bytes[WEIGHTS] == len(files[WEIGHTS]) + PEEK
    assert not scan_cache_dir(cache).warnings
    hub.requests.clear()
    _, _, *flags = shlex.split(result.out.partition("Next: ")[2])
    assert treadle("generate", *flags, *GREEDY).out == treadle("generate", tiny_folder, *GREEDY).out != ""
    assert hub.requests == []
    hub.stop()
    assert pull(NAME).out == result.out


def test_a_shard_of_the_vision_encoder_comes_too(pull, hub, cache, tmp_path):
    save_tiny_vlm(folder := tmp_path / "model")
    tensors = load_file(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    shards = {name: ("vision" if "vision_model" in name else "text") + ".safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    hub.publish(contents(folder) | {f"{WEIGHTS}.index.json": json.dumps({"weight_map": shards}).encode()})
    assert pull(NAME, "--language-model-only").status == 0
    assert "vision.safetensors" not in hub.sent
    assert pull(NAME).status == 0
    hub.requests.clear()
    llm = LLM(NAME, download_dir=cache, num_threads=1, max_model_len=400, num_kv_blocks=32)
    assert generate_one(llm, {"prompt": "<image>", "multi_modal_data": {"image": picture()}}, greedy(1)).outputs
    assert hub.requests == []


def test_the_modules_of_an_embedder_come_too(pull, treadle, hub, cache, tiny_folder):
    width = json.loads((tiny_folder / "config.json").read_text())["hidden_size"]
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    settings = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kinds[path]}"} for path in kinds],
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": width, "out_features": 8, "bias": False},
    }
    dense = {f"2_Dense/{WEIGHTS}": save({"linear.weight": np.ones((8, width), np.float32)})}
    hub.publish(contents(tiny_folder) | {name: json.dumps(each).encode() for name, each in settings.items()} | dense)
    assert treadle("show", NAME, "--json", "--download-dir", cache)["embedding_width"] == 8
    assert (hub.sent_bytes[WEIGHTS], hub.sent_bytes[f"2_Dense/{WEIGHTS}"]) == (PEEK, 0)
    _, *command = shlex.split(pull(NAME).out.partition("Next: ")[2])
    hub.requests.clear()
    assert len(json.loads(treadle(*command).out)["embedding"]) == 8
    assert hub.requests == []


def test_all_parts_of_a_gguf_model_come_and_no_other_type(pull, treadle, hub, cache, tiny_folder, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_llama(folder / "m-Q8_0.gguf", tiny_folder, {}, split_max_tensors=5)
    parts = contents(folder)
    hub.publish(parts | {"m-Q4_0.gguf": b"GGUF"})
    assert pull(f"{NAME}:q8_0").status == 0
    assert set(hub.sent) == set(parts)
    assert len(parts) == 3
    hub.requests.clear()
    assert listed(treadle, cache) == {f"{NAME}:Q8_0": "ready"}
    answer = treadle("generate", f"{NAME}:Q8_0", *GREEDY, "--download-dir", cache)
    assert (answer.status, answer.out) == (0, treadle("generate", folder / min(parts), *GREEDY).out)
    assert hub.requests == []


@pytest.mark.parametrize("inner", ["", "/run-2"])
def test_an_adapter_is_told_from_a_model(pull, treadle, hub, cache, tiny_folder, tmp_path, inner):
    folder = write_adapter(tmp_path / "adapter", tiny_folder, base_model_name_or_path="org/base")
    files = {f"{inner}/{name}"[1:]: data for name, data in contents(folder).items()}
    hub.publish(files | {"config.json": b"{}"})
    assert "is an adapter that is not on disk" in treadle("show", NAME + inner, "--download-dir", cache).err
    assert "--revision is for models" in pull(NAME + inner, "--revision", "main").err
    assert f"Next: treadle chat org/base --lora {NAME}{inner} " in pull(NAME + inner).out
    hub.requests.clear()
    assert listed(treadle, cache) == {NAME + inner: "ready"}
    assert treadle("show", NAME + inner, "--json", "--download-dir", cache)["rank"] == 4
    assert treadle("generate", tiny_folder, *GREEDY, "--lora", NAME + inner, "--download-dir", cache).status == 0
    assert hub.requests == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "'t5' is not supported"),
        ({"attention_multiplier": 3.0}, "attention_multiplier"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights(pull, hub, cache, tiny_folder, tmp_path, change, message):
    edit_json(shutil.copytree(tiny_folder, tmp_path / "model") / "config.json", **change)
    hub.publish(contents(tmp_path / "model"))
    result = pull(NAME)
    assert (result.status, result.out) == (1, "")
    assert message in result.err
    assert hub.sent_bytes[WEIGHTS] <= PEEK
    assert not cache.exists()


def test_a_gguf_model_that_cannot_run_is_refused_by_its_header(pull, hub, cache, tiny_folder, tmp_path):
    write_llama(tmp_path / "m.gguf", tiny_folder, {}, {"llama.attention.scale": 0.5})
    hub.publish({"m-Q8_0.gguf": (data := (tmp_path / "m.gguf").read_bytes())})
    assert "llama.attention.scale" in pull(f"{NAME}:Q8_0").err
    assert hub.sent_bytes["m-Q8_0.gguf"] < len(data) / 2
    assert pull(f"{NAME}:Q8_0", "--hf-overrides", '{"llama.attention.scale": null}').status == 0


def test_a_name_that_fails_keeps_no_other_from_being_pulled(pull, files):
    result = pull("org/absent", NAME)
    assert (result.status, result.out.split()[:3]) == (1, [NAME, "is", "ready"])
    assert "error: org/absent: " in result.err


def test_a_broken_connection_is_taken_up_where_it_broke(pull, hub, files):
    hub.cuts[WEIGHTS] = [None, *[30_000] * 5]
    assert pull(NAME).status == 0
    assert hub.sent_bytes[WEIGHTS] == len(files[WEIGHTS]) + PEEK


@pytest.mark.parametrize("then", ["pull", "generate", "a Hub without ranges", "a damaged part"])
def test_a_pull_that_failed_goes_on(pull, treadle, hub, cache, files, then):
    hub.cuts[WEIGHTS] = [None, 150_000, 0, 0]
    assert pull(NAME).status == 1
    assert listed(treadle, cache) == {NAME: "incomplete"}
    (part,) = cache.rglob("*.incomplete")
    hub.has_ranges = then != "a Hub without ranges"
    if then == "a damaged part":
        part.write_bytes(bytes(150_000))
    result = treadle("generate", NAME, *GREEDY, "--download-dir", cache) if then == "generate" else pull(NAME)
    assert result.status == 0
    assert (hub.sent_bytes[WEIGHTS] <= len(files[WEIGHTS]) + 2 * PEEK) == (then in ("pull", "generate"))
    assert [path.read_bytes() for path in cache.rglob(WEIGHTS)] == [files[WEIGHTS]]
    assert not part.exists()
    assert listed(treadle, cache) == {NAME: "ready"}


def test_a_terminal_gets_a_bar_and_ctrl_c_loses_nothing(pull, hub, cache, files, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    hub.cuts[WEIGHTS], hub.stalls_at_cuts = [None, 150_000], True
    screen, terminal = pty.openpty()
    with subprocess.Popen([TREADLE, "pull", NAME, "--download-dir", cache], stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"150.0/219" not in shown:
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
            os.close(screen)
    assert "of which 150 kB are there already" in pull(NAME).err
    assert hub.sent_bytes[WEIGHTS] == len(files[WEIGHTS]) + 2 * PEEK


def test_a_cached_model_moves_only_on_request_and_only_once_it_is_whole(pull, treadle, hub, cache, files):
    def weights():
        storage = cache / "models--org--model"
        return (storage / "snapshots" / (storage / "refs/main").read_text() / WEIGHTS).read_bytes()

    assert "--update" not in pull(NAME).err + pull(NAME).err
    newer = files[WEIGHTS][:-2] + b"\1\0"
    hub.publish(files | {WEIGHTS: newer})
    assert "--update would move to it" in pull(NAME).err
    assert weights() == files[WEIGHTS]
    hub.cuts[WEIGHTS] = [None, 1000, 0, 0]
    assert pull(NAME, "--update").status == 1
    assert weights() == files[WEIGHTS]
    assert listed(treadle, cache) == {NAME: "ready"}
    assert "moved from the commit" in pull(NAME, "--update").err
    assert weights() == newer
    hub.requests.clear()
    assert treadle("generate", NAME, *GREEDY, "--download-dir", cache).status == 0
    assert hub.requests == []


def test_a_disk_without_room_is_refused_at_once(pull, hub, files, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "give another --download-dir" in pull(NAME).err
    assert hub.sent_bytes[WEIGHTS] == PEEK
