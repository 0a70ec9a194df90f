"""`--lora` and `--lora-modules` in the commands that answer prompts and files."""

import io
import json
import shutil

import numpy as np
import pytest

from tests.lora.adapter_files import WEIGHTS, lora_request, write_adapter
from tests.support import greedy
from treadle import LLM, ConfigError, TreadleError
from treadle.api import llm_engine
from treadle.cli.main import app

PROMPT, CHAT = "A loom is", [{"role": "user", "content": "A loom is"}]
GREEDY = ("--temperature", 0, "--max-tokens", 12)


@pytest.fixture
def warp(tmp_path, tiny_folder):
    return write_adapter(tmp_path / "warp", tiny_folder, spread=0.3)


@pytest.fixture
def weft(tmp_path, tiny_folder):
    return write_adapter(tmp_path / "weft", tiny_folder, spread=0.3, seed=1)


@pytest.fixture
def treadle(tiny_folder, tmp_path, monkeypatch):
    """Runs a command in this process, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    return lambda command, *words: app([command, str(tiny_folder), *map(str, words)], standalone_mode=False) or 0


@pytest.fixture
def texts(tiny, warp):
    """What `LLM` answers with the adapter, and without."""
    results = tiny(enable_lora=True).generate([PROMPT] * 2, greedy(12), lora_request=[lora_request(warp), None])
    adapted, bare = (each.outputs[0].text for each in results)
    assert adapted != bare
    return adapted, bare


def write_lines(path, lines):
    path.write_text("".join(json.dumps({"custom_id": n, **line}) + "\n" for n, line in enumerate(lines)))


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_generate_and_chat_answer_with_the_adapter(treadle, tiny, warp, texts, capsys, monkeypatch):
    treadle("generate", PROMPT, "--lora", warp, *GREEDY)
    assert capsys.readouterr().out == texts[0] + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
    treadle("chat", "--lora", warp, *GREEDY)
    adapted, bare = tiny(enable_lora=True).chat([CHAT] * 2, greedy(12), lora_request=[lora_request(warp), None])
    assert capsys.readouterr().out[:-1] == adapted.outputs[0].text != bare.outputs[0].text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", PROMPT, "--lora", "absent"], "the adapter 'absent' cannot be used"),
        (["generate", PROMPT, "--lora", ""], "--lora is empty"),
        (["chat", "--lora", "a", "--lora", "b"], "more than once"),
        (["embed", "a", "--convert", "embed", "--lora", "absent"], "the adapter 'absent' cannot be used"),
        (["serve", "--port", 0, "--lora-modules", "sql=absent"], "the adapter 'sql' cannot be used"),
    ],
)
def test_a_mistake_shows_before_the_model_is_loaded(treadle, words, message, monkeypatch):
    monkeypatch.delattr(llm_engine, "load")
    with pytest.raises(TreadleError, match=message):
        treadle(*words)


@pytest.mark.parametrize("command", ["generate", "run-batch"])
def test_a_continued_job_needs_the_same_adapter(treadle, command, warp, weft, texts, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12}

    def run(num_lines, adapter):
        is_bulk = command == "generate"
        line = body if is_bulk else {"url": "/v1/completions", "body": body | {"model": "own"}}
        write_lines(requests, [line] * num_lines)
        flags = [] if adapter is None else ["--lora", adapter] if is_bulk else ["--lora-modules", f"own={adapter}"]
        assert treadle(command, "--input", requests, "--output", results, *flags) == 0
        return [(x if is_bulk else x["response"]["body"]["choices"][0])["text"] for x in read_lines(results)]

    assert run(1, warp) == [texts[0]]
    moved = shutil.copytree(warp, tmp_path / "moved")
    shutil.copy(weft / WEIGHTS, warp / WEIGHTS)
    # With one line, nothing is left to answer.
    for num_lines in (1, 2):
        with pytest.raises(ConfigError, match="or those of an adapter"):
            run(num_lines, warp)
    with pytest.raises(ConfigError, match="another model"):
        run(2, None)
    assert run(2, moved) == run(2, moved) == [texts[0]] * 2
    results.unlink()
    assert run(1, None) == [texts[1]]
    with pytest.raises(ConfigError, match="another model"):
        run(2, moved)


def test_a_batch_chooses_by_model_and_fails_a_mistyped_line(treadle, warp, texts, tmp_path):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12}
    lines = [{"url": "/v1/completions", "body": body | {"model": name}} for name in ("warp", "tiny", "wrap")]
    write_lines(tmp_path / "in.jsonl", lines)
    flags = ("--lora-modules", f"warp={warp}", "--served-model-name", "tiny")
    assert treadle("run-batch", *flags, "-i", "in.jsonl", "-o", "out.jsonl") == 1
    *answered, mistyped = (each["response"] for each in read_lines(tmp_path / "out.jsonl"))
    replies = [(each["body"]["model"], each["body"]["choices"][0]["text"]) for each in answered]
    assert (replies, mistyped["status_code"]) == ([("warp", texts[0]), ("tiny", texts[1])], 404)


def test_embed_uses_the_adapter_and_keeps_no_vector_of_another(treadle, tiny_folder, warp, weft, tmp_path):
    # The bad line makes the run keep its vectors for the next.
    (tmp_path / "texts.jsonl").write_text(f'"{PROMPT}"\n{{\n')
    flags = ("--convert", "embed", "--input", "texts.jsonl", "--output", "vectors.npy", "--overwrite")
    assert treadle("embed", *flags, "--lora", warp) == 1
    llm = LLM(tiny_folder, convert="embed", enable_lora=True)
    adapted, bare = (x.outputs.embedding for x in llm.embed([PROMPT] * 2, lora_request=[lora_request(warp), None]))
    assert np.load(tmp_path / "vectors.npy")[0].tolist() == adapted != bare
    for others in (["--lora", weft], []):
        with pytest.raises(ConfigError, match="the work of another model"):
            treadle("embed", *flags, *others)
