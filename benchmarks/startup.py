"""The first start of a quantised model, the later ones, and what two processes share. See docs/performance.md.

python -m benchmarks.startup [--model FOLDER] [-q q4]

Times count from the start of a process to its first token. The cache of packed weights is a new, temporary one.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.compare import over_http
from benchmarks.servers import TREADLE

# Prints its first token and all that token's figures, and then stays until its input is closed.
_PROGRAM = """
import sys
from treadle import LLM, SamplingParams

llm = LLM(sys.argv[1], quantization=sys.argv[2])
params = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
(result,) = llm.generate({"prompt_token_ids": list(range(100, 108))}, params, use_tqdm=False)
print(result.outputs[0].logprobs, flush=True)
sys.stdin.read()
"""


class Start(NamedTuple):
    seconds: float
    logprobs: str
    pid: int


@contextlib.contextmanager
def started(model: str, quantization: str) -> Iterator[Start]:
    command, start = [sys.executable, "-c", _PROGRAM, model, quantization], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        logprobs = process.stdout.readline()
        if not logprobs:
            raise SystemExit(f"{model} did not start")
        yield Start(time.perf_counter() - start, logprobs, process.pid)


def memory_mb(pid: int) -> dict[str, int]:
    """Proportional memory counts each page as divided among the processes that have it."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    fields = {"resident": "Rss", "proportional": "Pss"}
    return {name: round(int(rollup.partition(f"\n{field}:")[2].split()[0]) * 1024e-6) for name, field in fields.items()}


def measure(model: str, quantization: str, repeat: int) -> dict[str, object]:
    with started(model, quantization) as first:
        pass
    # The kernel is still writing the new file to the disk, which would slow what follows.
    os.sync()
    later, servers = [], []
    for _ in range(repeat):
        with started(model, quantization) as start:
            later.append(start)
        with over_http(TREADLE, "serve", model, "-q", quantization) as server:
            servers.append(server.first_token_seconds)
    if any(start.logprobs != first.logprobs for start in later):
        raise SystemExit("a later start gave other log-probabilities than the first")
    with started(model, quantization) as one, started(model, quantization) as other:
        both = [memory_mb(one.pid), memory_mb(other.pid)]
    return {
        "first_start_s": round(first.seconds, 2),
        "later_start_s_median_least_most": _spread([start.seconds for start in later]),
        "later_server_s_median_least_most": _spread(servers),
        "two_processes_mb": both,
    }


def _spread(seconds: list[float]) -> list[float]:
    return [round(pick(seconds), 2) for pick in (median, min, max)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization", default="q4")
    parser.add_argument("--repeat", type=int, default=5, help="later starts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE_DIR"] = folder
        print(json.dumps(measure(options.model, options.quantization, options.repeat)))


if __name__ == "__main__":
    main()
