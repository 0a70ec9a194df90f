"""What `run-batch` has to mind with a pooling model."""

import json
import shutil

import pytest
import typer

from tests.pooling.library_files import save_base
from treadle import EngineArgs
from treadle.cli.checkpoint_digest import digest_on_disk
from treadle.cli.run_batch import run_batch
from treadle.errors import ConfigError
from treadle.server.service import Service
from treadle.server.settings import ServerSettings

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture
def run(tmp_path):
    """Answers a line for each of the inputs, and returns the number of results."""

    def run(model, inputs, url="/v1/embeddings", field="input", **options):
        lines = [{"custom_id": index, "url": url, "body": {field: each}} for index, each in enumerate(inputs)]
        source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("\n".join(map(json.dumps, lines)))
        with pytest.raises(typer.Exit) as ended:
            run_batch(EngineArgs(model, **options), ServerSettings(["tiny"]), str(source), str(results))
        assert ended.value.exit_code == 0
        return len(results.read_text().splitlines())

    return run


def add_mean_pooling(folder):
    (folder / "modules.json").write_text(json.dumps(MODULES))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 72, "pooling_mode_mean_tokens": true}')


@pytest.mark.parametrize(
    "change",
    [
        {"pooler_config": {"pooling_type": "MEAN"}},
        {"pooler_config": {"use_activation": False}},
        {"pooler_config": {"normalize": False}},
        {"convert": "embed"},
        {"runner": "pooling"},
    ],
)
def test_a_rerun_cannot_pool_in_another_way(base, run, change):
    run(base, ["a"])
    with pytest.raises(ConfigError, match="another model or other defaults"):
        run(base, ["a", "b"], **change)


def test_a_rerun_may_spell_the_same_pooling_in_another_way(base, run):
    run(base, ["a"], pooler_config={"pooling_type": "MEAN"})
    assert run(base, ["a", "b"], pooler_config={"seq_pooling_type": "MEAN", "dimensions": None}) == 2


@pytest.mark.parametrize("inputs", [["a"], ["a", "b"]], ids=["finished", "unfinished"])
def test_a_rerun_sees_that_sentence_transformers_files_were_added(base, run, tmp_path, inputs):
    model = shutil.copytree(base, tmp_path / "model")
    run(model, ["a"])
    add_mean_pooling(model)
    with pytest.raises(ConfigError, match="have changed since"):
        run(model, inputs)


def test_a_job_that_generates_is_the_same_whatever_is_only_for_pooling(tiny_folder, run, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    before = digest_on_disk(EngineArgs(model))
    run(model, ["a"], "/v1/completions", "prompt")
    add_mean_pooling(model)
    assert digest_on_disk(EngineArgs(model, runner="generate")) == before
    assert run(model, ["a", "b"], "/v1/completions", "prompt", runner="generate", convert="none") == 2


@pytest.mark.parametrize(("given", "is_large"), [(["a"] * 20, True), ("a", False)])
def test_few_lines_of_many_texts_run_at_once(base, run, monkeypatch, given, is_large):
    admitted, counts = Service.admitted, []

    def counting(service, num_prompts):
        counts.append(len(service._pending) + 1)
        return admitted(service, num_prompts)

    monkeypatch.setattr(Service, "admitted", counting)
    assert run(base, [given] * 40) == 40
    assert (max(counts) <= 8) == is_large
