"""Treadle beside llama.cpp and OpenVINO GenAI, in turns on one machine. See docs/performance.md.

    python -m benchmarks.compare --llama-server PATH --openvino-python PATH --peer-models FOLDER \\
        --text wiki.test.raw --chart docs/speed.svg

FOLDER holds NAME-Q8_0.gguf, NAME-Q4_0.gguf and NAME-BF16.gguf, and OpenVINO's exports NAME-int8 and NAME-int4.
"""

import argparse
import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.chart import draw_chart
from benchmarks.servers import TREADLE, resident_bytes, running
from treadle import EngineArgs
from treadle.api.loading import load_tokenizer
from treadle.bench.remote import RemoteServer
from treadle.bench.workloads import WORKLOADS, Take, Workload, token_source, warm_up
from treadle.executor.machine import usable_cores

# Ours, then llama.cpp's and OpenVINO's nearest.
FORMATS = {"q8": ("Q8_0", "int8"), "q4": ("Q4_0", "int4"), "bf16": ("BF16", None)}
# The slots and the context that suit llama.cpp best. Treadle runs every workload on its defaults.
LLAMA_SLOTS = {"batch": (16, 16384), "serve": (8, 8192)}
SHORT_WORKLOADS = ("decode", "prefill")


class Contender(NamedTuple):
    seconds_for: Callable[[Workload], float]
    pid: int
    startup_seconds: float


@contextlib.contextmanager
def over_http(*command: object) -> Iterator[Contender]:
    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        remote = RemoteServer(server.url, stream=False)
        yield Contender(lambda workload: remote.run(workload).seconds, server.process.pid, server.startup_seconds)


@contextlib.contextmanager
def openvino(python: Path, model: str) -> Iterator[Contender]:
    command, start = [python, Path(__file__).with_name("openvino_peer.py"), model], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds_for(workload: Workload) -> float:
            print(json.dumps([workload.requests, workload.concurrency]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        process.stdout.readline()
        yield Contender(seconds_for, process.pid, time.perf_counter() - start)


def measure(options: argparse.Namespace, weight_format: str, name: str, take: Take) -> dict[str, Any]:
    stem = options.peer_models / options.model.split("/")[-1]
    gguf, exported = FORMATS.get(weight_format, (weight_format, None))
    ours = [options.model, *(() if weight_format == "bf16" else ("-q", weight_format))]
    slots, context = LLAMA_SLOTS.get(name, (1, 8192))
    llama_flags = "-t", usable_cores(), "-fa", "on", "-np", slots, "-c", context
    starters = {
        "Treadle": over_http(TREADLE, "serve", *(ours if weight_format in FORMATS else [f"{stem}-{gguf}.gguf"])),
        "llama.cpp": over_http(options.llama_server, "-m", f"{stem}-{gguf}.gguf", *llama_flags),
    }
    if options.openvino_python and exported:
        starters["OpenVINO"] = openvino(options.openvino_python, f"{stem}-{exported}")
    with contextlib.ExitStack() as stack:
        contenders = {label: stack.enter_context(starter) for label, starter in starters.items()}
        rates: dict[str, list[float]] = {label: [] for label in contenders}
        repeat = options.repeat * (3 if name in SHORT_WORKLOADS else 1)
        for workload in [warm_up(take), *(WORKLOADS[name](take) for _ in range(repeat))]:
            for label, contender in contenders.items():
                rates[label].append(workload.num_rated_tokens / contender.seconds_for(workload))
        peaks = {label: round(resident_bytes(each.pid) / 1e6) for label, each in contenders.items()}
    rates = {label: each[1:] for label, each in rates.items()}
    ratios = {peer: [a / b for a, b in zip(rates["Treadle"], rates[peer], strict=True)] for peer in list(rates)[1:]}
    return {
        "format": weight_format,
        "workload": name,
        "tok_s": {label: round(median(each), 1) for label, each in rates.items()},
        "ratio_median_least_most": {
            peer: [round(pick(each), 2) for pick in (median, min, max)] for peer, each in ratios.items()
        },
        "startup_s": {label: round(each.startup_seconds, 1) for label, each in contenders.items()},
        "peak_mb": peaks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--peer-models", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="where prompts are cut from")
    parser.add_argument(
        "--formats", default=",".join(FORMATS), help="a GGUF type, such as Q4_K_M, runs both on that file"
    )
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument(
        "--repeat", type=int, default=3, help="turns for each contender; short workloads get three times as many"
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()

    tokenizer = load_tokenizer(EngineArgs(options.model))
    text_ids = tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False)
    results = []
    for weight_format in options.formats.split(","):
        for name in options.only.split(","):
            results.append(measure(options, weight_format, name, token_source(text_ids, tokenizer.vocab_size)))
            print(json.dumps(results[-1]), flush=True)
    if options.chart:
        title = f"{options.model.split('/')[-1]} on {usable_cores()} cores, tokens per second"
        options.chart.write_text(draw_chart(title, results))


if __name__ == "__main__":
    main()
