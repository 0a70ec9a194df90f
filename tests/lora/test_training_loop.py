import re
import subprocess
import sys

from tests.support import ROOT


def test_the_example_samples_with_the_policy_that_it_trains():
    """After one step of training, the base model's log-probabilities would be far from the trainer's."""
    command = [sys.executable, ROOT / "examples/train_lora.py", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    first, second = re.findall(r"reward (\S+)  gap (\S+)", result.stdout)
    assert float(first[0]) > 0
    assert max(float(first[1]), float(second[1])) < 1e-3
