"""How throughput answers to ranks, to HTTP and to a busy neighbour. Each ratio is of runs made in turns.

python -m benchmarks.scaling -q q8
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.servers import NO_SPECULATION, TREADLE, running
from treadle import EngineArgs
from treadle.bench.local import LocalEngine
from treadle.bench.remote import RemoteServer
from treadle.bench.workloads import WORKLOADS, Measurement, Workload, token_source

Run = Callable[[Workload], Measurement]

_take = token_source([], vocab_size=40_000)


def compare(label: str, run: Run, baseline: Run, names: list[str], repeat: int) -> None:
    for name in names:
        pairs = [[each(WORKLOADS[name](_take)).tokens_per_second for each in (run, baseline)] for _ in range(repeat)]
        ratios = [ours / plain for ours, plain in pairs]
        print(f"{label}, {name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def beside_a_busy_process(run: Run, workload: Workload) -> Measurement:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return run(workload)
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--only", default="decode,prefill,batch")
    parser.add_argument("--repeat", type=int, default=9)
    options = parser.parse_args()
    args = EngineArgs(options.model, quantization=options.quantization)
    plain = LocalEngine(args).run
    against_plain = partial(compare, baseline=plain, names=options.only.split(","), repeat=options.repeat)

    against_plain("two ranks over one", LocalEngine(args.replace(tensor_parallel_size=2)).run)
    against_plain("beside a busy process over alone", partial(beside_a_busy_process, plain))
    format_flags = ("-q", args.quantization) if args.quantization else ()
    with running([TREADLE, "serve", args.model, *format_flags, *NO_SPECULATION]) as server:
        against_plain("over HTTP over in process", RemoteServer(server.url, stream=False).run)


if __name__ == "__main__":
    main()
