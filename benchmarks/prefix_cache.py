"""What the prefix cache on disk gains after a restart, and what it costs while serving. See docs/prefix-cache.md.

python -m benchmarks.prefix_cache [--only restart,serve] [--folder ON_THE_DISK_TO_TEST]

It fails if any answer differs from the one without the cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import median

from benchmarks.speculation import TURN_SECONDS, Runner, params_for
from treadle import EngineArgs, LLMEngine
from treadle.bench.workloads import WORKLOADS, token_source

# Times the first request of a new process, from the call to its first token.
_PROGRAM = """
import json, random, sys, time
from treadle import LLM, SamplingParams

llm = LLM(**json.loads(sys.argv[1]))
prompt = {"prompt_token_ids": random.Random(0).choices(range(llm.get_tokenizer().vocab_size), k=int(sys.argv[2]))}
start = time.perf_counter()
(result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1, logprobs=20), use_tqdm=False)
seconds = time.perf_counter() - start
print(json.dumps([seconds, result.num_cached_tokens, repr(result.outputs[0].logprobs)]))
"""


def pieces_in(folder: str) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def drop_from_page_cache(folder: str) -> None:
    """As after a reboot. Under a hypervisor, the host may still have the pages."""
    for path in pieces_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(options: argparse.Namespace, folder: str) -> dict[str, object]:
    answers, cached = set(), []

    def first_token_seconds(cache_dir: str | None) -> float:
        args = {"model": options.model, "quantization": options.quantization, "prefix_cache_dir": cache_dir}
        command = [sys.executable, "-c", _PROGRAM, json.dumps(args), str(options.tokens)]
        seconds, num_cached, answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        answers.add(answer)
        cached.append(num_cached)
        return seconds

    filling = first_token_seconds(folder)
    # The kernel is still writing the new files, which would slow what follows.
    os.sync()
    runs: dict[str, list[float]] = {"cold": [], "restart": []}
    for _ in range(options.repeat):
        runs["cold"].append(first_token_seconds(None))
        runs["restart"].append(first_token_seconds(folder))
        if hasattr(os, "posix_fadvise"):
            drop_from_page_cache(folder)
            runs.setdefault("restart_without_page_cache", []).append(first_token_seconds(folder))
    if len(answers) > 1:
        raise SystemExit("a restart gave other log-probabilities than a cold run")
    cold = median(runs["cold"])
    return {
        **{f"{name}_s": [round(each, 3) for each in seconds] for name, seconds in runs.items()},
        "cold_and_saving_s": round(filling, 3),
        "times_sooner": {name: round(cold / median(seconds), 1) for name, seconds in runs.items() if name != "cold"},
        "cached_tokens": cached[-1],
        "disk_mb": round(sum(path.stat().st_size for path in pieces_in(folder)) / 1e6),
    }


def take_turn(runner: Runner) -> None:
    """It waits for the writes, which a server would not. Otherwise they would slow the other engine's turn."""
    deadline = runner.seconds + TURN_SECONDS
    while runner.is_busy and runner.seconds < deadline:
        runner.step()
    start = time.perf_counter()
    runner.engine.core.finish_writes()
    runner.seconds += time.perf_counter() - start


def serve(options: argparse.Namespace, folder: str) -> dict[str, object]:
    """Each round has new prompts, so everything is written and nothing is read. The engines take short turns."""
    args = EngineArgs(options.model, quantization=options.quantization)
    engines = [LLMEngine(args), LLMEngine(args.replace(prefix_cache_dir=folder))]
    take = token_source([], engines[0].get_tokenizer().vocab_size)
    costs, rates = [], []
    for _ in range(options.repeat):
        workload = WORKLOADS["serve"](take)
        jobs = [({"prompt_token_ids": ids}, params_for(count, 0, ignore_eos=True)) for ids, count in workload.requests]
        plain, saving = runners = [Runner(engine, deque(enumerate(jobs)), workload.concurrency) for engine in engines]
        while busy := [runner for runner in runners if runner.is_busy]:
            take_turn(min(busy, key=lambda each: (each.num_tokens, each.seconds)))
        if saving.answers != plain.answers:
            raise SystemExit("the cache changed an answer")
        costs.append(round(100 * (saving.seconds / plain.seconds - 1), 1))
        rates.append(round(workload.num_rated_tokens / plain.seconds, 1))
    return {"plain_tokens_per_s": rates, "cost_percent": costs, "median_cost_percent": median(costs)}


def main() -> None:
    measures = {"restart": restart, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization", default="q8")
    parser.add_argument("--tokens", type=int, default=8000, help="in the prompt")
    parser.add_argument("--only", default=",".join(measures), help="which of these to run: %(default)s")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="where the cache's temporary folder is made")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - measures.keys():
        parser.error(f"--only has {min(unknown)!r}; choose from {', '.join(measures)}")
    for name in options.only.split(","):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print(json.dumps({name: measures[name](options, folder)}), flush=True)


if __name__ == "__main__":
    main()
