import json
import subprocess
import sys

from tests.support import ROOT


def test_it_times_a_restart_and_the_cost_of_saving(tiny_folder):
    flags = ["--model", tiny_folder, "--tokens", "100", "--repeat", "1"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.prefix_cache", *flags], cwd=ROOT, timeout=300)
    restart, serve = map(json.loads, output.splitlines())
    assert restart["restart"]["cached_tokens"] == 96
    assert restart["restart"]["times_sooner"]["restart"] > 0
    assert serve["serve"]["plain_tokens_per_s"][0] > 0
