"""The manual's examples and the programs in examples/ run, and the manual's links lead somewhere."""

import contextlib
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.servers import running
from tests.support import ROOT, SMOL, TREADLE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block with these needs another tool, host or model.
OUT_OF_REACH = r"^(ray|lm_eval|docker|serve run|python -m benchmarks)|GGUF|\.gguf|bundle/"


def blocks(language):
    return {
        f"{page.stem}-{number}": code
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    }


PYTHON = blocks("python")
SHELL = {
    name: code for name, code in blocks("sh").items() if "treadle " in code and not re.search(OUT_OF_REACH, code, re.M)
}


def printed(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("name", PYTHON)
def test_a_python_example_runs_and_prints_something(name, capsys):
    exec(PYTHON[name], {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("name", SHELL)
def test_a_shell_example_runs_with_the_smallest_model(name, tmp_path, real):
    # A download would count against the time that a server has to start.
    real(SMOL, "native")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "requests.jsonl").write_text(blocks("json")["command-line-0"])
    script, url = re.sub(r"MODEL|HuggingFaceTB/\S+", SMOL, SHELL[name]).replace("\\\n", ""), ""
    with contextlib.ExitStack() as servers:
        for line in script.splitlines():
            match shlex.split(line.removesuffix("&").replace("http://127.0.0.1:8000", url), comments=True):
                case ["treadle", "serve", *flags]:
                    url = servers.enter_context(running([TREADLE, "serve", *flags], cwd=tmp_path)).url
                case ["treadle", "bench", *flags]:
                    assert printed([TREADLE, "bench", *flags, "--only", "prefill"])
                case ["treadle", *flags]:
                    output = printed([TREADLE, *flags], cwd=tmp_path, input="What is 2 + 2?\n")
                    assert output or (tmp_path / "results.jsonl").read_text()
                case ["curl", *flags]:
                    assert printed(["curl", "--fail", *flags])
                case ["python", *flags]:
                    assert printed([sys.executable, *flags], cwd=tmp_path)
                case command:
                    assert command == ["pip", "install", "."]


@pytest.mark.parametrize(("program", "start"), [("extract", "'metres': 12}"), ("rank_sentences", "The weaver sat")])
def test_a_program_gives_a_sensible_first_line(program, start):
    assert start in printed([sys.executable, ROOT / f"examples/{program}.py", SMOL]).splitlines()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
