"""What speculation gains for one stream, and costs for many. See docs/performance.md.

python -m benchmarks.speculation [--only chat,streams] [--llama-server PATH --peer-models FOLDER]

It ends with the least ratio of each method, and fails if any answer differs from the plain one.
"""

import argparse
import contextlib
import json
import subprocess
import time
import urllib.request
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.prompts import CHAT, MANY, REUSING
from benchmarks.servers import running
from treadle import EngineArgs, LLMEngine, RequestOutputKind, SamplingParams
from treadle.bench.workloads import WORKLOADS, token_source
from treadle.cli.streaming import chat_prompt
from treadle.executor.machine import usable_cores
from treadle.inputs import PromptType

# For one stream: the prompts, the most tokens in an answer, and llama.cpp's method.
TASKS = {"reusing": (REUSING, 256, "ngram"), "chat": (CHAT, 96, "draft")}
STREAM_TOKENS = 48
TURN_SECONDS = 0.25

Engines = dict[str, LLMEngine]
Job = tuple[PromptType, SamplingParams]


@dataclass
class Runner:
    """One engine's way through a list of requests."""

    engine: LLMEngine
    waiting: deque[tuple[int, Job]]
    concurrency: int
    seconds: float = 0.0
    # Those after its first token.
    decoding_seconds: float = 0.0
    answers: dict[str, list[int]] = field(default_factory=dict)
    num_tokens: int = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting) or self.engine.has_unfinished_requests()

    def step(self) -> None:
        while self.waiting and self.engine.get_num_unfinished_requests() < self.concurrency:
            index, job = self.waiting.popleft()
            self.engine.add_request(str(index), *job)
        start = time.perf_counter()
        outputs = self.engine.step()
        seconds = time.perf_counter() - start
        self.seconds += seconds
        self.decoding_seconds += seconds * (self.num_tokens > 0)
        for output in outputs:
            self.answers.setdefault(output.request_id, []).extend(output.outputs[0].token_ids)
            self.num_tokens += len(output.outputs[0].token_ids)


class Figure(NamedTuple):
    """The seconds that each engine took for the same work."""

    label: str
    seconds: Counter
    num_tokens: int


def race(engines: Engines, jobs: list[Job], concurrency: int, keeps_cache: bool = False) -> dict[str, Runner]:
    """The engines take short turns, so that the machine's drift hits all alike."""
    runners = {name: Runner(engine, deque(enumerate(jobs)), concurrency) for name, engine in engines.items()}
    if not keeps_cache:
        for engine in engines.values():
            engine.reset_prefix_cache()
    while busy := [runner for runner in runners.values() if runner.is_busy]:
        runner = min(busy, key=lambda each: (each.num_tokens, each.seconds))
        deadline = runner.seconds + TURN_SECONDS
        while runner.is_busy and runner.seconds < deadline:
            runner.step()
    for name, runner in runners.items():
        if runner.answers != runners["plain"].answers:
            raise SystemExit(f"{name} changed an answer")
    return runners


def whole(label: str, runners: dict[str, Runner]) -> Figure:
    return Figure(label, Counter({name: each.seconds for name, each in runners.items()}), runners["plain"].num_tokens)


def params_for(max_tokens: int, temperature: float, **fields: bool) -> SamplingParams:
    delta = RequestOutputKind.DELTA
    return SamplingParams(temperature=temperature, seed=0, max_tokens=max_tokens, output_kind=delta, **fields)


def chats(engines: Engines, texts: list[str], max_tokens: int, temperature: float) -> list[Job]:
    params = params_for(max_tokens, temperature)
    return [(chat_prompt(engines["plain"], [{"role": "user", "content": text}], params), params) for text in texts]


def loops(token_ids: list[int]) -> bool:
    runs = [tuple(token_ids[start : start + 8]) for start in range(len(token_ids) - 7)]
    return len(set(runs)) < 0.85 * len(runs)


def one_stream(task: str, engines: Engines, options: argparse.Namespace) -> Iterator[Figure]:
    texts, max_tokens, _ = TASKS[task]
    decoding, with_prompts, num_tokens = Counter(), Counter(), 0
    for job in chats(engines, texts, max_tokens, options.temperature):
        runners = race(engines, [job], 1)
        if loops(runners["plain"].answers["0"]):
            print(f"{task}: an answer loops, and is left out")
            continue
        decoding.update({name: each.decoding_seconds for name, each in runners.items()})
        with_prompts.update({name: each.seconds for name, each in runners.items()})
        num_tokens += runners["plain"].num_tokens - 1
    if num_tokens:
        yield Figure(task, decoding, num_tokens)
        yield Figure(f"{task}, with the prompt's time", with_prompts, num_tokens)


def streams(engines: Engines, options: argparse.Namespace) -> Iterator[Figure]:
    for count in map(int, options.streams.split(",")):
        jobs = chats(engines, MANY[-count:], STREAM_TOKENS, options.temperature)
        yield whole(f"{count} streams", race(engines, jobs, count))


def mixed(engines: Engines, options: argparse.Namespace) -> Iterator[Figure]:
    """One stream copies, and its drafts must not hold up the others."""
    for count in (2, 4):
        jobs = chats(engines, [REUSING[0], *CHAT[: count - 1]], 2 * STREAM_TOKENS, options.temperature)
        yield whole(f"one of {count} streams copies", race(engines, jobs, count))


