"""Models by their Hub names, through the Hub's real client and a Hub on loopback."""

import itertools
import json
import logging
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants, hf_api, hf_hub_download, scan_cache_dir, snapshot_download

from tests.checkpoint.fake_hub import NAME, FakeHub
from tests.checkpoint.gguf_files import write_llama
from tests.checkpoint.quantised_files import gptq, quantise
from tests.support import TINY_EOS, TINY_TEMPLATE, edit_json, generate_one, greedy, save_tiny_model
from treadle import LLM, CheckpointError, EngineArgs
from treadle.checkpoint.hub import Repository, fetch
from treadle.cli.checkpoint_digest import digest_on_disk

CHAT = [{"role": "user", "content": "about"}]
UNNEEDED = {"README.md", "pytorch_model.bin", "consolidated.safetensors", "tekken.json", "original/config.json"}
# The files that the first release fetched.
RELEASED_PATTERNS = [
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "model*.safetensors*"),
]
# Starts a model, and prints its tokens and the HTTP libraries that it took. It cannot write under a read-only folder.
START = """
import errno, json, os, sys
name, cache, *read_only = sys.argv[1:]

def refuse_writes(event, arguments):
    is_write = event in ("os.mkdir", "os.symlink", "os.rename") or (event == "open" and arguments[2] & os.O_CREAT)
    if read_only and is_write and any(str(each).startswith(cache) for each in arguments[:2]):
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse_writes)
from treadle import LLM, SamplingParams
llm = LLM(name, download_dir=cache, num_threads=1)
(output,) = llm.generate("hello", SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
print(json.dumps([output.outputs[0].token_ids, [each for each in sys.modules if each in ("httpx", "httpx2")]]))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server, transformers_api = FakeHub(), transformers.utils.hub.hf_api()
    # The client has read its environment already, but a child process has not.
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "treadle"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    # Whatever `cache_dir` it is given, transformers looks for an adapter in the default cache.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + template[template.index("/{") :])
    for api in (hf_api.api, transformers_api):
        monkeypatch.setattr(api, "endpoint", server.url)
    for name, value in {"OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True, "DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A sharded model. Its template, its defaults and its second end token each have a file of their own."""
    folder = tmp_path_factory.mktemp("original")
    save_tiny_model(folder, shard_size="200KB")
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={})
    (folder / "chat_template.jinja").write_text("Newer: " + TINY_TEMPLATE)
    tokens = LLM(folder).chat(CHAT, greedy(), use_tqdm=False)[0].outputs[0].token_ids
    edit_json(folder / "generation_config.json", eos_token_id=[TINY_EOS, tokens[5]], temperature=0.25, do_sample=True)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def files(hub, original):
    """What the model needs. The repository has more."""
    needed = contents(original)
    hub.publish(needed | dict.fromkeys(UNNEEDED, b"{}"))
    return needed


@pytest.fixture
def opened(hub, cache):
    def opened(name=NAME, **options):
        return Repository(name, download_dir=str(cache), **options)

    return opened


def behaviour(model, **options):
    llm = LLM(model, num_threads=1, **options)
    (output,) = llm.chat(CHAT, greedy(logprobs=5), use_tqdm=False)
    return output.prompt_token_ids, output.outputs, llm.get_default_sampling_params().temperature


def cache_only(cache, names):
    for name in names:
        hf_hub_download(NAME, name, cache_dir=cache)


def fetch_all(repository):
    """Returns the contents of the model's folder."""
    folder = repository.folder_with("config.json")
    index = folder / "model.safetensors.index.json"
    repository.weight_files(json.loads(index.read_text())["weight_map"] if index.exists() else ())
    assert repository.tokenizer_folder() == folder
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start(cache, *read_only, name=NAME):
    command = [sys.executable, "-c", START, name, str(cache), *read_only]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return *json.loads(result.stdout), result.stderr


