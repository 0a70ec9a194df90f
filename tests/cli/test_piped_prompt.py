"""Which standard input `treadle generate` takes, in real shells."""

import io
import shlex
import subprocess
import sys

import pytest

from tests.support import run_cli
from treadle import InvalidRequestError
from treadle.cli.piped_prompt import with_piped_text

# The command's own way to a prompt, without the second that the package's import takes.
PROGRAM = """
import runpy, sys, types
for name in ("typer", "treadle", "treadle.errors"):
    sys.modules[name] = types.SimpleNamespace(Option=lambda *_, **__: None, InvalidRequestError=ValueError)
take = runpy.run_path(sys.argv[1])["with_piped_text"]
print(repr(take(sys.argv[2] or None, {"--stdin": True, "--no-stdin": False}.get(sys.argv[-1]))))
"""
TAKE = [sys.executable, "-S", "-c", PROGRAM, with_piped_text.__code__.co_filename]


@pytest.mark.parametrize(
    ("script", "prompts", "notice"),
    [
        ("(sleep 0.5; echo text) | take ''", ["text"], ""),
        ("take '' < lines", ["a\nb"], ""),
        ("take '' < /dev/null", [None], ""),
        ("echo text | take ask --stdin", ["text\n\nask"], ""),
        ("true | take ask --stdin", ["ask"], ""),
        ("take ask < /dev/null", ["ask"], ""),
        ("take ask <&-", ["ask"], ""),
        ("echo text | take ask", ["ask"], "--stdin reads it"),
        ('while read x; do take "$x"; done < lines', ["a", "b"], "--stdin reads it"),
        ('while read x; do take "$x" --no-stdin; done < lines', ["a", "b"], ""),
    ],
)
def test_a_pipe_beside_a_prompt_is_read_only_if_asked_for(tmp_path, script, prompts, notice):
    (tmp_path / "lines").write_text("a\nb\n")
    command = ["bash", "-c", script.replace("take", shlex.join(TAKE))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=20)
    assert result.stdout.splitlines() == list(map(repr, prompts))
    assert notice in result.stderr if notice else result.stderr == ""


def test_a_program_that_leaves_the_pipe_open_is_not_waited_for():
    with subprocess.Popen([*TAKE, "ask"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.wait(20) == 0
        assert process.stdout.read() == "'ask'\n"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\xef\xbb\xbf one\r\n\r\ntw\xc3\xb6 \r\n\r\n", " one\n\ntw\xf6 "),
        (b"", InvalidRequestError("standard input has no text")),
        (b"\xef\xbb\xbf \r\n", InvalidRequestError("standard input has no text")),
        ("text".encode("utf-16"), InvalidRequestError("not text in UTF-8")),
        ("text".encode("utf-16-le"), InvalidRequestError("not text in UTF-8")),
        pytest.param(b"y" * (33 << 20), InvalidRequestError("more than 32 MiB"), id="endless"),
    ],
)
def test_what_is_piped_reads_like_a_clean_text(monkeypatch, data, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    if isinstance(expected, str):
        assert with_piped_text(None, True) == expected
    else:
        with pytest.raises(InvalidRequestError, match=str(expected)):
            with_piped_text(None, True)


def test_the_command_answers_a_pipe_as_it_does_an_argument(treadle, tiny_folder):
    command = "generate", tiny_folder, "--chat", "--temperature", 0, "--max-tokens", 8, "--num-threads", 1
    expected, result = treadle(*command, "one\ntwo"), run_cli(*command, input="one\r\ntwo\r\n")
    assert (result.returncode, result.stdout) == (0, expected.out)
    assert result.stderr.splitlines()[-1].split("(")[0] == expected.err.splitlines()[-1].split("(")[0]
