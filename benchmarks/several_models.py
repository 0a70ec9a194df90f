"""A chat model, an embedder and a reranker behind one port. See docs/several-models.md.

    python -m benchmarks.several_models soak --seconds 600
    python -m benchmarks.several_models speed

`soak` ends with the status 1 if an answer fails or differs from its model's alone, or if memory passes the budget.
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.servers import NO_SPECULATION, TREADLE, Running, resident_bytes, running
from treadle.executor.memory import PROCESS_BYTES

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAGS = ("-q", "q8", "--max-model-len", "4096", "--num-kv-blocks", "512")
NUM_CLIENTS = 8
NUM_CALLS_OF_A_KIND = 16
WORDS = "loom warp weft shuttle wool linen silk dye mill river sheep cloth thread needle market winter".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"fabric": {"enum": ["wool", "silk"]}}, "required": ["fabric"]}

Json = dict[str, Any]


class Call(NamedTuple):
    route: str
    body: Json


def text(draw: random.Random, num_words: int) -> str:
    return " ".join(draw.choices(WORDS, k=num_words))


def chat_call(model: str, prompt: str, max_tokens: int, **fields: Any) -> Call:
    messages = [{"role": "user", "content": f"Write a story with these words: {prompt}"}]
    return Call("/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": max_tokens} | fields)


def embedding_call(texts: list[str]) -> Call:
    return Call("/v1/embeddings", {"model": EMBEDDER, "input": texts})


def reranking_call(query: str, documents: list[str]) -> Call:
    return Call("/v1/rerank", {"model": RERANKER, "query": query, "documents": documents})


def answer(http: httpx.Client, call: Call) -> Any:
    """Without its id, its time and its count of cached tokens."""
    body = http.post(call.route, json=call.body).raise_for_status().json()
    return body.get("choices") or body.get("data") or body["results"]


@contextlib.contextmanager
def served(*arguments: object, **options: Any) -> Iterator[tuple[Running, httpx.Client]]:
    options.setdefault("stderr", subprocess.DEVNULL)
    with (
        running([TREADLE, "serve", *arguments, *FLAGS], **options) as server,
        httpx.Client(base_url=server.url, timeout=600) as http,
    ):
        yield server, http


def budget_for_two(models: list[str]) -> int:
    """Any two fit, and all three do not. It goes by what the server says that each takes."""
    with tempfile.NamedTemporaryFile() as log, served(*models, stderr=log):
        found = re.findall(r": up to ([\d.]+) ([MG])B", Path(log.name).read_text())
    sizes = [float(number) * {"M": 1e6, "G": 1e9}[unit] for number, unit in found]
    return int(PROCESS_BYTES + sum(sizes) - min(sizes) / 2)


def loads_of(http: httpx.Client) -> dict[str, int]:
    found = re.findall(r'^treadle:model_loads_total\{model_name="(.*)"\} (\d+)', http.get("/metrics").text, re.M)
    return {name: int(count) for name, count in found}


def soak_calls(chat_model: str) -> dict[str, list[Call]]:
    draw = random.Random(0)
    formats = [{}] * 3 + [{"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}]
    numbers = range(NUM_CALLS_OF_A_KIND)
    return {
        chat_model: [
            chat_call(chat_model, text(draw, draw.randint(3, 300)), 24, seed=seed, logprobs=True, **formats[seed % 4])
            for seed in numbers
        ],
        EMBEDDER: [embedding_call([text(draw, draw.randint(3, 200)) for _ in range(1 + each)]) for each in numbers],
        RERANKER: [reranking_call(text(draw, 5), [text(draw, 60) for _ in range(1 + each)]) for each in numbers],
    }


def total_resident_bytes(process: psutil.Process) -> int:
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total


def soak(chat_model: str, seconds: float) -> bool:
    calls = soak_calls(chat_model)
    expected = []
    for model, own in calls.items():
        # Alone, a pooling model refuses a context beyond its own.
        flags = FLAGS if model == chat_model else FLAGS[:2]
        with (
            running([TREADLE, "serve", model, *flags], stderr=subprocess.DEVNULL) as server,
            httpx.Client(base_url=server.url, timeout=600) as http,
        ):
            expected += [(call, answer(http, call)) for call in own]

    budget = budget_for_two(list(calls))
    outcomes: Counter[str] = Counter()
    waits: list[float] = []
    with served(*calls, "--memory-budget", budget) as (server, http), ThreadPoolExecutor(NUM_CLIENTS) as clients:
        end = time.monotonic() + seconds

        def client(seed: int) -> list[str]:
            draw, found = random.Random(seed), []
            while (start := time.monotonic()) < end:
                call, alone = draw.choice(expected)
                try:
                    found.append("equal" if answer(http, call) == alone else "different")
                except httpx.HTTPError as error:
                    print(f"{call.body['model']}: {error}", file=sys.stderr)
                    found.append("failed")
                waits.append(time.monotonic() - start)
            return found

        process, readings = psutil.Process(server.process.pid), []
        results = [clients.submit(client, seed) for seed in range(NUM_CLIENTS)]
        while not all(each.done() for each in results):
            readings.append((total_resident_bytes(process), process.num_threads(), process.num_fds()))
            time.sleep(0.05)
        for each in results:
            outcomes.update(each.result())
        # The kernel's own mark catches a peak between two readings.
        peak = max(resident_bytes(process.pid), *(each[0] for each in readings))
        loads = loads_of(http)

    print(", ".join(f"{outcomes[kind]} {kind}" for kind in ("equal", "different", "failed")))
    print(f"seconds for an answer: median {median(waits):.1f}, worst {max(waits):.1f}")
    print(f"peak resident memory: {peak / 1e6:.0f} MB, of a budget of {budget / 1e6:.0f} MB")
    print("loads: " + ", ".join(f"{name} {count}" for name, count in loads.items()))
    quarters = [readings[len(readings) * each // 4 : len(readings) * (each + 1) // 4] for each in range(4)]
    for column, (name, unit) in enumerate([("MB", 1e6), ("threads", 1), ("descriptors", 1)]):
        peaks = [f"{max(each[column] for each in quarter) / unit:.0f}" for quarter in quarters]
        print(f"most {name} in each quarter: {', '.join(peaks)}")
    return outcomes.keys() == {"equal"} and peak <= budget


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def throughput(http: httpx.Client, chat_model: str, draw: random.Random) -> float:
    """The same work takes some time in turn, and some time at once. Returns the first over the second."""

    def run(calls: list[Call]) -> None:
        with ThreadPoolExecutor(len(calls)) as clients:
            list(clients.map(lambda call: answer(http, call), calls))

    def chats() -> list[Call]:
        return [chat_call(chat_model, text(draw, 100), 96, ignore_eos=True) for _ in range(4)]

    def embeddings() -> list[Call]:
        return [embedding_call([text(draw, 100) for _ in range(96)]) for _ in range(4)]

    in_turn = [seconds_of(run, chats()), seconds_of(run, embeddings())]
    together = seconds_of(run, chats() + embeddings())
    print(f"  chats {in_turn[0]:.2f} s, embeddings {in_turn[1]:.2f} s, together {together:.2f} s")
    return sum(in_turn) / together


def query_latencies(http: httpx.Client, count: int, beside: Callable[[], Call] | None) -> list[float]:
    draw, is_over = random.Random(1), threading.Event()

    def keep_busy() -> None:
        while beside and not is_over.is_set():
            answer(http, beside())

    with ThreadPoolExecutor(1) as background:
        busy = background.submit(keep_busy)
        latencies = []
        try:
            for _ in range(count):
                time.sleep(0.05 + 0.05 * draw.random())
                latencies.append(seconds_of(answer, http, embedding_call([text(draw, 12)])))
        finally:
            is_over.set()
        busy.result()
    return latencies


def speed(chat_model: str, repeats: int) -> None:
    draw = random.Random(0)
    with served(chat_model, EMBEDDER, *NO_SPECULATION, "--pin", chat_model, "--pin", EMBEDDER) as (_, http):
        for call in (chat_call(chat_model, "a", 4), embedding_call(["a"])):
            answer(http, call)
        ratios = [throughput(http, chat_model, draw) for _ in range(repeats)]
        print(f"throughput together over in turn: median {median(ratios):.2f}, least {min(ratios):.2f}")
        for name, beside in {
            "alone": None,
            "beside a chat": lambda: chat_call(chat_model, "a loom", 128, ignore_eos=True),
            "beside a long prompt": lambda: chat_call(chat_model, text(draw, 2000), 1),
        }.items():
            latencies = query_latencies(http, 20 * repeats, beside)
            print(f"a query {name}: median {median(latencies) * 1e3:.0f} ms, worst {max(latencies) * 1e3:.0f} ms")

    first_token, starts = chat_call(chat_model, "a", 1), []
    for _ in range(repeats):
        with served(chat_model) as (server, http):
            starts.append(server.startup_seconds + seconds_of(answer, http, first_token))
    models, returns = [chat_model, EMBEDDER, RERANKER], []
    with served(*models, "--memory-budget", budget_for_two(models)) as (_, http):
        for _ in range(repeats + 1):
            returns.append(seconds_of(answer, http, first_token))
            answer(http, embedding_call(["a"]))
            answer(http, reranking_call("a", ["b"]))
        assert loads_of(http)[chat_model] == len(returns)
    print(f"to the first token: a second start {median(starts):.2f} s, coming back {median(returns[1:]):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["soak", "speed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The chat model.")
    parser.add_argument("--seconds", type=float, default=600, help="Of the soak.")
    parser.add_argument("--repeats", type=int, default=5, help="Of each measure of speed.")
    options = parser.parse_args()
    if options.part == "speed":
        speed(options.model, options.repeats)
    elif not soak(options.model, options.seconds):
        sys.exit(1)


if __name__ == "__main__":
    main()
