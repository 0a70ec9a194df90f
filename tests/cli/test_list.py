"""`treadle list`, and the names of Ollama's models."""

# ruff: noqa: F811

import hashlib
import json
import os
import shutil
import time

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.gguf_files import write_llama
from tests.checkpoint.test_hub import cache, contents, hub  # noqa: F401
from treadle import LLM, CheckpointError
from treadle.checkpoint.hub import Repository

GREEDY = "hello", "--temperature", 0, "--max-tokens", 4, "--num-threads", 1
LIBRARY = "manifests/registry.ollama.ai/library"


@pytest.fixture(scope="module")
def gguf(tiny_folder, tmp_path_factory):
    write_llama(path := tmp_path_factory.mktemp("gguf") / "m.gguf", tiny_folder, {})
    return path


def add_blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, **layers):
    kinds = {kind: {"mediaType": f"application/vnd.ollama.image.{kind}"} for kind in layers}
    return {"schemaVersion": 2, "layers": [kinds[kind] | add_blob(store, data) for kind, data in layers.items()]}


def add_model(store, place, content=None, **layers):
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(json.dumps(content or manifest(store, **layers)))


@pytest.fixture
def listed(treadle, cache):
    def listed():
        entries = treadle("list", "--json", "--download-dir", cache)
        return {" ".join(filter(None, [each["name"], each["revision"]])): each["status"] for each in entries}

    return listed


def test_each_name_finds_its_own_file_without_the_hub(treadle, listed, hub, cache, tiny_folder, gguf):
    assert "no models yet" in treadle("list", "--download-dir", cache).err
    names = "m-Q4_0.gguf", "m-UD-Q4_K_XL.gguf", "other/m-draft-Q4_0.gguf", "plain.gguf", "mmproj-F16.gguf"
    hub.publish(contents(tiny_folder) | dict.fromkeys(names, gguf.read_bytes()))
    hub.publish(contents(tiny_folder) | {"README.md": b""}, "v2")
    for revision in ("main", "v2"):
        snapshot_download(NAME, cache_dir=cache, revision=revision)
    hub.requests.clear()
    labels = "Q4_0", "UD-Q4_K_XL", names[2], names[3]
    assert listed() == dict.fromkeys([NAME, f"{NAME} v2", *(f"{NAME}:{label}" for label in labels)], "ready")
    for entry in treadle("list", "--json", "--download-dir", cache):
        repository = Repository(entry["name"], entry["revision"], str(cache))
        assert entry["path"] == str(repository.gguf_file() if repository.is_gguf else repository.tokenizer_folder())
    for blob in cache.glob("*/blobs/*"):
        os.utime(blob, (0, time.time() - 3.5 * 86400))
    rows = [line.split() for line in treadle("list", "--download-dir", cache).out.splitlines()]
    size = str(round(sum(map(len, contents(tiny_folder).values())) / 1000))
    assert rows[1] == [NAME, "generate", size, "kB", "3", "days", "ago", "ready"]
    assert rows[2][:3] == [NAME, "--revision", "v2"]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "data", "status"),
    [
        ("model.safetensors", None, "incomplete"),
        ("tokenizer.json", None, "incomplete"),
        ("generation_config.json", None, "incomplete"),
        ("model.safetensors", b"cut", "damaged"),
        ("config.json", b"\xff{", "damaged"),
        ("config.json", b'{"model_type": "t5"}', "unsupported"),
    ],
)
def test_a_fault_marks_its_model_alone(listed, hub, cache, tiny_folder, name, data, status):
    hub.publish(contents(tiny_folder))
    Repository(NAME, download_dir=str(cache)).weight_files(())
    shutil.copytree(cache / "models--org--model", cache / "models--org--other")
    blob = next(cache.glob(f"models--org--model/snapshots/*/{name}")).resolve()
    blob.write_bytes(data) if data else blob.unlink()
    (cache / "models--a--file").touch()
    (cache / "models--no--snapshots/refs").mkdir(parents=True)
    (cache / "models--no--snapshots/refs/main").write_bytes(b"\xff")
    assert listed() == {NAME: status, "org/other": "ready"}


