"""Mixed, rude and malformed traffic against a server with a starved cache, on loopback.

    python -m benchmarks.soak HuggingFaceTB/SmolLM2-135M-Instruct -q q8

Every completed answer must equal the same request's answer alone, and no block may stay in use.
Further arguments go to `treadle serve`.
"""

import argparse
import asyncio
import contextlib
import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import httpx

from benchmarks.servers import TREADLE, Running, read_metrics, resident_bytes, running

Case = tuple[str, dict[str, Any]]

_WORDS = ["the", "loom", "weaves", "a", "red", "thread", "under", "and", "over", "slowly", "天気", "warp"]
_MALFORMED = [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": [-1]}', b'{"prompt": "a", "n": 0}', b"[" * 5000, b"\xff"]


def make_cases(rng: random.Random, count: int) -> list[Case]:
    def words(most: int) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))

    openings = [words(25) for _ in range(4)]
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9},
        {"n": 3},
        {"num_beams": 2},
        {"stop": ["e"]},
        {"max_tokens": 0, "echo": True},
    ]
    cases: list[Case] = []
    for seed in range(count):
        text, body = (
            f"{rng.choice(openings)} {words(12)}",
            {"seed": seed, "max_tokens": rng.randint(4, 32), **rng.choice(kinds)},
        )
        if rng.random() < 0.5:
            cases.append(("/v1/completions", {"prompt": text, "logprobs": 1, **body}))
        else:
            cases.append(
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "logprobs": True, **body})
            )
    return cases


async def ask(http: httpx.AsyncClient, case: Case, stream: bool) -> dict[int, tuple[str, list[Any], str]]:
    """The text, the log-probabilities and the finish reason of each choice."""
    response = (await http.post(case[0], json=case[1] | {"stream": stream})).raise_for_status()
    events = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: {")]
    answers: dict[int, tuple[str, list[Any], str]] = {}
    for chunk in map(json.loads, events) if stream else [response.json()]:
        for choice in chunk["choices"]:
            text, logprobs, _ = answers.get(choice["index"], ("", [], ""))
            text += choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]
            reported = choice["logprobs"] or {}
            answers[choice["index"]] = (
                text,
                logprobs + reported.get("token_logprobs", reported.get("content", [])),
                choice["finish_reason"],
            )
    return answers


async def soak(server: Running, num_requests: int, num_clients: int, num_cases: int) -> dict[str, Any]:
    rng, counts, memory = random.Random(0), Counter[str](), []
    cases, numbers = make_cases(rng, num_cases), iter(range(num_requests))
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False, limits=limits) as http:
        alone = [await ask(http, case, stream=False) for case in cases]

        async def client() -> None:
            for number in numbers:
                index, stream = rng.randrange(num_cases), rng.random() < 0.5
                if number % 10 == 0:
                    reply = await http.post(
                        "/v1/completions", content=rng.choice(_MALFORMED), headers={"Content-Type": "application/json"}
                    )
                    counts["malformed" if reply.status_code == 400 else "wrong"] += 1
                elif number % 10 < 3:
                    endless = cases[index][0], cases[index][1] | {"max_tokens": 100, "ignore_eos": True}
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(ask(http, endless, stream), 10 ** rng.uniform(-2, 0.7))
                    counts["impatient"] += 1
                else:
                    counts["equal" if await ask(http, cases[index], stream) == alone[index] else "wrong"] += 1
                if counts.total() % (num_requests // 4) == 0:
                    memory.append(round(resident_bytes(server.process.pid, "VmRSS") / 1e6))

        await asyncio.gather(*(client() for _ in range(num_clients)))
    await asyncio.sleep(1)
    metrics = read_metrics(server.url)
    return {
        "requests": dict(counts),
        "resident_mb_by_quarter": memory,
        "preemptions": metrics["num_preemptions_total"],
        "left_over": [
            metrics[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        ],
    }


def run(
    serve_arguments: Sequence[object], num_requests: int = 2000, num_clients: int = 64, num_cases: int = 200
) -> dict[str, Any]:
    with running([TREADLE, "serve", *serve_arguments, "--num-kv-blocks", 48]) as server:
        return asyncio.run(soak(server, num_requests, num_clients, num_cases))


if __name__ == "__main__":
    report = run(argparse.ArgumentParser(description=__doc__).parse_known_args()[1])
    print(json.dumps(report))
    raise SystemExit("wrong" in report["requests"] or any(report["left_over"]))