def make_released_bundle(cache, has_listing):
    """As the first release made it. Only the newer of the Hub's clients leave a listing."""
    snapshot_download(NAME, allow_patterns=RELEASED_PATTERNS, cache_dir=cache)
    if not has_listing:
        shutil.rmtree(cache / "models--org--model/trees")


def warnings(caplog):
    return [message for *source, message in caplog.record_tuples if source == ["treadle", logging.WARNING]]


@pytest.mark.parametrize("maker", ["nobody", "two downloads", "AutoTokenizer", "AutoConfig"])
def test_a_partial_cache_gives_the_original_s_ids_logits_and_defaults(hub, files, original, cache, maker, caplog):
    if maker == "two downloads":
        cache_only(cache, ["config.json", "tokenizer.json"])
    elif maker != "nobody":
        getattr(transformers, maker).from_pretrained(NAME, cache_dir=cache)
    expected = behaviour(original)
    assert (expected[1][0].finish_reason, expected[2]) == ("stop", 0.25)
    assert behaviour(NAME, download_dir=cache) == expected
    assert sorted(hub.sent) == sorted(files)
    hub.requests.clear()
    assert behaviour(NAME, download_dir=cache) == expected
    assert digest_on_disk(EngineArgs(NAME, download_dir=str(cache))) == digest_on_disk(EngineArgs(str(original)))
    assert hub.requests == warnings(caplog) == scan_cache_dir(cache).warnings == []


@pytest.mark.parametrize("is_mirror", [False, True])
def test_any_one_file_alone_or_missing_is_completed_at_its_own_commit(hub, files, tmp_path, is_mirror):
    whole = tmp_path / "whole"
    cache_only(whole, files)
    # The newer commit has dropped one file, gained one, and changed all others.
    newer = [*files.keys() - {"generation_config.json"}, "special_tokens_map.json"]
    hub.publish(dict.fromkeys(newer, b'{"newer": 1}'))
    hub.is_mirror = is_mirror
    few = [name for name in files if "-0000" not in name or "00001" in name]
    for number, (name, is_alone) in enumerate(itertools.product(few, [True, False])):
        cache = shutil.copytree(whole, tmp_path / str(number), symlinks=True)
        for path in cache.glob("*/snapshots/*/*"):
            if (path.name == name) != is_alone:
                path.resolve().unlink()
        assert fetch_all(Repository(NAME, download_dir=str(cache))) == files, (name, is_alone)


def test_further_templates_are_fetched(hub, files, cache, opened):
    hub.publish(files := files | {"additional_chat_templates/tool_use.jinja": b"tools"})
    cache_only(cache, [name for name in files if "/" not in name])
    assert fetch_all(opened()) == files


@pytest.mark.parametrize("failing", ["generation_config.json", "model-00002"])
def test_an_interrupted_download_is_an_error_and_is_continued(hub, files, opened, failing):
    hub.file_statuses = {name: 403 for name in files if name.startswith(failing)}
    with pytest.raises(CheckpointError, match="refused access"):
        fetch_all(opened())
    hub.file_statuses = {}
    assert fetch_all(opened()) == files
    assert sorted(hub.sent) == sorted(files)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_branch_or_a_commit_is_fetched_and_then_needs_no_network(hub, files, opened, is_mirror):
    changed = files | {"generation_config.json": b"{}"}
    commit, hub.is_mirror = hub.publish(changed, "refs/pr/1"), is_mirror
    for is_cached in (False, True):
        assert fetch_all(opened(revision=commit)) == changed
        assert fetch_all(opened(revision="refs/pr/1")) == changed
        assert fetch_all(opened()) == files
        assert (hub.requests == []) == is_cached
        hub.requests.clear()


def test_a_model_moves_whole_to_the_commit_that_another_tool_fetches_a_file_of(hub, files, cache, opened):
    fetch_all(opened())
    hub.publish(newer := files | {"generation_config.json": b"{}", "README.md": b"news"})
    assert fetch_all(opened()) == files
    Path(hf_hub_download(NAME, "README.md", cache_dir=cache)).with_name(".DS_Store").touch()
    assert fetch_all(opened()) == newer | {".DS_Store": b""}


