"""Treadle beside llama.cpp and OpenVINO GenAI, in turns on one machine. See docs/measuring.md.

    python -m benchmarks.compare --llama-server PATH --openvino-python PATH --peer-models FOLDER \\
        --text wiki.test.raw --chart docs/speed.svg

FOLDER holds NAME-Q8_0.gguf, NAME-Q4_0.gguf and NAME-BF16.gguf, and OpenVINO's exports NAME-int8 and NAME-int4.
If --model is a GGUF file, Treadle and llama.cpp both run that, and need no FOLDER:

    python -m benchmarks.compare --llama-server PATH --model 4B-Q4_K_M.gguf --text wiki.test.raw --short --temperature 1
"""

import argparse
import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.chart import draw_chart
from benchmarks.servers import NO_SPECULATION, TREADLE, flags_for_no_speculation, resident_bytes, running
from treadle import EngineArgs
from treadle.bench.remote import RemoteServer
from treadle.bench.workloads import WORKLOADS, Take, Workload, token_source, warm_up
from treadle.executor.machine import usable_cores
from treadle.text.loading import load_tokenizer

# Ours, then llama.cpp's and OpenVINO's nearest.
FORMATS = {"q8": ("Q8_0", "int8"), "q4": ("Q4_0", "int4"), "bf16": ("BF16", None)}
# The slots and the context that suit llama.cpp best. Treadle runs every workload on its defaults, less speculation.
LLAMA_SLOTS = {"batch": (16, 16384), "serve": (8, 8192)}
QUICK_WORKLOADS = ("decode", "prefill", "deep")
# Less work of the same kinds, for models of a real size.
SHORTENED: dict[str, Callable[[Take], Workload]] = {
    "decode": lambda take: Workload([(take(8), 32)]),
    "prefill": lambda take: Workload([(take(384), 1)], rates_prompt=True),
    "long": WORKLOADS["long"],
    "batch": lambda take: Workload([(take(16), 24) for _ in range(8)], 8),
}
SHORTENED_LLAMA_SLOTS = LLAMA_SLOTS | {"batch": (8, 8192)}
# A server computes a prompt's last token again for its logits, so this leaves 4,000 that it has cached.
DEEP_PROMPT, DEEP_ANSWER = 4001, 32
# A recurrent model can go on only from a snapshot, which may lie a little earlier.
MAX_UNCACHED = 64


class Contender(NamedTuple):
    seconds_for: Callable[[Workload], float]
    pid: int
    startup_seconds: float
    # These two are for servers only. The first counts from the start of the process.
    first_token_seconds: float | None = None
    url: str | None = None


@contextlib.contextmanager
def over_http(*command: object) -> Iterator[Contender]:
    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        remote = RemoteServer(server.url, stream=False)
        first_token = server.startup_seconds + remote.run(Workload([(list(range(100, 108)), 1)])).seconds
        yield Contender(
            lambda workload: remote.run(workload).seconds,
            server.process.pid,
            server.startup_seconds,
            first_token,
            server.url,
        )


