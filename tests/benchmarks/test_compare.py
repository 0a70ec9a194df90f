import json
import subprocess
import sys

import pytest

from benchmarks import compare
from benchmarks.servers import NO_SPECULATION, flags_for_no_speculation, running
from tests.support import ROOT, TREADLE, random_ids, save_tiny_model
from treadle.bench.workloads import Workload


def test_contenders_take_turns_and_a_ratio_is_the_median_of_the_turns():
    calls = []

    def contender(label, seconds):
        remaining = iter(seconds)
        return compare.Contender(lambda _: calls.append(label) or next(remaining), pid="self", startup_seconds=0)

    contenders = {"Treadle": contender("ours", [1, 2, 4]), "peer": contender("theirs", [5, 3, 8])}
    figures = compare.summary(contenders, compare.rates_in_turns(contenders, [Workload([([1], 120)])] * 3))
    assert calls == ["ours", "theirs"] * 3
    assert figures["tok_s"] == {"Treadle": 60, "peer": 24}
    assert figures["ratio_median_least_most"] == {"peer": [2, 1.5, 5]}


def test_deep_refuses_a_server_that_computes_the_prompt_again(tiny_folder):
    workload = Workload([(random_ids(200), 8)])
    with running([TREADLE, "serve", tiny_folder]) as server:
        with pytest.raises(SystemExit, match="reused only 0 of 200"):
            compare.deep_rate(server.url, workload)
        assert compare.deep_rate(server.url, workload) > 0


def test_the_shortened_workloads_run_beside_another_treadle(tmp_path):
    save_tiny_model(tmp_path, max_position_embeddings=8192)
    flags = "--model", tmp_path, "--peer-models", tmp_path, "--text", ROOT / "LICENSE", "--baseline", TREADLE
    work = "--formats", "q8", "--short", "--temperature", "1", "--repeat", "1", "--only", "deep,long,batch"
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.compare", *flags, *work], cwd=ROOT, timeout=300
    )
    results = list(map(json.loads, printed.splitlines()))
    assert [(each["workload"], each["turns"]) for each in results] == [("long", 1), ("deep", 3), ("batch", 1)]
    assert all(each["ratio_median_least_most"].keys() == {"baseline"} for each in results)


def test_an_installation_that_refuses_the_method_none_is_not_given_it(tmp_path):
    older = tmp_path / "treadle"
    older.write_text("#!/bin/sh\necho \"error: method='none' is not supported; choose from 'ngram'\" >&2\nexit 1\n")
    older.chmod(0o755)
    assert flags_for_no_speculation(older) == ()
    assert flags_for_no_speculation(TREADLE) == NO_SPECULATION