def test_a_rank_on_another_host_takes_the_same_commit(hub, files, cache, opened):
    repository = opened()
    assert repository.config
    sent = pickle.dumps(repository)
    shutil.rmtree(cache)
    hub.publish(dict.fromkeys(files, b"{}"))
    (path,) = pickle.loads(sent).weight_files({"lm_head.weight"})
    assert path.read_bytes() == files[path.name]


def test_a_commit_that_the_hub_has_lost_is_replaced_unless_it_has_weights(hub, files, cache, opened, tmp_path):
    cache_only(cache, ["config.json", "tokenizer.json"])
    cache_only(tmp_path / "other", ["config.json", "model.safetensors.index.json", min(n for n in files if "-0" in n)])
    hub.commits.clear()
    hub.publish(newer := files | {"tokenizer.json": b"{}"})
    assert fetch_all(opened()) == newer
    with pytest.raises(CheckpointError, match=r"no longer has the cached commit .*; delete .*snapshots"):
        fetch_all(Repository(NAME, download_dir=str(tmp_path / "other")))


def test_a_slow_hub_is_waited_for_if_the_weights_have_to_come_from_it(hub, files, cache, opened, monkeypatch):
    cache_only(cache, ["config.json", "tokenizer.json"])
    monkeypatch.setattr(fetch, "SHORT_WAIT_SECONDS", 0.01)
    hub.delay = 0.05
    assert opened().generation_config["temperature"] == 0.25


def test_a_passing_failure_of_the_hub_is_tried_again(hub, files, opened):
    hub.next_statuses = [503]
    assert fetch_all(opened()) == files


def cut_off(hub, how, monkeypatch):
    if how == "refuses":
        hub.stop()
    elif how == "hangs":
        hub.delay = None
    elif how == "fails":
        hub.next_statuses = [502] * 20
    elif how == "gated":
        hub.accepted_tokens = []
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("how", ["refuses", "hangs", "fails", "gated", "offline"])
def test_a_released_bundle_starts_without_the_hub_and_says_what_is_unsure(
    hub, files, original, cache, how, monkeypatch, caplog
):
    make_released_bundle(cache, has_listing=False)
    cut_off(hub, how, monkeypatch)
    monkeypatch.setattr(fetch, "SHORT_WAIT_SECONDS", 0.3)
    assert behaviour(NAME, download_dir=cache) == behaviour(original)
    (warning,) = warnings(caplog)
    assert "may be incomplete" in warning
    assert "special_tokens_map.json" in warning
    assert "generation_config.json" not in warning


def test_a_released_bundle_waits_once_and_briefly_for_a_hub_that_hangs(hub, files, cache, monkeypatch):
    make_released_bundle(cache, has_listing=False)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")
    hub.requests.clear()
    hub.delay = None
    began = time.monotonic()
    *_, stderr = start(cache)
    assert time.monotonic() - began < 20
    assert stderr.count("may be incomplete") == len(hub.requests) == 1


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_complete_bundle_asks_the_hub_at_most_once_even_if_it_is_read_only(hub, files, cache, has_listing):
    # The first release left this file out, and tokenizer_config.json takes its place.
    hub.publish(files | {"added_tokens.json": b"{}"})
    make_released_bundle(cache, has_listing)
    before = sorted(cache.rglob("*"))
    if not has_listing:
        assert "cached copy" not in start(cache, "read-only")[2]
    hub.requests.clear()
    tokens, http_libraries, stderr = start(cache, "read-only")
    assert (len(tokens), http_libraries, hub.requests, stderr) == (4, [], [], "")
    assert sorted(cache.rglob("*")) == before


