"""Extreme but valid requests beside ordinary traffic, against a server on loopback. See docs/performance.md.

    python -m benchmarks.extremes --seconds 1800

It fails on a 5xx, on an ordinary answer that differs from the same request's alone, and on a block that stays in use.
Further arguments go to `treadle serve`.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import re
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.extreme_requests import ExtremeRequests
from benchmarks.servers import TREADLE, Running, resident_bytes, running
from benchmarks.soak.answers import read_answer
from benchmarks.soak.cases import Case, Cases
from benchmarks.soak.evidence import left_over

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, VOCAB_SIZE = 8192, 49152
TEMPLATE = Path(__file__).parents[1] / "examples/chatml_tools.jinja"
# A cache takes memory as it fills, and the default one would hide what the requests themselves take.
CACHE_BYTES = 512 << 20
_NUM_EXTREME_CLIENTS = 2
_NUM_CASES = 24
# Many of these requests are hours of work, so each client leaves after a time in this range, in seconds.
_PATIENCE = (1, 20)
# A stream has sent its status long before it can fail.
_FAILURE_EVENT = re.compile(rb'"(server_error|api_error)"')
ONE_TOKEN = {"prompt": "The loom", "max_tokens": 1}


def resident_with_children(process: psutil.Process) -> int:
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)


async def _ask(http: httpx.AsyncClient, case: Case, stream: bool) -> Any:
    reply = await http.post(case.path, json=case.body | {"stream": stream})
    return read_answer(case.path, reply.raise_for_status().content)


async def _send(http: httpx.AsyncClient, path: str, content: bytes) -> str:
    """How the request ended."""
    async with http.stream("POST", path, content=content, headers={"content-type": "application/json"}) as reply:
        if reply.status_code != 200:
            message = json.loads(await reply.aread())["error"]["message"]
            return f"{reply.status_code} {re.sub('[0-9]+', 'N', message)[:90]}"
        ending = b""
        async for data in reply.aiter_raw():
            ending = (ending + data)[-1000:]
        return "500 in a stream" if _FAILURE_EVENT.search(ending) else "200"


async def _extreme_client(url: str, seed: str, end: float) -> Counter[str]:
    endings = Counter[str]()
    async with _client(url) as http:
        for number in itertools.count():
            if time.time() > end:
                break
            name = f"{seed}-{number}"
            path, body = ExtremeRequests(name, CONTEXT, VOCAB_SIZE).draw()
            patience = min(random.Random(name).uniform(*_PATIENCE), max(1, end - time.time()))
            ending = "left"
            with contextlib.suppress(TimeoutError):
                ending = await asyncio.wait_for(
                    _send(http, path, json.dumps(body, ensure_ascii=False).encode()), patience
                )
            endings[f"{ending} (request {name})" if ending.startswith("5") else ending] += 1
    return endings


def _run_extreme_client(url: str, seed: str, end: float) -> Counter[str]:
    return asyncio.run(_extreme_client(url, seed, end))


def _percentiles(seconds: list[float]) -> dict[str, float]:
    figures = np.percentile(seconds, [50, 99, 100]) * 1000
    return {"count": len(seconds)} | dict(zip(("p50_ms", "p99_ms", "max_ms"), figures.round().tolist(), strict=True))


async def _ordinary_traffic(server: Running, cases: list[Case], alone: list[Any], end: float) -> dict[str, Any]:
    rng = random.Random(0)
    process = psutil.Process(server.process.pid)
    answers = Counter[str]()
    health: list[float] = []
    one_token: list[float] = []
    resident: list[int] = []

    async def timed(into: list[float], method: str, path: str, **options: Any) -> None:
        start = time.perf_counter()
        (await http.request(method, path, **options)).raise_for_status()
        into.append(time.perf_counter() - start)

    async def compare() -> None:
        index = rng.randrange(len(cases))
        answers["equal" if await _ask(http, cases[index], rng.random() < 0.5) == alone[index] else "wrong"] += 1

    async def measure_memory() -> None:
        resident.append(resident_with_children(process))

    async def repeat(action: Any, pause: float) -> None:
        while time.time() < end:
            await action()
            await asyncio.sleep(pause)

    async with _client(server.url) as http:
        await asyncio.gather(
            repeat(compare, 0),
            repeat(compare, 0),
            repeat(lambda: timed(health, "GET", "/health"), 0.1),
            repeat(lambda: timed(one_token, "POST", "/v1/completions", json=ONE_TOKEN), 0.5),
            repeat(measure_memory, 0.25),
        )
    return {
        "ordinary": dict(answers),
        "health": _percentiles(health),
        "one_token": _percentiles(one_token),
        "peak_mb_by_sixth": [round(part.max() / 1e6) for part in np.array_split(np.array(resident), 6)],
    }


async def _answers_alone(url: str, cases: list[Case]) -> list[Any]:
    async with _client(url) as http:
        return [await _ask(http, case, stream=False) for case in cases]


def run(seconds: float, seed: int = 0, serve_arguments: Sequence[object] = ()) -> dict[str, Any]:
    command = [TREADLE, "serve", MODEL, "-q", "q8", "--chat-template", TEMPLATE, "--kv-cache-memory-bytes", CACHE_BYTES]
    ordinary = Cases(random.Random(seed), most_tokens=32)
    cases = [kind() for kind in (ordinary.completion, ordinary.chat) for _ in range(_NUM_CASES // 2)]
    # Making a large body takes a while, and in this process that would count against the server's times.
    clients = ProcessPoolExecutor(_NUM_EXTREME_CLIENTS, multiprocessing.get_context("spawn"))
    with running([*command, *serve_arguments], stderr=subprocess.DEVNULL) as server, clients:
        alone = asyncio.run(_answers_alone(server.url, cases))
        end = time.time() + seconds
        extreme = [
            clients.submit(_run_extreme_client, server.url, f"{seed}-{index}", end)
            for index in range(_NUM_EXTREME_CLIENTS)
        ]
        report = asyncio.run(_ordinary_traffic(server, cases, alone, end))
        return report | {
            "extreme": dict(sum((each.result() for each in extreme), Counter[str]()).most_common()),
            "server_peak_mb": round(resident_bytes(server.process.pid) / 1e6),
            "left_over": left_over(server.url),
        }


def has_failed(report: dict[str, Any]) -> bool:
    has_5xx = any(ending.startswith("5") for ending in report["extreme"])
    return has_5xx or "wrong" in report["ordinary"] or bool(report["left_over"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    options, others = parser.parse_known_args()
    result = run(options.seconds, options.seed, others)
    print(json.dumps(result, indent=1))
    raise SystemExit(has_failed(result))