@contextlib.contextmanager
def openvino(python: Path, model: str) -> Iterator[Contender]:
    command, start = [python, Path(__file__).with_name("openvino_peer.py"), model], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds_for(workload: Workload) -> float:
            print(json.dumps([workload.requests, workload.concurrency]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        process.stdout.readline()
        yield Contender(seconds_for, process.pid, time.perf_counter() - start)


@contextlib.contextmanager
def started(options: argparse.Namespace, weight_format: str, name: str) -> Iterator[dict[str, Contender]]:
    """The contenders for a workload, with Treadle first."""
    if options.peer_models:
        stem = options.peer_models / options.model.split("/")[-1]
        gguf_type, exported = FORMATS.get(weight_format, (weight_format, None))
        gguf_file = f"{stem}-{gguf_type}.gguf"
    else:
        gguf_file, exported = options.model, None
    ours = [gguf_file]
    if options.peer_models and weight_format in FORMATS:
        ours = [options.model, *(() if weight_format == "bf16" else ("-q", weight_format))]
    slots, context = (SHORTENED_LLAMA_SLOTS if options.short else LLAMA_SLOTS).get(name, (1, 8192))
    llama_flags = "-t", usable_cores(), "-fa", "on", "-np", slots, "-c", context
    starters = {"Treadle": over_http(TREADLE, "serve", *ours, *NO_SPECULATION)}
    if options.llama_server:
        starters["llama.cpp"] = over_http(options.llama_server, "-m", gguf_file, *llama_flags)
    if options.openvino_python and exported:
        starters["OpenVINO"] = openvino(options.openvino_python, f"{stem}-{exported}")
    if options.baseline:
        starters["baseline"] = over_http(options.baseline, "serve", *ours, *flags_for_no_speculation(options.baseline))
    with contextlib.ExitStack() as stack:
        yield {label: stack.enter_context(starter) for label, starter in starters.items()}


def rates_in_turns(contenders: dict[str, Contender], turns: list[Workload]) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {label: [] for label in contenders}
    for workload in turns:
        for label, contender in contenders.items():
            rates[label].append(workload.num_rated_tokens / contender.seconds_for(workload))
    return rates


def deep_rate(url: str, workload: Workload) -> float:
    """Generated tokens a second, after a prompt that the server has in its cache."""
    ((prompt, _),) = workload.requests
    result = RemoteServer(url, stream=False).run(workload)
    if result.num_cached_tokens < len(prompt) - MAX_UNCACHED:
        raise SystemExit(f"a server reused only {result.num_cached_tokens} of {len(prompt)} tokens that it had seen")
    return result.tokens_per_second


def deep_rates(contenders: dict[str, Contender], workload: Workload, num_turns: int) -> dict[str, list[float]]:
    """Every turn has the same prompt, which is computed once before them. Only servers say what they have cached."""
    urls = {label: contender.url for label, contender in contenders.items() if contender.url}
    for label in urls:
        contenders[label].seconds_for(workload)
    rates: dict[str, list[float]] = {label: [] for label in urls}
    for _ in range(num_turns):
        for label, url in urls.items():
            rates[label].append(deep_rate(url, workload))
    return rates


def summary(contenders: dict[str, Contender], rates: dict[str, list[float]]) -> dict[str, Any]:
    ratios = {peer: [a / b for a, b in zip(rates["Treadle"], rates[peer], strict=True)] for peer in list(rates)[1:]}
    return {
        "turns": len(rates["Treadle"]),
        "tok_s": {label: round(median(each), 1) for label, each in rates.items()},
        "ratio_median_least_most": {
            peer: [round(pick(each), 2) for pick in (median, min, max)] for peer, each in ratios.items()
        },
        "startup_s": {label: round(each.startup_seconds, 1) for label, each in contenders.items()},
        "first_token_after_start_s": {
            label: round(each.first_token_seconds, 1) for label, each in contenders.items() if each.first_token_seconds
        },
        "peak_mb": {label: round(resident_bytes(each.pid) / 1e6) for label, each in contenders.items()},
    }


def sittings(names: list[str]) -> list[list[str]]:
    """Each workload gets new servers, except that `deep` goes on from `long`, whose last prompt they have cached."""
    if "long" in names and "deep" in names:
        return [["long", "deep"] if name == "long" else [name] for name in names if name != "deep"]
    return [[name] for name in names]


def measure(options: argparse.Namespace, weight_format: str, names: list[str], take: Take) -> Iterator[dict[str, Any]]:
    """The results of one sitting."""
    workloads = WORKLOADS | SHORTENED if options.short else WORKLOADS
    with started(options, weight_format, names[0]) as contenders:
        rates_in_turns(contenders, [warm_up(take)])
        last_prompt = None
        for name in names:
            num_turns = options.repeat * (3 if name in QUICK_WORKLOADS else 1)
            if name == "deep":
                request = (last_prompt or take(DEEP_PROMPT))[:DEEP_PROMPT], DEEP_ANSWER
                rates = deep_rates(contenders, Workload([request], temperature=options.temperature), num_turns)
            else:
                turns = [replace(workloads[name](take), temperature=options.temperature) for _ in range(num_turns)]
                rates = rates_in_turns(contenders, turns)
                last_prompt, _ = turns[-1].requests[-1]
            yield {"format": weight_format, "workload": name, **summary(contenders, rates)}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--peer-models", type=Path)
    parser.add_argument("--text", type=Path, required=True, help="where prompts are cut from")
    parser.add_argument(
        "--formats", default=",".join(FORMATS), help="a GGUF type, such as Q4_K_M, runs both on that file"
    )
    parser.add_argument("--only", help=f"of {', '.join(WORKLOADS)} and deep; by default all but deep")
    parser.add_argument(
        "--repeat",
        type=int,
        default=3,
        help="turns for each contender; decode, prefill and deep get three times as many",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--short", action="store_true", help="less work, and by default deep in place of serve")
    parser.add_argument("--temperature", type=float, default=0, help="random experts need 1, or all choose alike")
    parser.add_argument("--baseline", type=Path, help="the command of another Treadle, as one more contender")
    options = parser.parse_args()
    options.only = options.only.split(",") if options.only else [*SHORTENED, "deep"] if options.short else [*WORKLOADS]
    if unknown := set(options.only) - {*WORKLOADS, "deep"}:
        parser.error(f"there is no workload {min(unknown)}")
    if options.model.endswith(".gguf"):
        if options.openvino_python:
            parser.error("OpenVINO is run only on its own exports")
        options.peer_models, options.formats = None, "gguf"
    elif not options.peer_models:
        parser.error("--peer-models is needed, unless --model is a GGUF file")
    if options.temperature and options.openvino_python:
        parser.error("OpenVINO is run only at temperature 0")
    if options.baseline and options.chart:
        parser.error("a chart has no place for --baseline")
    return options


def main() -> None:
    options = parse_options()
    tokenizer = load_tokenizer(EngineArgs(options.model))
    text_ids = tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False)
    results = []
    for weight_format in options.formats.split(","):
        for names in sittings(options.only):
            for result in measure(options, weight_format, names, token_source(text_ids, tokenizer.vocab_size)):
                print(json.dumps(result), flush=True)
                results.append(result)
    if options.chart:
        title = f"{options.model.split('/')[-1]} on {usable_cores()} cores, tokens per second"
        options.chart.write_text(draw_chart(title, results))


if __name__ == "__main__":
    main()