def test_a_read_only_cache_that_lacks_a_file_starts_and_says_so(hub, files, cache):
    cache_only(cache, files.keys() - {"generation_config.json"})
    *_, stderr = start(cache, "read-only")
    assert "lacks generation_config.json, so end tokens" in stderr
    assert "Read-only file system); give another --download-dir" in stderr


def test_a_copy_of_a_bundle_is_known_to_be_complete(hub, files, cache, opened, tmp_path, caplog):
    fetch_all(opened())
    hub.stop()
    assert fetch_all(Repository(NAME, download_dir=str(shutil.copytree(cache, tmp_path / "copy")))) == files
    assert warnings(caplog) == []


def test_what_transformers_found_absent_is_not_asked_for_again(hub, tiny_folder, cache, caplog):
    hub.publish(contents(tiny_folder))
    transformers.AutoTokenizer.from_pretrained(NAME, cache_dir=cache)
    transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=cache)
    hub.requests.clear()
    assert behaviour(NAME, download_dir=cache) == behaviour(tiny_folder)
    assert hub.requests == warnings(caplog) == []


def test_a_file_that_was_missed_offline_is_named_and_later_fetched(hub, files, cache, opened, monkeypatch, caplog):
    cache_only(cache, files.keys() - {"generation_config.json"})
    with monkeypatch.context() as patch:
        cut_off(hub, "offline", patch)
        assert opened().generation_config == {}
    assert "generation_config.json" in warnings(caplog)[0]
    assert opened().generation_config["temperature"] == 0.25


@pytest.mark.parametrize("damage", ["", "[]", '{"format_version": 1, "files": [1]}', '{"format_version": 1}'])
def test_a_damaged_listing_is_asked_for_again(hub, files, cache, opened, damage):
    fetch_all(opened())
    next(cache.glob("*/.treadle/*")).write_text(damage)
    next(cache.glob("*/snapshots/*/generation_config.json")).unlink()
    assert fetch_all(opened()) == files


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        (["tekken.json", "model.safetensors"], ["consolidated.safetensors", "params.json"]),
        (["tokenizer.json", "added_tokens.json", "model.safetensors"], ["adapter_model.safetensors"]),
        (["tokenizer.json", "chat_template.jinja", "model.safetensors"], ["tekken.json"]),
        (["tokenizer.json", "tekken.json", "model.safetensors"], []),
        (["tokenizer.json", "quantize_config.json", "gptq_model-4bit-128g.safetensors"], ["consolidated.safetensors"]),
        (["tokenizer.json", "quant_config.json", "awq_model_w4_g128.safetensors"], ["original/model.safetensors"]),
    ],
)
def test_the_files_of_mistral_and_of_old_quantisers_are_found(hub, cache, opened, needed, unneeded):
    needed = dict.fromkeys(["config.json", *needed], b'{"bits": 4}')
    hub.publish(needed | dict.fromkeys(unneeded, b"{}"))
    cache_only(cache, ["config.json"])
    assert fetch_all(opened()) == needed
    hub.requests.clear()
    (weights,) = opened().weight_files(())
    assert Repository(str(weights.parent)).weight_files(()) == [weights]
    assert hub.requests == []


def test_an_old_gptq_checkpoint_answers_by_its_name_and_then_offline(hub, cache, tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path / "plain", dtype="float16", hidden_size=192, intermediate_size=384)
    folder, _ = quantise(tmp_path / "plain", tmp_path, gptq(desc_act=True))
    files = contents(folder)
    config = json.loads(files["config.json"])
    settings = {name: config["quantization_config"][name] for name in ("bits", "group_size", "desc_act")}
    del config["quantization_config"]
    files |= {"config.json": json.dumps(config).encode(), "quantize_config.json": json.dumps(settings).encode()}
    files["gptq_model-4bit-32g.safetensors"] = files.pop("model.safetensors")
    hub.publish(files)
    expected = behaviour(folder)
    assert behaviour(NAME, download_dir=cache) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert behaviour(NAME, download_dir=cache) == expected
    assert not warnings(caplog)


