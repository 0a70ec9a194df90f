"""The manual's examples and the programs in examples/ print what they should, and the manual's links lead somewhere."""

import contextlib
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.servers import running
from tests.lora.adapter_files import write_adapter
from tests.support import ROOT, SMOL, TREADLE
from treadle import EngineArgs
from treadle.checkpoint import repository_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SERVER_URL = "http://127.0.0.1:8000"
# A block with these needs another tool, host or model.
OUT_OF_REACH = r"^(ray|lm_eval|docker|serve run|python -m benchmarks)|OWNER/|GGUF|\.gguf|bundle/"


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


# Five words in a row, which the output of a broken model hardly has.
PROSE = r"([A-Za-z]+,? ){4}[A-Za-z]+"
# The whole output of each Python example, by its page and its number there. A new example needs an entry.
PYTHON_PRINTS = {
    "README-0": rf" {PROSE}.*\n.*Paris.*",
    "getting-started-0": r".*Paris.*",
    "getting-started-1": r".*Paris.*\n.*(?i:silk|cotton|wool).*",
    "structured-output-0": r'\{\s*"city":\s*"Paris"\s*\}',
    "images-0": r"(?i:.*river.*)",
    "new-models-0": rf" {PROSE}.*weav.*",
    "python-0": rf"A loom is +{PROSE}.*\nThe capital of France is +Paris.*\n.*(?i:silk|cotton|wool).*",
    "python-1": rf" {PROSE}.*",
    "python-2": r"GenerationStatus\.STOP +three, four, five",
    # "The capital of" goes on with "the state of New".
    "python-3": r"260 -1\.\d+\n1215 -1\.\d+\n282 -0\.\d+\n1315 -2\.\d+",
    "adapters-0": rf"formal +{PROSE}.*\nNone +{PROSE}.*",
    "embeddings-0": r"384\n-1\d\.\d Bread .*\n-?\d\.\d Cloth .*",
    "sampling-0": rf"0 +{PROSE}[^.]*\n1 +{PROSE}[^.]*",
    "sampling-1": r"-33\.\d+",
    "tokenizers-0": r"\[504, 3575, 282\] The capital of",
    "scaling-0": rf" {PROSE}.*",
    "training-0": r"64 tokens",
    "speculation-0": r"The warp runs lengthwise, .* drawn across it\. \([1-9]\d* of \d+ drafts were right\)",
    "long-contexts-0": r"200 tokens, in a cache of 128",
}


def printed(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def provide_adapters(code, folder):
    """They are random, and so slight that the model still writes prose."""
    for seed, path in enumerate(sorted(set(re.findall(r"adapters/\w+", code)))):
        base = repository_of(EngineArgs(SMOL)).folder_with("config.json")
        write_adapter(folder / path, base, seed=seed, spread=0.01, base_model_name_or_path=SMOL)


@pytest.mark.parametrize("name", PYTHON)
def test_a_python_example_prints_what_it_should(name, capsys, monkeypatch, tmp_path, real):
    if "adapters/" in PYTHON[name]:
        real(SMOL, "native")
        provide_adapters(PYTHON[name], tmp_path)
        monkeypatch.chdir(tmp_path)
    # Some examples draw at random, and give no seed.
    monkeypatch.setattr(EngineArgs, "seed", 0)
    code = PYTHON[name].replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL)
    with contextlib.ExitStack() as servers:
        if SERVER_URL in code:
            # A download would count against the time that a server has to start.
            real(SMOL, "native")
            code = code.replace(SERVER_URL, servers.enter_context(running([TREADLE, "serve", SMOL])).url)
        exec(code, {"__name__": "__main__"})
    output = capsys.readouterr().out.rstrip()
    assert re.fullmatch(PYTHON_PRINTS[name], output, re.S), output


def check_bulk_results(path):
    results = {each["custom_id"]: each for each in map(json.loads, path.read_text().splitlines())}
    assert results.keys() == {"a", "b"}
    assert re.search(PROSE, results["a"]["text"])
    assert len(results["b"]["outputs"]) == 2


def check_batch_results(path):
    completion, response = (json.loads(line)["response"]["body"] for line in path.read_text().splitlines())
    assert re.search(PROSE, completion["choices"][0]["text"])
    assert re.search(r"(?i)silk|cotton|wool|fabric", response["output"][0]["content"][0]["text"]), response


