import httpx
import pytest
from typer.testing import CliRunner

from benchmarks.servers import NO_SPECULATION, read_metrics, running
from tests.support import TREADLE, save_tiny_model
from treadle import LLM
from treadle.cli.main import app
from treadle.engine.core import EngineCore

# The bias makes the answer one token over and over, which lookup cannot miss.
LOOPING = "--temperature", "0", "--max-tokens", "60", "--logit-bias", '{"100": 100}'


@pytest.fixture
def run(monkeypatch, eager_drafts):
    """Runs a command in this process. Returns what it printed, and how many drafts were accepted."""
    engines, start = [], EngineCore.__init__
    monkeypatch.setattr(EngineCore, "__init__", lambda core, *rest: engines.append(core) or start(core, *rest))

    def invoke(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), *LOOPING], input="hi\n", catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout, engines.pop().stats.num_accepted_tokens

    return invoke


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"]])
def test_the_commands_look_up_unless_told_not_to(run, tiny_folder, command):
    text, num_accepted = run(*command, "--model", tiny_folder)
    assert num_accepted > 20
    assert run(*command, "--model", tiny_folder, *NO_SPECULATION) == (text, 0)


@pytest.mark.parametrize(
    ("model_type", "flags", "drafts"),
    [
        ("llama", ["--cache-type", "static"], True),
        ("llama", ["--num-kv-blocks", 4, "--max-num-batched-tokens", 2], True),
        ("llama", ["-tp", 2], True),
        ("llama", ["-pp", 2], True),
        ("llama", ["--cache-eviction", '{"start_size": 16, "recent_size": 16, "max_cache_size": 32}'], False),
        ("llama", ["--num-beams", 2], False),
        ("llama", ["--backend", "torch"], False),
        ("qwen3_5_text", ["--num-state-slots", 2], True),
    ],
)
def test_the_default_changes_no_answer_and_is_quietly_off_where_it_would(run, tmp_path, model_type, flags, drafts):
    save_tiny_model(tmp_path, model_type)
    text, num_accepted = run("generate", tmp_path, "hi", *flags)
    assert bool(num_accepted) == drafts
    assert run("generate", tmp_path, "hi", *flags, *NO_SPECULATION) == (text, 0)


@pytest.mark.parametrize(("flags", "drafts"), [((), True), (NO_SPECULATION, False)])
def test_the_server_looks_up_unless_told_not_to(tiny_folder, flags, drafts):
    with running([TREADLE, "serve", tiny_folder, *flags]) as server:
        body = {"prompt": "hi", "max_tokens": 200, "logit_bias": {100: 100}}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).raise_for_status()
        assert bool(read_metrics(server.url)["spec_decode_num_accepted_tokens_total"]) == drafts


@pytest.mark.parametrize("config", [None, {"method": "none"}, {"method": "none", "model": "any"}])
def test_the_python_classes_do_not_speculate_unless_asked(tiny_folder, config):
    assert LLM(tiny_folder, speculative_config=config).llm_engine.core.drafter is None