def test_of_several_quantised_files_only_the_noted_one_is_taken(hub, opened):
    files = {"config.json": b"{}", "a.safetensors": b"a", "b.safetensors": b"b"}
    hub.publish(files | {"quantize_config.json": b'{"model_file_base_name": "b"}'}, "noted")
    hub.publish(files | {"quantize_config.json": b'{"model_file_base_name": null}'})
    assert [path.name for path in opened(revision="noted").weight_files(())] == ["b.safetensors"]
    with pytest.raises(CheckpointError, match=r"but only a\.safetensors, b\.safetensors"):
        opened().weight_files(())


def test_a_shard_that_the_repository_lacks_is_named(hub, files, opened):
    lost = min(name for name in files if name.endswith(".safetensors"))
    hub.publish({name: data for name, data in files.items() if name != lost})
    with pytest.raises(CheckpointError, match=f"{NAME} has no {lost}$"):
        fetch_all(opened())


def test_an_index_of_shards_that_do_not_exist_is_passed_over(hub, files, tiny_folder, cache):
    index = "model.safetensors.index.json"
    hub.publish(contents(tiny_folder) | {index: files[index]})
    assert behaviour(NAME, download_dir=cache) == behaviour(tiny_folder)


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_0"])
@pytest.mark.parametrize(("token", "reason"), [(None, "log in"), ("hf_other", "not in the authorized list")])
def test_a_gated_model_asks_for_its_licence_and_a_token(hub, files, cache, name, token, reason):
    hub.accepted_tokens = ["hf_mine"]
    message = f"gated: accept its licence at https://huggingface.co/{NAME}, and give a token .*HF_TOKEN.*{reason}"
    with pytest.raises(CheckpointError, match=message):
        LLM(name, download_dir=cache, hf_token=token)
    assert not cache.exists()
    assert generate_one(LLM(NAME, download_dir=cache, hf_token="hf_mine"), "hello", greedy(1)).finished


def test_a_token_that_is_not_valid_is_blamed_and_not_shown(hub, files, opened):
    with pytest.raises(CheckpointError, match=r"refused access .*Invalid credentials") as error:
        fetch_all(opened(token="hf_revoked"))
    assert "hf_revoked" not in str(error.value)


def test_gated_weights_beside_cached_small_files_ask_for_the_same(hub, files, opened):
    assert opened().config
    hub.accepted_tokens = []
    with pytest.raises(CheckpointError, match="gated: accept its licence"):
        fetch_all(opened())


@pytest.mark.parametrize("label", ["", ":Q4_0"])
@pytest.mark.parametrize(
    ("name", "revision", "trouble", "message"),
    [
        ("org/other", None, None, "'org/other' is neither a folder nor a model on the Hub; if it is private"),
        ("org/other", None, "mirror", "'org/other' is neither a folder nor a model on the Hub"),
        ("org/a--b", None, None, "is neither a folder nor a model on the Hub"),
        (NAME, "v9", None, "has no revision 'v9'"),
        (NAME, "v9", "mirror", "with the revision 'v9'"),
        (NAME, None, "refuses", "the Hub at 127.0.0.1 cannot be reached .*refused"),
        (NAME, None, "hangs", "cannot be reached .*timed out"),
        (NAME, None, "offline", "HF_HUB_OFFLINE is set"),
        (NAME, None, "fails", "answers with the status 502"),
    ],
)
def test_each_failure_names_its_own_cause(hub, files, cache, monkeypatch, name, label, revision, trouble, message):
    monkeypatch.setattr("treadle.checkpoint.hub.client._SECONDS_BEFORE_RETRIES", (0,))
    if trouble == "hangs":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    if trouble == "mirror":
        hub.is_mirror = True
    elif trouble:
        cut_off(hub, trouble, monkeypatch)
    with pytest.raises(CheckpointError, match=message):
        LLM(name + label, revision=revision, download_dir=cache)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["M-Q4_0.gguf", "mmproj-F16.gguf"], r"has no config\.json; for GGUF, .* It has: M-Q4_0\.gguf$"),
        (["config.json", "M-Q4_0.gguf"], r"has no model\.safetensors; for GGUF, .* It has: M-Q4_0\.gguf$"),
        (["config.json", "pytorch_model.bin"], "never pickles"),
        (["config.json", "consolidated.safetensors"], r"but only consolidated\.safetensors"),
        ([], "has no files"),
    ],
)
def test_a_repository_of_other_files_is_explained(hub, opened, names, message):
    hub.publish(dict.fromkeys(names, b"{}"))
    with pytest.raises(CheckpointError, match=message):
        opened().weight_files(())
    assert set(hub.sent) <= {"config.json"}


