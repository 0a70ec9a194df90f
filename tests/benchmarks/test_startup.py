import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_it_times_a_first_start_and_later_ones(tiny_folder):
    command = [sys.executable, "-m", "benchmarks.startup", "--model", tiny_folder, "--repeat", "1"]
    figures = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300))
    assert figures["first_start_s"] > 0
    assert len(figures["later_start_s_median_least_most"]) == 3
    assert [0 < each["proportional"] < each["resident"] for each in figures["two_processes_mb"]] == [True, True]
