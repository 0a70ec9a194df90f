import subprocess
import sys

import pytest

from tests.support import ROOT, save_tiny_model

pytestmark = pytest.mark.slow


def test_fewer_bits_are_smaller_and_diverge_more(tmp_path):
    save_tiny_model(tmp_path, max_position_embeddings=1024)
    flags = "--model", tmp_path, "--text", ROOT / "LICENSE", "--formats", "q8,q4", "--repeat", "1"
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.formats", *flags], cwd=ROOT, text=True)
    _, eight, four = (line.strip("| ").split(" | ") for line in printed.splitlines())
    assert (eight[0], four[0]) == ("`q8`", "`q4`")
    assert float(four[1]) <= float(eight[1])
    assert float(four[2]) > float(eight[2])