def test_a_type_fetches_those_files_alone_and_then_needs_no_network(hub, tiny_folder, tmp_path, cache):
    write_llama(tmp_path / "whole.gguf", tiny_folder, {})
    write_llama(tmp_path / "M_q4_0-it.gguf", tiny_folder, {}, split_max_tensors=7)
    parts = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.glob("M_q4_0-it-*")}
    hub.publish(parts | dict.fromkeys(["M-BF16.gguf", "mmproj-F16.gguf", "mtp-M-Q4_0.gguf", "README.md"], b""))
    with pytest.raises(CheckpointError, match=r"no GGUF file of the type F16; it has: M-BF16\.gguf, Q4_0/[^,]*$"):
        LLM(f"{NAME}:F16", download_dir=cache)
    # Another tool was interrupted, and the model has changed since.
    cache_only(cache, [max(parts)])
    hub.publish(dict.fromkeys(parts, b"newer"))
    expected = behaviour(tmp_path / "whole.gguf")
    assert behaviour(f"{NAME}:Q4_0", download_dir=cache) == expected
    assert sorted(hub.sent) == sorted(parts)
    hub.requests.clear()
    for name in (f"hf.co/{NAME}:q4_0", f"https://huggingface.co/{NAME}:{max(parts)}"):
        assert behaviour(name, download_dir=cache) == expected
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "is_gguf"),
    [("hf.co/org/M-GGUF", True), ("org/M:latest", True), ("hf.co/org/M", False), ("org/M-GGUF", False)],
)
def test_ollama_s_name_of_a_gguf_repository_needs_no_type(name, is_gguf):
    assert Repository(name).is_gguf == is_gguf


def test_a_choice_among_files_is_announced_and_does_not_depend_on_the_cache(hub, opened, caplog):
    hub.publish({"M-UD-Q4_K_M.gguf": b"dynamic", "M-Q4_K_M.gguf": b"plain"})
    assert opened(f"{NAME}:UD-Q4_K_M").gguf_file().read_bytes() == b"dynamic"
    assert warnings(caplog) == []
    assert opened(f"{NAME}:Q4_K_M").gguf_file().read_bytes() == b"plain"
    assert "taking M-Q4_K_M.gguf for Q4_K_M; to have M-UD-Q4_K_M.gguf," in warnings(caplog)[0]


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_released_bundle_of_gguf_needs_no_network(hub, cache, opened, has_listing):
    hub.publish({"M-Q4_0.gguf": b"four", "M-Q8_0.gguf": b"eight"})
    snapshot_download(NAME, allow_patterns=["M-Q4_0.gguf"], cache_dir=cache)
    if not has_listing:
        shutil.rmtree(cache / "models--org--model/trees")
    hub.requests.clear()
    assert opened(f"{NAME}:Q4_0").gguf_file().read_bytes() == b"four"
    assert hub.requests == []


