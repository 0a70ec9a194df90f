"""What `treadle serve` makes of its flags and of its file. No model is opened."""

import contextlib
import re
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from treadle import TreadleError
from treadle.cli import serve
from treadle.executor.machine import usable_memory
from treadle.server import process
from treadle.server.catalog import opening
from treadle.server.lora.modules import LoraModule

FILE = """\
# The whole server.
port: 8123
api-key: 0123
memory_budget: 6G

quantization: q8
max-model-len: 4k
no-enable-prefix-caching: true
download_dir: hub
models:
  - model: weights/chat
    served_model_name: [chat, gpt-4]
    pinned: true
    max_model_len: 8192
    enable-prefix-caching: true
    chat_template: chat.jinja
    max_pending_requests: 7
    hf_overrides: {rope_theta: 1000.5}
    lora_modules:
      - warp=./adapters/warp
      - {name: weft, path: org/weft}
  - model: org/embedder
    quantization: null
  - org/reranker
"""


class _StartedError(Exception):
    pass


@pytest.fixture
def given(monkeypatch, tmp_path, run_serve):
    """What the command would serve. Its file is not in the working folder."""
    (tmp_path / "etc/weights/chat").mkdir(parents=True)
    (tmp_path / "etc/chat.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)

    def run(*arguments, text=None, **saving):
        found = SimpleNamespace()

        def note(models, budget, _runtime_lora_bytes=None):
            found.models, found.budget = models, budget
            raise _StartedError

        monkeypatch.setattr(process, "bind", lambda _, port: contextlib.nullcontext(setattr(found, "port", port)))
        monkeypatch.setattr(opening, "open_catalog", note)
        monkeypatch.setattr(serve, "_serve_alone", lambda model, _: note([model], "alone"))
        if text is not None:
            (tmp_path / "etc/serve.yaml").write_text(text, **saving)
            arguments += ("--config", "etc/serve.yaml")
        with contextlib.suppress(_StartedError):
            run_serve(*arguments)
        return found

    return run


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_file_has_settings_defaults_and_each_models_arguments(given, tmp_path, saving):
    found, etc = given(text=FILE, **saving), tmp_path / "etc"
    chat, embedder, reranker = found.models
    assert (found.port, found.budget, reranker.settings.api_key) == (8123, 6 << 30, "0123")
    assert [
        (each.args.model, each.args.quantization, each.args.max_model_len, each.args.enable_prefix_caching)
        for each in found.models
    ] == [
        (f"{etc}/weights/chat", "q8", 8192, True),
        ("org/embedder", None, 4000, False),
        ("org/reranker", "q8", 4000, False),
    ]
    assert [(each.is_pinned, each.settings.max_pending_requests) for each in found.models[:2]] == [
        (True, 7),
        (False, 1024),
    ]
    assert (chat.settings.model_names, embedder.settings.model_names) == (["chat", "gpt-4"], ["org/embedder"])
    assert (chat.settings.chat_template, chat.args.hf_overrides) == ("{{ messages }}", {"rope_theta": 1000.5})
    assert chat.settings.lora_modules == [LoraModule("warp", f"{etc}/adapters/warp"), LoraModule("weft", "org/weft")]
    assert (chat.args.enable_lora, embedder.args.enable_lora, embedder.args.download_dir) == (True, False, f"{etc}/hub")


def test_the_command_line_wins_over_the_defaults_but_not_over_a_models_own(given):
    found = given(
        "--port", "9", "--max-model-len", "100", "--enable-prefix-caching", "--pin", "org/reranker", text=FILE
    )
    assert found.port == 9
    assert [(each.args.max_model_len, each.args.enable_prefix_caching, each.is_pinned) for each in found.models] == [
        (8192, True, True),
        (100, True, False),
        (100, True, True),
    ]


def test_what_looks_like_a_number_stays_as_it_was_written(given):
    (model,) = given(text="model: org/chat\nrevision: 1.10\ngpu_memory_utilization: 0.50").models
    assert (model.args.revision, model.args.gpu_memory_utilization) == ("1.10", 0.5)


def test_vllms_flat_file_serves_one_model_as_the_flags_would(given):
    text = (
        'model: org/a\nhost: "127.0.0.1"\ntrust-remote-code: true\nserved-model-name: a\ngpu-memory-utilization: 0.5\n'
        "enable-auto-tool-choice: true\nlimit-mm-per-prompt: '{\"image\": 2}'\nspeculative-config: {method: none}\n"
    )
    found = given(text=text)
    (model,) = found.models
    assert (found.budget, model.args.model, model.name, model.args.max_images) == ("alone", "org/a", "a", 2)
    assert (model.args.speculation(), model.args.gpu_memory_utilization) == (None, 0.5)
    assert given("org/b", text=text).models[0].args.model == "org/b"
    assert given("org/b", text="# Nothing yet.\n").budget == "alone"


def test_a_name_is_not_taken_from_the_working_folder(given, tmp_path):
    (tmp_path / "here").mkdir()
    (model,) = given(text="model: here").models
    assert (model.name, model.args.model) == ("here", f"{tmp_path}/etc/here")


@pytest.mark.parametrize(
    ("arguments", "budget"),
    [
        (("a",), "alone"),
        (("a", "b"), None),
        (("a", "--memory-budget", "2G"), 2 << 30),
        (("a", "b", "--memory-budget", "1.5 GB"), 1_500_000_000),
        (("a", "b", "--memory-budget", "900MiB", "--gpu-memory-utilization", "0.5"), 900 << 20),
        (("a", "b", "--gpu-memory-utilization", "0.5"), usable_memory() // 2),
    ],
)
def test_the_budget(given, arguments, budget):
    assert given(*arguments).budget == budget


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmax-model-length: 3", "'max_model_length' is not known here; did you mean max_model_len?"),
        ("models:\n- model: a\n  pined: true", "for the model a: 'pined' is not known here; did you mean pinned?"),
        ("models:\n- model: a\n  port: 1", "for the model a: port is for the whole server"),
        ("models:\n- model: a\n  block_size: many", "for the model a: Invalid value for '--block-size'"),
        ("models:\n- model: a\n  quantization: q3", "for the model a: quantization"),
        ("models:\n- model: a\n  pinned: always", "pinned must be true or false"),
        ("models:\n- quantization: q8", "each model needs a name or a path"),
        ("models:\n  a: {}", "models must be a list"),
        ("model: a\nmodels: [b]", "both model and models"),
        ("model: a\nport: 99999", "Invalid value for '--port'"),
        ("model: a\nstrict_requests: 3", "strict_requests must be true or false"),
        ("model: a\ntokenizer: [b, c]", "it takes one value"),
        ("model: a\nport: 1\nport: 2", "at line 3: port is given twice"),
        ("model: a\nmax_loras: 1\nmax-loras: 2", "has max_loras twice"),
        ("model: a\n\tport: 1", "not valid YAML, at line 2"),
        ("- a", "`key: value`"),
        ("port: 1", "the model is missing"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_file(given, text, message):
    with pytest.raises(TreadleError, match=re.escape(message)) as raised:
        given(text=text)
    assert "etc/serve.yaml" in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", "b", "--served-model-name", "c"), "give each its own served_model_name"),
        (("a", "b", "--pin", "c"), "--pin c is not among the models: a, b"),
        (("a", "--model", "b"), "given twice"),
        (("a", "b", "--memory-budget", "12"), "give a size such as 12G"),
        (("a", "b", "--memory-budget", "much"), "--memory-budget must be"),
        (("a", "b", "--lora-modules", '{"name": "x", "path": "y", "base_model_name": "c"}'), "not among the models"),
        (("--config", "absent.yaml"), "cannot read absent.yaml"),
    ],
)
def test_a_mistake_in_the_flags_is_named(given, arguments, message):
    with pytest.raises(TreadleError, match=message):
        given(*arguments)


def test_models_come_from_one_place(given):
    with pytest.raises(TreadleError, match="the models are given twice"):
        given("a", text=FILE)


def test_the_manuals_file_is_taken(given):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/several-models.md").read_text(), re.S)
    assert [(each.args.quantization, each.is_pinned) for each in given(text=text).models] == [
        ("q4", False),
        ("q8", True),
        ("q8", False),
    ]


def test_two_models_need_two_names(run_serve):
    with pytest.raises(TreadleError, match="two models are called 'a'"):
        run_serve("a", "a", "--port", 0)


def test_a_second_key_is_not_taken_for_a_model(given):
    with pytest.raises(TreadleError, match="--api-key takes one key"):
        given("chat", "--api-key", "first", "second")
