import subprocess
import sys

import pytest

from benchmarks import speculation
from tests.support import ROOT, ids_prompt, save_tiny_model
from treadle import EngineArgs, LLMEngine


def test_one_command_gives_every_figure(tmp_path):
    save_tiny_model(tmp_path, max_position_embeddings=2048)
    flags = "--model", tmp_path, "--draft", tmp_path, "--temperature", "1", "--streams", "8", "--workloads", "decode"
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.speculation", *flags], cwd=ROOT, timeout=300, text=True
    )
    labels = {line.partition(":")[0] for line in printed.splitlines()}
    assert {"reusing", "chat", "8 streams", "one of 4 streams copies", "decode", "least of draft"} < labels


def test_a_race_fails_if_an_answer_differs(tiny_folder):
    other = {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}
    engines = {
        "plain": LLMEngine(EngineArgs(tiny_folder)),
        "odd": LLMEngine(EngineArgs(tiny_folder, hf_overrides=other)),
    }
    with pytest.raises(SystemExit, match="odd changed an answer"):
        speculation.race(engines, [(ids_prompt(range(5, 50)), speculation.params_for(40, 0, ignore_eos=True))], 1)