def test_a_type_from_a_newer_commit_leaves_the_older_ones_usable_offline(hub, opened, monkeypatch, caplog):
    hub.publish({"M-Q4_0.gguf": b"four"})
    old = opened(f"{NAME}:Q4_0").gguf_file()
    hub.publish({"M-Q4_0.gguf": b"newer", "M-Q8_0.gguf": b"eight"})
    assert opened(f"{NAME}:Q8_0").gguf_file().read_bytes() == b"eight"
    monkeypatch.setattr(fetch, "SHORT_WAIT_SECONDS", 0.1)
    hub.delay = None
    assert opened(f"{NAME}:Q4_0").gguf_file() == old
    assert f"using {old}" in warnings(caplog)[0]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its files by name, and its vector for a text."""
    from tests.pooling.library_files import save_base, save_projecting_embedder

    folder = tmp_path_factory.mktemp("embedder")
    save_projecting_embedder(folder, save_base(tmp_path_factory.mktemp("base")))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}, vector(folder)


def vector(model, **options):
    return LLM(model, num_threads=1, **options).embed("weft", use_tqdm=False)[0].outputs.embedding


@pytest.mark.parametrize("maker", ["nobody", "a mirror", "the first release", "an older client"])
def test_an_embedders_modules_are_fetched_and_then_need_no_network(hub, embedder, cache, maker, caplog):
    files, expected = embedder
    hub.publish(files | dict.fromkeys(["vocab.txt", "2_Dense/pytorch_model.bin", "onnx/config.json"], b"{}"))
    hub.is_mirror = maker == "a mirror"
    if maker in ("the first release", "an older client"):
        make_released_bundle(cache, has_listing=maker == "the first release")
    assert vector(NAME, download_dir=cache) == expected
    assert sorted(hub.sent) == sorted(files)
    hub.requests.clear()
    assert vector(NAME, download_dir=cache) == expected
    assert hub.requests == warnings(caplog) == []


@pytest.mark.parametrize("has_listing", [False, True])
def test_an_embedder_never_pools_otherwise_for_lack_of_a_file(
    hub, embedder, tmp_path, has_listing, monkeypatch, caplog
):
    hub.publish(embedder[0])
    vector(NAME, download_dir=tmp_path / "whole")
    cut_off(hub, "offline", monkeypatch)
    unsure = ["config_sentence_transformers.json", "sentence_bert_config.json"]
    for number, name in enumerate(["modules.json", *unsure, "1_Pooling/config.json", "2_Dense/model.safetensors"]):
        cache = shutil.copytree(tmp_path / "whole", tmp_path / str(number), symlinks=True)
        next(cache.glob(f"*/snapshots/*/{name}")).unlink()
        if not has_listing:
            shutil.rmtree(next(cache.glob("*/.treadle")))
        if name in unsure and not has_listing:
            vector(NAME, download_dir=cache)
            assert f"may lack {name}" in warnings(caplog)[-1]
        else:
            with pytest.raises(CheckpointError, match=f"{name}.*HF_HUB_OFFLINE"):
                vector(NAME, download_dir=cache)


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_decoders_bundle_without_those_files_generates_but_does_not_embed(
    hub, files, embedder, original, cache, has_listing, monkeypatch, caplog
):
    hub.publish(files | {"modules.json": embedder[0]["modules.json"]})
    make_released_bundle(cache, has_listing)
    cut_off(hub, "offline", monkeypatch)
    assert behaviour(NAME, download_dir=cache) == behaviour(original)
    assert len(warnings(caplog)) == (0 if has_listing else 1)
    assert not any("modules.json" in each or "vocab.txt" in each for each in warnings(caplog))
    with pytest.raises(CheckpointError, match=r"modules\.json, which can say how the model pools"):
        LLM(NAME, download_dir=cache, convert="embed")


def test_a_module_that_has_only_a_pickle_is_refused_before_the_weights_are_fetched(hub, embedder, cache):
    hub.publish(
        {
            name.replace("2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"): each
            for name, each in embedder[0].items()
        }
    )
    with pytest.raises(CheckpointError, match="never pickles"):
        LLM(NAME, download_dir=cache)
    assert not any(name.endswith((".bin", ".safetensors")) for name in hub.sent)
