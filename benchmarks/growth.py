"""Whether time and memory grow faster than the work, at ten times the usual size. See docs/performance.md.

python -m benchmarks.growth

The model is cut to two layers, so that the engine's own costs are not hidden behind it.
"""

import json
import subprocess
import sys
import time

from benchmarks.servers import NO_SPECULATION, TREADLE, resident_bytes, running
from treadle import LLM, SamplingParams
from treadle.bench.remote import RemoteServer
from treadle.bench.workloads import Workload, token_source

MODEL, OVERRIDES = "HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": 2, "max_position_embeddings": 65536}
USUAL = {"prompts": 1000, "context": 2000, "answer": 1000, "clients": 64, "samples": 100, "beams": 25, "rules": 25}
BEAM_RULES = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "stop_token_ids": list(range(40_000, 40_200))}
take = token_source([], vocab_size=40_000)


def in_process(name: str, size: int) -> tuple[float, int]:
    """Returns the seconds, and how far the peak of memory rose."""
    llm = LLM(MODEL, quantization="q8", hf_overrides=OVERRIDES)
    count, length, fields = {
        "prompts": (size, 32, {"max_tokens": 4}),
        "context": (1, size, {"max_tokens": 1}),
        "answer": (1, 8, {"max_tokens": size}),
        "samples": (1, 32, {"max_tokens": 32, "n": size}),
        "beams": (1, 32, {"max_tokens": 32, "num_beams": size}),
        "rules": (1, 32, {"max_tokens": 32, "num_beams": size, **BEAM_RULES}),
    }[name]
    prompts = [{"prompt_token_ids": take(length)} for _ in range(count)]
    llm.generate("Warm", use_tqdm=False)
    before, start = resident_bytes("self", "VmRSS"), time.perf_counter()
    results = llm.generate(prompts, SamplingParams(ignore_eos=True, **fields), use_tqdm=False)
    assert len(results) == count
    return time.perf_counter() - start, resident_bytes("self", "VmRSS") - before


def over_http(size: int) -> tuple[float, int]:
    with running(
        [TREADLE, "serve", MODEL, "-q", "q8", "--hf-overrides", json.dumps(OVERRIDES), *NO_SPECULATION],
        stderr=subprocess.DEVNULL,
    ) as server:
        remote = RemoteServer(server.url)
        remote.run(Workload([(take(8), 8)], 1))
        before = resident_bytes(server.process.pid, "VmRSS")
        seconds = remote.run(Workload([(take(32), 32) for _ in range(size)], size)).seconds
        return seconds, resident_bytes(server.process.pid, "VmRSS") - before


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(*over_http(int(sys.argv[2])) if sys.argv[1] == "clients" else in_process(sys.argv[1], int(sys.argv[2])))
        sys.exit()
    for name, usual in USUAL.items():
        commands = ([sys.executable, "-m", "benchmarks.growth", name, str(usual * times)] for times in (1, 10))
        small, large = (list(map(float, subprocess.check_output(command).split())) for command in commands)
        print(
            f"{name}, {usual} to {10 * usual}: {small[0]:.2f} to {large[0]:.2f} s ({large[0] / small[0]:.1f}x),"
            f" {small[1] / 1e6:.0f} to {large[1] / 1e6:.0f} MB more",
            flush=True,
        )
