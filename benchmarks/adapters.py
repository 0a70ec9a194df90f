"""Sixteen requests with sixteen LoRA adapters, beside the same batch without any. See docs/performance.md.

    python -m benchmarks.adapters --llama-server PATH --gguf MODEL-Q8_0.gguf --converter convert_lora_to_gguf.py

PEFT makes the adapters, with random values. llama.cpp gets the same ones, through its own converter.
"""

import argparse
import contextlib
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from benchmarks.servers import NO_SPECULATION, TREADLE, running
from treadle.checkpoint.hub import Repository
from treadle.executor.machine import usable_cores

NUM_REQUESTS = 16
NUM_PROMPT_TOKENS = 16
RANK = 16
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {"attention": ATTENTION, "all matrices": [*ATTENTION, "gate_proj", "up_proj", "down_proj"]}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

# Gives the fields by which the request of this number chooses its adapter.
Choice = Callable[[int], dict[str, object]]


def save_adapters(model_name: str, targets: list[str], folder: Path) -> list[Path]:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
    paths = [folder / str(index) for index in range(NUM_REQUESTS)]
    for path in paths:
        for name, values in model.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(values, std=0.01)
        model.save_pretrained(path)
    return paths


def converted(path: Path, options: argparse.Namespace) -> Path:
    result = path / "adapter.gguf"
    base = Repository(options.model).folder_with("config.json")
    arguments = [options.converter, path, "--base", base, "--outfile", result, "--outtype", "f16"]
    # In this process, since each new one would take seconds to import torch.
    sys.path.append(str(options.converter.parent))
    sys.argv = list(map(str, arguments))
    runpy.run_path(str(options.converter), run_name="__main__")
    return result


def tokens_per_second(url: str, choose: Choice, max_tokens: int, seed: int) -> float:
    rng = random.Random(seed)
    common = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
    bodies = [
        {"prompt": rng.sample(range(100, 20_000), NUM_PROMPT_TOKENS), **common, **choose(index)}
        for index in range(NUM_REQUESTS)
    ]
    with httpx.Client(timeout=None) as client, ThreadPoolExecutor(NUM_REQUESTS) as threads:
        start = time.perf_counter()
        responses = list(threads.map(lambda body: client.post(f"{url}/v1/completions", json=body), bodies))
        seconds = time.perf_counter() - start
    return sum(each.raise_for_status().json()["usage"]["completion_tokens"] for each in responses) / seconds


def start_contenders(options: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, tuple[str, Choice]]:
    """The URL of each, and how it chooses adapters. The first has none, and an engine without LoRA."""
    ours = [TREADLE, "serve", options.model, "-q", "q8", *NO_SPECULATION]

    def start(*command: object) -> str:
        return stack.enter_context(running(command, **QUIET)).url

    contenders: dict[str, tuple[str, Choice]] = {"Treadle, no adapters": (start(*ours), lambda index: {})}
    for name, targets in TARGETS.items():
        paths = save_adapters(options.model, targets, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        modules = [f"--lora-modules=adapter-{path.name}={path}" for path in paths]
        contenders[f"Treadle, {name}"] = (start(*ours, *modules), lambda index: {"model": f"adapter-{index}"})
        if options.llama_server:
            files = ",".join(str(converted(path, options)) for path in paths)
            flags = ["-t", usable_cores(), "-fa", "on", "-np", NUM_REQUESTS, "-c", 16384, "--lora-init-without-apply"]
            url = start(options.llama_server, "-m", options.gguf, "--lora", files, *flags)
            contenders[f"llama.cpp, {name}"] = (url, lambda index: {"lora": [{"id": index, "scale": 1}]})
    return contenders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--converter", type=Path)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        contenders = start_contenders(options, stack)
        for url, choose in contenders.values():
            tokens_per_second(url, choose, max_tokens=2, seed=-1)
        rates: dict[str, list[float]] = {label: [] for label in contenders}
        for turn in range(options.repeat):
            for label, (url, choose) in contenders.items():
                rates[label].append(tokens_per_second(url, choose, options.max_tokens, turn))

    def ratio(numerator: str, denominator: str) -> str:
        ratios = [first / second for first, second in zip(rates[numerator], rates[denominator], strict=True)]
        return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"

    bare, *_ = rates
    print("| | Tokens a second | Of the rate without adapters | Treadle over it |\n|---|---|---|---|")
    for label, own in rates.items():
        ours = label.replace("llama.cpp", "Treadle")
        cells = (ratio(label, bare), "") if label == ours else ("", ratio(ours, label))
        print("|", " | ".join([label, f"{median(own):.1f}", *cells]), "|")


if __name__ == "__main__":
    main()
