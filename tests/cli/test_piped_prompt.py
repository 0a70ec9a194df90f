"""Which standard input `treadle generate` takes, in real shells."""

import io
import shlex
import socket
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
take.__globals__["_PATIENCE_SECONDS"] = float(sys.argv[2])
print(repr(take(sys.argv[3], {"--stdin": True, "--no-stdin": False}.get(sys.argv[-1]))))
"""
TAKE = [sys.executable, "-S", "-c", PROGRAM, with_piped_text.__code__.co_filename]
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who has a pipe open")


@linux
@pytest.mark.parametrize(
    ("script", "prompts", "notice"),
    [
        ("echo text | take 30 ask", ["text\n\nask"], ""),
        ("(sleep 0.5; echo text) | take 30 ask", ["text\n\nask"], ""),
        ("take 30 ask < lines; :", ["a\nb\n\nask"], ""),
        ("true | take 30 ask", ["ask"], ""),
        ("take 30 ask < /dev/null", ["ask"], ""),
        ("take 30 ask <&-", ["ask"], ""),
        ("echo text | take 30 ask --no-stdin", ["ask"], ""),
        ('cat lines | while read x; do take 30 "$x"; done', ["a", "b"], "another program may need it"),
        ('while read x; do echo "$(take 30 "$x")"; done < lines', ["a", "b"], "another program may need it"),
        ('while read x; do take 30 "$x" --no-stdin; done < lines', ["a", "b"], ""),
        ('while read x; do echo own | take 30 "$x"; done < lines', ["own\n\na", "own\n\nb"], ""),
        ("echo text | { take 30 ask --stdin; :; }", ["text\n\nask"], ""),
        # The pipe stays open and silent until the command has ended.
        ("mkfifo end; { read x < end; } | take 0.1 ask > >(cat; echo > end)", ["ask"], "it is silent"),
    ],
)
def test_a_pipe_beside_a_prompt_is_read_only_if_it_is_the_commands_own(tmp_path, script, prompts, notice):
    (tmp_path / "lines").write_text("a\nb\n")
    command = ["bash", "-c", script.replace("take", shlex.join(TAKE))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=20)
    assert result.stdout.splitlines() == list(map(repr, prompts))
    assert notice in result.stderr if notice else result.stderr == ""


def test_a_program_that_leaves_the_pipe_open_is_not_waited_for():
    with subprocess.Popen([*TAKE, "30", "ask"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.wait(20) == 0
        assert process.stdout.read() == "'ask'\n"


@linux
@pytest.mark.parametrize(("sent", "prompt"), [(b"", "ask"), (b"text", "text\n\nask")])
def test_a_socket_as_node_gives_it_is_not_waited_for(sent, prompt):
    parents, childs = socket.socketpair()
    if sent:
        parents.sendall(sent)
        parents.shutdown(socket.SHUT_WR)
    # The shell waits until this process has closed the child's end.
    command = ["bash", "-c", f'read _ <&"$0"; exec {shlex.join(TAKE)} 30 ask']
    gate, opener = socket.socketpair()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "pass_fds": [gate.fileno()], "text": True}
    with gate, subprocess.Popen([*command, str(gate.fileno())], stdin=childs, **pipes) as process, parents:
        childs.close()
        opener.close()
        assert process.communicate(timeout=20)[0] == f"{prompt!r}\n"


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