@pytest.mark.parametrize("name", SHELL)
def test_a_shell_example_runs_with_the_smallest_model(name, tmp_path, real, monkeypatch):
    # A download would count against the time that a server has to start.
    real(SMOL, "native")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "requests.jsonl").write_text(blocks("json")["bulk-jobs-0"])
    (tmp_path / "batch.jsonl").write_text(blocks("json")["bulk-jobs-1"])
    (tmp_path / "texts.txt").write_text("A loom weaves cloth.\nSheep give wool.\nFabric is woven on a machine.\n")
    provide_adapters(SHELL[name], tmp_path)
    script, url = re.sub(r"MODEL|HuggingFaceTB/\S+", SMOL, SHELL[name]).replace("\\\n", ""), ""
    with contextlib.ExitStack() as servers:
        for line in script.splitlines():
            match shlex.split(line.removesuffix("&").replace(SERVER_URL, url), comments=True):
                case ["treadle", "serve", *flags]:
                    url = servers.enter_context(running([TREADLE, "serve", *flags, "--seed", "0"])).url
                case ["treadle", "bench", *flags]:
                    output = printed([TREADLE, "bench", *flags, "--only", "prefill"])
                    assert re.search(r"^prefill .*\d tokens/s", output, re.M), output
                case ["treadle", "chat", *flags]:
                    question = "What is the capital of France?\n"
                    assert "Paris" in printed([TREADLE, "chat", *flags, "--temperature", "0"], input=question)
                case ["treadle", "generate", *flags] if "--output" in flags:
                    printed([TREADLE, "generate", *flags, "--seed", "0"])
                    check_bulk_results(tmp_path / "results.jsonl")
                case ["treadle", "generate", *flags]:
                    output = printed([TREADLE, "generate", *flags, "--temperature", "0"])
                    assert re.search(PROSE, output), output
                    assert re.search(r"weav|blue", output), output
                case ["treadle", "embed", *flags] if "--output" in flags:
                    printed([TREADLE, "embed", *flags])
                    loom, sheep, fabric = np.load(tmp_path / "vectors.npy", mmap_mode="r")
                    assert loom @ fabric > loom @ sheep + 0.2
                case ["treadle", "embed", *flags]:
                    rows = map(json.loads, printed([TREADLE, "embed", *flags]).splitlines())
                    assert [(row["id"], len(row["embedding"])) for row in rows] == [(0, 384), (1, 384)]
                case ["treadle", "run-batch", *flags]:
                    printed([TREADLE, "run-batch", *flags, "--seed", "0"])
                    check_batch_results(tmp_path / "answers.jsonl")
                case ["treadle", "pull", *names]:
                    assert printed([TREADLE, "pull", *names]).count(" is ready (") == len(names)
                case ["treadle", "list"]:
                    assert re.search(rf"^{SMOL} +generate +2\d\d MB .* ready$", printed([TREADLE, "list"]), re.M)
                case ["treadle", "show", name]:
                    assert re.search(r"^Parameters +135M$", printed([TREADLE, "show", name]), re.M)
                case ["treadle", "cache"]:
                    assert "packed weights" in printed([TREADLE, "cache"])
                case ["curl", *flags]:
                    (choice,) = json.loads(printed(["curl", "--fail", *flags]))["choices"]
                    assert re.search(r"(?i)silk|cotton|wool|fabric", choice["message"]["content"]), choice
                case ["python", *flags]:
                    output = printed([sys.executable, *flags])
                    assert "linen" in output, output
                case command:
                    assert command == ["pip", "install", "."]


@pytest.mark.parametrize(("program", "start"), [("extract", "'metres': 12}"), ("rank_sentences", "The weaver sat")])
def test_a_program_gives_a_sensible_first_line(program, start):
    assert start in printed([sys.executable, ROOT / f"examples/{program}.py", SMOL]).splitlines()[0]


def test_a_question_is_answered_from_the_right_document(tmp_path):
    (tmp_path / "mill").mkdir()
    (tmp_path / "dyes.txt").write_text("Madder gives red.\n\nWoad gives blue.\n\nWeld gives yellow.\n")
    history = "# The mill\n\nIt stands by a river.\n\nThe mill was built in 1823.\n"
    (tmp_path / "mill/history.md").write_text(history, encoding="utf-8-sig", newline="\r\n")
    output = printed([sys.executable, ROOT / "examples/ask_documents.py", tmp_path, "When was the mill built?", SMOL])
    assert re.fullmatch(r".*1823.*\nSources: mill/history.md:5, .*", output, re.S), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_pages_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked == {"README.md"}
