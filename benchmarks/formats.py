"""The size, KL divergence and speed of each format, beside llama.cpp's. It prints the table of docs/formats.md.

python -m benchmarks.formats --text wiki.test.raw [--llama-bin FOLDER --peer-models FOLDER]

The first folder has llama-server and llama-perplexity. The second has NAME-BF16.gguf, which is the reference of
llama.cpp's divergences, and NAME-TYPE.gguf for each of --types.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.compare import over_http, rates_in_turns
from benchmarks.servers import NO_SPECULATION, TREADLE
from treadle import EngineArgs, InferEngine
from treadle.bench.divergence import MAX_WINDOWS, WINDOW, cut_windows, kl_divergence
from treadle.bench.workloads import WORKLOADS, Take, token_source, warm_up
from treadle.executor.machine import usable_cores
from treadle.text.loading import load_tokenizer

TIMED = ("decode", "prefill")


class Row(NamedTuple):
    label: str
    num_bytes: int
    kl: float
    server_command: list[object]


def our_rows(options: argparse.Namespace, text_ids: list[int], scratch: Path) -> Iterator[Row]:
    for name in options.formats.split(","):
        args = EngineArgs(options.model, quantization=name)
        with contextlib.closing(InferEngine.from_pretrained(options.model, quantization=name)) as engine:
            num_bytes = sum(rank.weight_bytes for rank in engine.plan.ranks)
        kl = kl_divergence(args, cut_windows(text_ids), scratch)
        yield Row(f"`{name}`", num_bytes, kl, [TREADLE, "serve", options.model, "-q", name, *NO_SPECULATION])


def llama_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    def file_of(gguf_type: str) -> Path:
        return options.peer_models / f"{options.model.split('/')[-1]}-{gguf_type}.gguf"

    def perplexity(gguf_type: str, *flags: str) -> str:
        command = [options.llama_bin / "llama-perplexity", "-m", file_of(gguf_type), "-f", options.text, *flags]
        command += ["-c", WINDOW, "--chunks", MAX_WINDOWS, "--kl-divergence-base", scratch / "llama.logits"]
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)

    perplexity("BF16")
    for gguf_type in options.types.split(","):
        (kl,) = re.findall(r"Mean +KLD: +([\d.]+)", perplexity(gguf_type, "--kl-divergence"))
        command = [options.llama_bin / "llama-server", "-m", file_of(gguf_type), "-t", usable_cores()]
        command += ["-fa", "on", "-np", 1, "-c", 8192]
        yield Row(f"llama.cpp {gguf_type}", file_of(gguf_type).stat().st_size, float(kl), command)


def median_rates(rows: list[Row], take: Take, repeat: int) -> dict[str, list[float]]:
    """By label, one for each timed workload. All the servers take turns."""
    with contextlib.ExitStack() as stack:
        servers = {row.label: stack.enter_context(over_http(*row.server_command)) for row in rows}
        rates_in_turns(servers, [warm_up(take)])
        by_workload = [rates_in_turns(servers, [WORKLOADS[name](take) for _ in range(repeat)]) for name in TIMED]
    return {label: [median(rates[label]) for rates in by_workload] for label in servers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--formats", default="q8,q6,q5,q4")
    parser.add_argument("--llama-bin", type=Path)
    parser.add_argument("--peer-models", type=Path)
    parser.add_argument("--types", default="Q8_0,Q5_K_M,Q4_K_M,IQ4_NL,Q4_0")
    parser.add_argument("--repeat", type=int, default=5, help="turns of each workload")
    options = parser.parse_args()
    if bool(options.llama_bin) != bool(options.peer_models):
        parser.error("--llama-bin and --peer-models go together")

    tokenizer = load_tokenizer(EngineArgs(options.model))
    text_ids = tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False)
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(our_rows(options, text_ids, Path(scratch)))
        if options.llama_bin:
            rows += llama_rows(options, Path(scratch))
    rates = median_rates(rows, token_source(text_ids, tokenizer.vocab_size), options.repeat)
    print(f"| Format | MB | KL | {' | '.join(TIMED)} |")
    for row in rows:
        speeds = " | ".join(f"{rate:.1f}" for rate in rates[row.label])
        print(f"| {row.label} | {row.num_bytes / 1e6:.1f} | {row.kl:.4f} | {speeds} |")


if __name__ == "__main__":
    main()