def test_gguf_files_that_lack_a_part_or_are_cut_are_marked(listed, hub, cache, gguf):
    files = {"m-Q4_0-00002-of-00002.gguf": gguf.read_bytes(), "m-Q8_0.gguf": gguf.read_bytes()[:-9], "m-F16.gguf": b""}
    hub.publish(files)
    for name in files:
        hf_hub_download(NAME, name, cache_dir=cache)
    assert listed() == {f"{NAME}:Q4_0": "incomplete", f"{NAME}:Q8_0": "damaged", f"{NAME}:F16": "damaged"}


def test_ollamas_models_run_by_the_names_that_are_listed(treadle, listed, ollama, tmp_path, gguf):
    data, home, service = gguf.read_bytes(), tmp_path / "user/.ollama/models", tmp_path / "service"
    add_model(ollama, f"{LIBRARY}/tiny/latest", model=data, template=b"{{ .Prompt }}")
    add_model(home, f"{LIBRARY}/tiny/latest", model=b"hidden by the first store")
    add_model(home, "manifests/registry.ollama.ai/ann/tiny/1b", model=data, system=b"Be brief.")
    add_model(service, "manifests/hf.co/org/Tiny-GGUF/Q8_0", model=data)
    # A list of manifests, of which that for MLX was not fetched.
    children = [{"digest": "sha256:" + "0" * 64}, add_blob(ollama, json.dumps(manifest(ollama, model=data)).encode())]
    add_model(ollama, "manifests-v2/ollama.com/library/newer/4b", {"manifests": children})
    names = [f"ollama://{name}" for name in ("tiny:latest", "ann/tiny:1b", "hf.co/org/Tiny-GGUF:Q8_0", "newer:4b")]
    assert listed() == dict.fromkeys(names, "ready")
    expected = treadle("generate", gguf, *GREEDY).out
    for name in [*names, "ollama://Tiny", "ollama://registry.ollama.ai/library/tiny"]:
        result = treadle("generate", name, *GREEDY)
        assert (result.status, result.out) == (0, expected)
        assert ("a system prompt" in result.err) == ("ann" in name)
    assert treadle("show", names[0], "--json") == treadle("show", gguf, "--json") | {"name": names[0]}
    assert f"Next: treadle chat {names[0]}\n" in treadle("pull", names[0]).out


def test_what_ollama_has_and_cannot_be_run_is_marked_and_refused(listed, ollama, gguf):
    add_model(ollama, f"{LIBRARY}/tuned/latest", model=gguf.read_bytes(), adapter=b"GGUF")
    add_model(ollama, f"{LIBRARY}/mlx/latest", tensor=b"values")
    add_model(ollama, f"{LIBRARY}/gone/latest", model=b"deleted")
    (ollama / f"blobs/sha256-{hashlib.sha256(b'deleted').hexdigest()}").unlink()
    add_model(ollama, f"{LIBRARY}/list/latest", [1])
    add_model(ollama, f"{LIBRARY}/odd/latest", {"layers": [{"mediaType": "application/vnd.ollama.image.model"}]})
    faults = {
        "tuned": ("unsupported", "has an adapter; give .* with --lora"),
        "mlx": ("unsupported", "for MLX"),
        "gone": ("incomplete", "`ollama pull gone:latest`"),
        "list": ("damaged", "does not hold a JSON object"),
        "odd": ("damaged", "unusable digest"),
    }
    assert listed() == {f"ollama://{name}:latest": status for name, (status, _) in faults.items()}
    for name, (_, message) in (faults | {"absent": (None, "no model 'absent'.* it has: gone:latest")}).items():
        with pytest.raises(CheckpointError, match=message):
            LLM(f"ollama://{name}")


@pytest.mark.parametrize("command", ["chat", "show", "pull"])
def test_without_its_prefix_a_name_still_means_the_hubs_model(treadle, hub, cache, ollama, gguf, command):
    add_model(ollama, "manifests/registry.ollama.ai/ann/tiny/1b", model=gguf.read_bytes())
    result = treadle(command, "ann/tiny:1b", "--download-dir", cache)
    assert result.status == 1
    assert result.err.strip().endswith("give ollama://ann/tiny:1b")
    assert hub.requests
