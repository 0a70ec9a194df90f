"""`treadle embed`, and what the other commands do with a pooling model."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

from tests.pooling.tiny_families import save_tiny
from tests.support import TREADLE, edit_tensors, run_cli, samples, wait_until
from treadle import LLM, PoolingParams
from treadle.bench.embedding import MAX_TOKENS, embed_texts
from treadle.cli.embedder import Embedder
from treadle.cli.text_file import open_texts
from treadle.errors import ConfigError

TEXTS = ["A loom", '"Weft" is [1] a word', "经纱 und Schuß"]
# The tiny model has a token for each byte, and takes 400.
TOO_LONG = "warp," * 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-bert")
    save_tiny(folder, "bert")
    return folder


@pytest.fixture(scope="module")
def vectors_of(folder):
    llm = LLM(folder)

    def vectors_of(texts, **fields):
        return np.array([each.outputs.data for each in llm.encode(texts, PoolingParams(**fields), use_tqdm=False)])

    return vectors_of


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def save_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def last_error(result):
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def read(path, content, input_format=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_texts(path, input_format) as texts:
        items = list(texts.items)
        assert texts.total == len(items)
        return items


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", TEXTS),
        ("a.jsonl", [json.dumps(text) for text in TEXTS]),
        ("a.JSONL", [json.dumps({"input": text, "id": None}) for text in TEXTS]),
        ("a", [json.dumps({"text": text, "year": 1785}) for text in TEXTS]),
    ],
)
@pytest.mark.parametrize(
    "saved", ["{}\n{}\n{}\n", "\ufeff{}\r\n{}\r\n{}", "\n \n{}\t\r\r{}\n\n{}\n\n", "{}\n\ufeff\n{}\n\ufeff{}\n"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, lines, saved):
    items = read(tmp_path / name, saved.format(*lines))
    assert [(each.id, each.content, each.problem) for each in items] == [(i, TEXTS[i], None) for i in range(3)]


def test_a_format_that_is_given_holds(tmp_path):
    assert read(tmp_path / "a.txt", '"a"')[0].content == '"a"'
    assert read(tmp_path / "a.txt", '"a"', "jsonl")[0].content == "a"
    assert read(tmp_path / "a.csv", '{"a",1}', "text")[0].content == '{"a",1}'


def test_prose_in_braces_is_not_taken_for_json(tmp_path):
    assert read(tmp_path / "a", "{{Infobox loom}}")[0].content == "{{Infobox loom}}"


def test_json_strings_that_are_read_as_text_get_a_warning(tmp_path, caplog):
    read(tmp_path / "a.txt", '"a"')
    read(tmp_path / "a", '"a"', "text")
    read(tmp_path / "a", '"Weft" and "warp"')
    assert not caplog.text
    assert read(tmp_path / "a", json.dumps("\u7ecf\n"))[0].content == r'"\u7ecf\n"'
    assert "--input-format jsonl" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "A loom\n".encode("utf-16"), "is not UTF-8"),
        ("a.txt", json.dumps(TEXTS), "is a JSON array"),
        ("a.json", json.dumps(TEXTS, indent=2), "is a JSON array"),
        ("a", json.dumps({"text": "a"}, indent=2), "is indented JSON"),
        ("a.csv", "id,text\n1,A loom\n", "is a table"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut of', "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b'"a\0"', "a stray NUL"),
        (b"7", "neither a JSON string nor an object"),
        (b'{"body": "a"}', "needs a string as text or input, and has {'body'"),
        (b'{"input": ["a", "b"]}', "needs a string"),
        (b'{"text": "a", "id": NaN}', "the id must be"),
    ],
)
def test_a_bad_line_has_its_number_and_its_row(tmp_path, line, message):
    _, bad, last = read(tmp_path / "a.jsonl", b'"a"\n\n' + line + b'\n"b"')
    assert (bad.place, last.id, last.problem) == ("line 3", 2, None)
    assert message in bad.problem


def test_arguments_are_printed_as_json_lines(folder, vectors_of):
    flags = "--dimensions", 8, "--no-normalize", "--truncate-prompt-tokens", 12
    result = run_cli("embed", "--model", folder, *TEXTS, *flags)
    expected = vectors_of(TEXTS, dimensions=8, use_activation=False, truncate_prompt_tokens=12).tolist()
    rows = [{"id": row, "text": text, "embedding": expected[row]} for row, text in enumerate(TEXTS)]
    assert (result.returncode, list(map(json.loads, result.stdout.splitlines()))) == (0, rows)
    assert result.stderr.splitlines()[-1] == "3 texts: 2 cut to 12 tokens (the first is text 2), 0 bad"


def test_a_pipe_becomes_json_lines_with_its_ids(folder, vectors_of, here):
    lines = [{"id": "a", "text": "x\u2028y"}, {"text": "\ud800"}, {"_id": 7, "text": ""}, {"input": "z"}]
    result = run_cli("embed", folder, "--input", "-", "--output", "out.jsonl", input="\n".join(map(json.dumps, lines)))
    rows = list(map(json.loads, (here / "out.jsonl").read_text().splitlines()))
    assert [(row["id"], row["text"]) for row in rows] == [("a", "x\u2028y"), (7, ""), (3, "z")]
    assert [row["embedding"] for row in rows] == vectors_of(["x\u2028y", "", "z"]).tolist()
    assert (result.returncode, "\nline 2: " in result.stderr) == (1, True)
    assert "line 1 has an id and line 2 has none" in result.stderr
    assert result.stderr.count("do not say how it embeds") == 1


def test_a_bad_line_keeps_its_row_and_mending_it_loses_no_work(folder, vectors_of, here):
    command = "embed", folder, "--input", "in.txt", "--output", "out.npy", "--overwrite"
    save_lines(here / "in.txt", [TEXTS[0], "", TOO_LONG, *TEXTS[1:]])
    result = run_cli(*command)
    assert (result.returncode, "line 3: the text has about 501 tokens" in result.stderr) == (1, True)
    array = np.load("out.npy", mmap_mode="r")
    assert array.dtype == np.float32
    np.testing.assert_array_equal(array, np.insert(vectors_of(TEXTS), 1, np.nan, axis=0))

    mended = [TEXTS[2], "new", TOO_LONG, TEXTS[0]]
    save_lines(here / "in.txt", mended)
    result = run_cli(*command, "--truncate-prompt-tokens", -1)
    assert "4 texts (2 from an earlier run): 1 cut to 400 tokens (the first is line 3), 0 bad" in result.stderr
    np.testing.assert_array_equal(np.load("out.npy"), vectors_of(mended, truncate_prompt_tokens=-1))
    assert (result.returncode, names_in(here)) == (0, ["in.txt", "out.npy"])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_run_goes_on(folder, vectors_of, here, signal_number):
    texts = [str(number) for number in range(2100)]
    command = "embed", str(folder), "--input", "-", "--output", "out.npy"
    unfinished = here / "out.npy.treadle-part"
    with subprocess.Popen([TREADLE, *command], stdin=subprocess.PIPE, text=True) as process:
        # It does one group of texts, and then waits for the pipe.
        print(*texts, sep="\n", file=process.stdin, flush=True)
        wait_until(lambda: unfinished.exists() and unfinished.stat().st_size > 500_000)
        if signal_number == signal.SIGKILL:
            assert "another run is writing" in last_error(run_cli(*command, input="a"))
        process.send_signal(signal_number)
        assert process.wait() == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    assert not (here / "out.npy").exists()

    result = run_cli(*command, input="\n".join(texts))
    num_earlier = int(result.stderr.partition("2100 texts (")[2].split()[0])
    assert num_earlier >= (1 if signal_number == signal.SIGKILL else 1700)
    np.testing.assert_array_equal(np.load("out.npy"), vectors_of(texts))
    assert names_in(here) == ["out.npy"]


def test_the_fingerprint_has_all_that_changes_a_vector(folder):
    def fingerprint(engine, **fields):
        return Embedder(engine, PoolingParams(**fields)).fingerprint()

    engine = LLM(folder).llm_engine
    assert fingerprint(engine) == fingerprint(engine, truncate_prompt_tokens=-1)
    changes = {}, {"dimensions": 8}, {"use_activation": False}, {"truncate_prompt_tokens": 2}
    fingerprints = [fingerprint(engine, **fields) for fields in changes]
    for options in ({"quantization": "q8"}, {"pooler_config": {"pooling_type": "MEAN"}}):
        fingerprints.append(fingerprint(LLM(folder, **options).llm_engine))
    assert len(set(fingerprints)) == 6


def test_a_rerun_takes_no_vectors_of_other_weights(folder, here):
    model = shutil.copytree(folder, here / "model")
    command = "embed", model, "a", TOO_LONG, "--output", "out.npy", "--overwrite"
    run_cli(*command)
    before = [path.read_bytes() for path in sorted(here.glob("out.*"))]
    edit_tensors(model / "model.safetensors", lambda tensors: {name: 2 * each for name, each in tensors.items()})
    assert "holds the work of another model" in last_error(run_cli(*command))
    assert [path.read_bytes() for path in sorted(here.glob("out.*"))] == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a", "--output", "mine.jsonl"], "exists; choose another, or give --overwrite"),
        (["--input", "mine.jsonl", "--output", "mine.jsonl", "--overwrite"], "is the input"),
        (["a", "--output", "out.csv"], "must end in .npy or .jsonl"),
        (["a", "--input", "mine.jsonl"], "give either TEXTS or --input"),
        (["a", "--output", "out.npy", "--prompt-name", "query"], "has no prompt named 'query'"),
        ([TOO_LONG, "--output", "mine.jsonl", "--overwrite"], "no text could be embedded"),
        (["--input", "/dev/null", "--output", "mine.jsonl", "--overwrite"], "the input is empty"),
    ],
)
def test_a_mistake_leaves_the_files_as_they_are(folder, here, flags, message):
    (here / "mine.jsonl").write_text('"mine"')
    assert message in last_error(run_cli("embed", folder, *flags))
    assert (names_in(here), (here / "mine.jsonl").read_text()) == (["mine.jsonl"], '"mine"')


def test_a_vector_that_is_not_finite_makes_its_text_bad(folder, here):
    model = shutil.copytree(folder, here / "model")
    edit_tensors(model / "model.safetensors", lambda tensors: {name: each * np.nan for name, each in tensors.items()})
    result = run_cli("embed", model, "a")
    assert last_error(result) == "1 texts: 0 cut, 1 bad"
    assert "text 1: the model's vector for it is not finite" in result.stderr


def test_an_empty_input_gives_an_array_without_rows(folder, here):
    assert run_cli("embed", folder, "--input", "-", "--output", "out.npy", input="\n").returncode == 0
    assert (np.load("out.npy").shape, names_in(here)) == ((0, 72), ["out.npy"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["generate", "a"], "`treadle embed` runs it"),
        (["generate", "--input", "in.jsonl", "--output", "out.jsonl"], "`treadle embed` runs it"),
        (["chat"], "`treadle embed` runs it"),
        (["bench", "--only", "decode"], "decode needs a model that generates text"),
        (["embed", "a"], "with --convert embed it would"),
    ],
)
def test_the_wrong_kind_of_model_is_refused_without_its_weights(folder, tiny_folder, here, command, message):
    shutil.copy((tiny_folder if command[0] == "embed" else folder) / "config.json", here)
    save_lines(here / "in.jsonl", ['{"prompt": "a"}'])
    result = run_cli(command[0], here, *command[1:])
    assert message in last_error(result)
    assert len([line for line in result.stderr.splitlines() if "do not say how it embeds" not in line]) == 1


def test_bench_measures_a_pooling_model(folder):
    figures = json.loads(run_cli("bench", folder, "--repeat", 1, "--profile", "--json").stdout)
    assert (figures["workload"], figures["tok_s"] > 0, figures["profile"]["matmul"] > 0) == ("embed", True, True)


def test_the_workload_has_its_stated_size(real):
    texts = embed_texts(samples("wikitext-2-test-head.txt").read_text())
    tokenizer = real("sentence-transformers/all-MiniLM-L6-v2", "native").get_tokenizer()
    assert sum(min(len(tokenizer.encode(text)), MAX_TOKENS) for text in texts) == 38_467
