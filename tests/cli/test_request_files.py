"""What bulk mode and `run-batch` have in common: how they read their input, and report their progress."""

import gzip
import json

import pytest

from tests.support import run_cli
from treadle import ConfigError, EngineArgs
from treadle.cli import job_progress
from treadle.cli.batch_format import BatchFormat, result_of
from treadle.cli.file_job import FileJob
from treadle.cli.request_file import check_is_json_lines, read_lines

REQUESTS = [{"custom_id": "a", "prompt": "café\u2028"}, {"custom_id": "b", "prompt": "two"}]
CLEAN = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in REQUESTS)
COMMANDS = ["generate", "run-batch"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.rstrip("\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff\r\n \n" + CLEAN.replace("\n", " \n\n\t"),
        # Two files, joined.
        CLEAN.replace("\n", "\n\ufeff", 1),
    ],
)
def test_an_untidy_file_reads_like_a_clean_one(path, text):
    path.write_bytes(text.encode())
    check_is_json_lines(path)
    assert [line.parse() for line in read_lines(path)] == REQUESTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(REQUESTS).encode(), "is a JSON array"),
        (("\ufeff\r\n" + json.dumps(REQUESTS, indent=2) + "\n\n").encode(), "is a JSON array"),
        (json.dumps(REQUESTS).replace("}, ", "},\n").encode(), "is a JSON array"),
        (b"[]", "is a JSON array"),
        ("\n".join(json.dumps(request, indent=2) for request in REQUESTS).encode(), "is indented JSON"),
        *((CLEAN.encode(encoding), "is not UTF-8") for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        (("\n" + CLEAN).encode("utf-16-le"), "is not UTF-8"),
        (CLEAN.encode("cp1252", "ignore"), "is not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0), "is not UTF-8"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        check_is_json_lines(path)


def test_a_first_line_that_only_looks_like_an_array_leaves_the_others_readable(path):
    path.write_text("[INFO] exported\n" + CLEAN)
    check_is_json_lines(path)
    assert [line.parse() for line in list(read_lines(path))[1:]] == REQUESTS


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("content", "message"), [(b"[\n{}\n]\n", "JSON array"), (CLEAN.encode("utf-16"), "UTF-8")])
def test_such_a_file_gets_one_message_and_no_output(command, content, message, path, tiny_folder, tmp_path):
    path.write_bytes(content)
    run = run_cli(command, tiny_folder, "--input", path, "--output", tmp_path / "results.jsonl")
    (only_line,) = run.stderr.splitlines()
    assert (run.returncode, list(tmp_path.iterdir())) == (1, [path])
    assert message in only_line


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n\r\n"])
def test_an_empty_input_gives_an_empty_output(command, content, path, tiny_folder, tmp_path):
    path.write_bytes(content)
    run = run_cli(command, tiny_folder, "--input", path, "--output", tmp_path / "results.jsonl")
    assert (run.returncode, (tmp_path / "results.jsonl").read_bytes()) == (0, b"")


def test_a_log_gets_lines_of_progress(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(job_progress, "_SECONDS_BETWEEN_REPORTS", 0)
    path.write_text(CLEAN)
    job = FileJob(path, tmp_path / "results.jsonl", BatchFormat(), EngineArgs("model"), {})
    with job.recording("checkpoint") as record:
        for line in job.pending_lines():
            record(line, result_of(line.number, 200, {}), None)
    assert capsys.readouterr().err.splitlines() == ["1 of 2 requests done", "2 of 2 requests done"]