def repeated(engines: Engines, options: argparse.Namespace) -> Iterator[Figure]:
    """A request that is much like an earlier one under its salt."""
    texts = [CHAT[-1], CHAT[-1].replace("the heating", "the front door")]
    first, second = (
        ({**prompt, "cache_salt": "one client"}, params)
        for prompt, params in chats(engines, texts, 2 * STREAM_TOKENS, options.temperature)
    )
    race(engines, [first], 1)
    yield whole("a similar request under one salt", race(engines, [second], 1, keeps_cache=True))


def workloads(engines: Engines, options: argparse.Namespace) -> Iterator[Figure]:
    """Those of `treadle bench`. Sampled answers to random prompts seldom repeat, so this is lookup's worst case."""
    take = token_source([], engines["plain"].get_tokenizer().vocab_size)
    for name in options.workloads.split(","):
        workload = WORKLOADS[name](take)
        jobs = [({"prompt_token_ids": ids}, params_for(count, 1, ignore_eos=True)) for ids, count in workload.requests]
        yield whole(name, race(engines, jobs, workload.concurrency))._replace(num_tokens=workload.num_rated_tokens)


MEASURES: dict[str, Callable[[Engines, argparse.Namespace], Iterator[Figure]]] = {
    "reusing": partial(one_stream, "reusing"),
    "chat": partial(one_stream, "chat"),
    "streams": streams,
    "mixed": mixed,
    "repeated": repeated,
    "workloads": workloads,
}


def over_plain(seconds: Counter) -> dict[str, float]:
    return {name: seconds["plain"] / each for name, each in seconds.items() if name != "plain"}


def describe(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())


def measure_all(engines: Engines, options: argparse.Namespace) -> None:
    race(engines, chats(engines, ["Hello"], 8, 0), 1)
    runs: dict[str, list[dict[str, float]]] = {}
    for name in options.only.split(",") * options.repeat:
        before = {method: engine.stats for method, engine in engines.items() if method != "plain"}
        for label, seconds, num_tokens in MEASURES[name](engines, options):
            runs.setdefault(label, []).append(over_plain(seconds))
            print(
                f"{label}: plain {num_tokens / seconds['plain']:.1f} tokens/s, {describe(runs[label][-1])}", flush=True
            )
        for method, old in before.items():
            new = engines[method].stats
            accepted = new.num_accepted_tokens - old.num_accepted_tokens
            print(f"  {method}: {accepted} of {new.num_draft_tokens - old.num_draft_tokens} drafts accepted")
    medians = {label: {name: median(run[name] for run in each) for name in each[0]} for label, each in runs.items()}
    if options.repeat > 1:
        for label, ratios in medians.items():
            print(f"median, {label}: {describe(ratios)}")
    for method in options.methods.split(","):
        ratio, label = min((ratios[method], label) for label, ratios in medians.items())
        print(f"least of {method}: {ratio:.2f}x ({label})")
    print("every answer equalled the plain one")


def llama_cpp(server: Path, model: Path, draft: Path) -> None:
    """Its defaults for each kind of speculation, greedy, by its own timings."""
    flags = {
        "plain": [],
        "ngram": ["--spec-type", "ngram-simple"],
        "draft": ["--spec-type", "draft-simple", "-md", draft],
    }
    command, quiet = (
        [server, "-m", model, "-t", usable_cores(), "-fa", "on", "-np", 1, "-c", 2048],
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
    )
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(running(command + each, **quiet)).url for name, each in flags.items()}
        for task, (prompts, max_tokens, method) in TASKS.items():
            seconds, tokens = Counter(), Counter()
            for prompt in prompts:
                body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
                for name in ("plain", method):
                    request = urllib.request.Request(f"{urls[name]}/v1/chat/completions", json.dumps(body).encode())
                    with urllib.request.urlopen(request) as response:
                        timings = json.load(response)["timings"]
                    seconds[name] += timings["predicted_ms"] / 1e3
                    tokens[name] += timings["predicted_n"] - 1
            each_token = Counter({name: seconds[name] / tokens[name] for name in seconds})
            ratios = describe(over_plain(each_token))
            print(f"llama.cpp, {task}: plain {1 / each_token['plain']:.1f} tokens/s, {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-q", "--quantization", default="q8")
    parser.add_argument("--draft-quantization")
    parser.add_argument("--temperature", type=float, default=0, help="of all but the workloads")
    parser.add_argument("--only", default=",".join(MEASURES), help="which of these to run with Treadle: %(default)s")
    parser.add_argument(
        "--methods", default="ngram,draft", help="which to set beside plain decoding: %(default)s, or mtp"
    )
    parser.add_argument("--streams", default="2,4,8,16,64", help=f"up to {len(MANY)}")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--peer-models", type=Path, help="the folder of NAME-Q8_0.gguf for both models")
    options = parser.parse_args()
    configs = {
        "ngram": {"method": "ngram"},
        "draft": {"model": options.draft, "quantization": options.draft_quantization},
        "mtp": {"method": "mtp"},
    }
    for flag, known in (("only", MEASURES), ("methods", configs), ("workloads", WORKLOADS)):
        if unknown := set(getattr(options, flag).split(",")) - {*known, ""}:
            parser.error(f"--{flag} has {min(unknown)!r}; choose from {', '.join(known)}")
    if options.only:
        args = EngineArgs(options.model, quantization=options.quantization)
        drafting = {name: args.replace(speculative_config=configs[name]) for name in options.methods.split(",")}
        measure_all({name: LLMEngine(each) for name, each in {"plain": args, **drafting}.items()}, options)
    if options.llama_server:
        files = (options.peer_models / f"{name.split('/')[-1]}-Q8_0.gguf" for name in (options.model, options.draft))
        llama_cpp(options.llama_server, *files)


if __name__ == "__main__":
    main()
