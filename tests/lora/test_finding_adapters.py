"""Adapters by their paths and Hub names, through the Hub's real client and a Hub on loopback."""

import pytest
from huggingface_hub import constants

from tests.checkpoint.fake_hub import NAME
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.lora.adapter_files import CONFIG, WEIGHTS, lora_request, write_adapter
from tests.support import greedy
from treadle import LLM, CheckpointError, EngineArgs
from treadle.checkpoint.adapters import adapter_files


@pytest.fixture
def server(hub):  # noqa: F811
    return hub


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    args = EngineArgs("unused", download_dir=str(tmp_path / "downloads"))
    return lambda name, **options: adapter_files(str(name), args, **options)


def files_in(folder="", mark=b""):
    return {f"{folder}{CONFIG}": b"{}" + mark, f"{folder}{WEIGHTS}": b"tensors" + mark}


def test_a_gated_adapter_from_the_hub_answers_as_its_folder_does_and_then_needs_no_hub(server, tiny_folder, tmp_path):
    folder = write_adapter(tmp_path / "adapter", tiny_folder)
    server.publish(
        {path.name: path.read_bytes() for path in folder.iterdir()} | {"optimizer.pt": b"", "README.md": b""}
    )
    server.accepted_tokens = {"hf_good"}

    def answers(*paths, **options):
        llm = LLM(tiny_folder, enable_lora=True, download_dir=str(tmp_path / "downloads"), **options)
        requests = [path and lora_request(path) for path in paths]
        outputs = llm.generate(["hello"] * len(paths), greedy(2, logprobs=0), lora_request=requests, use_tqdm=False)
        return [output.outputs for output in outputs]

    with pytest.raises(ValueError, match="is gated"):
        answers(NAME)
    bare, local, *others = answers(None, folder, NAME, folder / WEIGHTS, folder / CONFIG, hf_token="hf_good")
    assert bare != local
    assert others == [local] * 3
    assert sorted(server.sent) == [CONFIG, WEIGHTS]
    server.requests.clear()
    assert answers(NAME) == [local]
    assert not server.requests


@pytest.mark.parametrize("is_mirror", [False, True])
def test_subfolders_and_files_of_a_repository(server, find, monkeypatch, is_mirror):
    server.is_mirror = is_mirror
    files = (
        files_in("sql/") | files_in("runs/7/", b" ") | {"gguf/a.gguf": b"a", "gguf/b.gguf": b"b", "one/c.gguf": b"c"}
    )
    server.publish(files | {"old/adapter_model.bin": b"", f"old/{CONFIG}": b"{}"})
    expected = {
        f"{NAME}/sql": [b"{}", b"tensors"],
        f"hf.co/{NAME}/runs/7/": [b"{} ", b"tensors "],
        f"{NAME}/sql/{WEIGHTS}": [b"{}", b"tensors"],
        f"{NAME}/gguf/b.gguf": [b"b"],
        f"{NAME}/one": [b"c"],
    }
    refused = {"": "add one of its folders to the path: old, runs/7, sql", "/gguf": "a.gguf, b.gguf", "/old": "pickle"}
    for inner, message in (refused | {"/sq": "has no adapter at 'sq'"}).items():
        with pytest.raises(CheckpointError, match=message):
            find(NAME + inner)
    assert not server.sent
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert {name: [path.read_bytes() for path in find(name)] for name in expected} == expected
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        find(f"{NAME}/gguf/a.gguf")


def test_a_cached_commit_is_left_only_for_an_adapter_that_it_lacks(server, find):
    server.publish(first := files_in("a/") | files_in("b/"))
    commit = find(f"{NAME}/a")[0].parents[1]
    server.publish(first | files_in("c/"))
    assert find(f"{NAME}/b")[0].parents[1] == commit
    assert find(f"{NAME}/c")[0].parents[1] != commit


def test_downloads_can_be_forbidden(server, find):
    server.publish(files_in())
    with pytest.raises(CheckpointError, match="nothing may be downloaded"):
        find(NAME, may_download=False)
    assert not server.requests
    assert find(NAME) == find(NAME, may_download=False)


def test_a_mistyped_path_is_reported_as_one(server, find, tiny_folder, tmp_path):
    write_adapter(tmp_path / "adapters" / "sql", tiny_folder)
    for name in ("adapters/slq", "./org/model", "sql", tmp_path / "a" / "b", "~/no/such/adapter", "a b/c"):
        with pytest.raises(CheckpointError, match=r"^there is no file or folder '/[^']*'$"):
            find(name)
    for name in ("a/" + "b" * 5000, "a\0b", "~no-such-user/a"):
        with pytest.raises(CheckpointError, match=r"cannot read|no file or folder"):
            find(f"./{name}" if "/b" in name else name)
    assert not server.requests
    with pytest.raises(CheckpointError, match=f"^there is no file or folder '{tmp_path}/adpaters/sql', and the Hub"):
        find("adpaters/sql")


def test_folders_and_files_that_are_no_adapter(find, tiny_folder, tmp_path):
    adapter = write_adapter(tmp_path / "run" / "checkpoint-5", tiny_folder)
    (adapter / WEIGHTS).unlink()
    cases = {
        tiny_folder: "a whole model",
        tiny_folder / "model.safetensors": f"has no file {CONFIG}",
        tiny_folder / "config.json": "neither a safetensors nor a GGUF file",
        tmp_path / "run": "add one of its folders to the path: checkpoint-5",
        adapter: f"has no {WEIGHTS}",
    }
    for path, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            find(path)
