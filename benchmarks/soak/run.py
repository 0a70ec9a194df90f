"""Starts the two servers, and sends the rounds."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.servers import TREADLE, Running, resident_bytes, running
from benchmarks.soak import models
from benchmarks.soak.evidence import Evidence
from benchmarks.soak.growth import Reading, take_reading
from benchmarks.soak.images import serving_images
from benchmarks.soak.traffic import FAILED, SERVER_ERROR, WRONG, Traffic

_NEED_GUESTS = ("models that left memory", "loads from the weight cache")


@dataclass(frozen=True)
class Options:
    requests: int = 200_000
    rounds: int = 100
    clients: int = 24
    seed: int = 0
    guests: str = "real"


class Report(NamedTuple):
    outcomes: dict[str, int]
    mechanisms: dict[str, int]
    readings: list[Reading]
    # All but growth and unused mechanisms, which a short run cannot judge.
    faults: list[str]
    unused_mechanisms: list[str]


def run(options: Options, folder: Path) -> Report:
    folder, guests = folder.absolute(), models.GUESTS[options.guests]
    models.save_models(folder)
    budget = models.memory_budget(folder, guests)
    with serving_images() as image_host, contextlib.ExitStack() as stack, ThreadPoolExecutor() as starters:

        def start(config: Path) -> Running:
            log = stack.enter_context(config.with_suffix(".log").open("w"))
            environment = os.environ | {"TREADLE_CACHE_DIR": str(folder / "cache")}
            return stack.enter_context(running([TREADLE, "serve", "--config", config], stderr=log, env=environment))

        soaked, reference = starters.map(
            start,
            [
                models.soaked_config(folder, guests, budget, image_host),
                models.reference_config(folder, guests, image_host),
            ],
        )
        traffic, evidence = Traffic(options.seed, folder, reference.url, image_host), Evidence(soaked.url, folder)
        readings = asyncio.run(_send_rounds(options, soaked, traffic, evidence))
        mechanisms, peak = evidence.mechanisms(), resident_bytes(soaked.process.pid)
    print(f"the server's memory peaked at {peak / 1e6:.0f} MB, of a budget of {budget / 1e6:.0f} MB")
    unused = [name for name, count in mechanisms.items() if not count and (guests or name not in _NEED_GUESTS)]
    faults = traffic.faults + evidence.faults
    if peak > budget:
        faults.append("memory passed the budget")
    return Report(dict(sorted(traffic.outcomes.items())), mechanisms, readings, faults, unused)


async def _send_rounds(options: Options, server: Running, traffic: Traffic, evidence: Evidence) -> list[Reading]:
    process, start, readings = psutil.Process(server.process.pid), time.monotonic(), []
    for done in range(1, options.rounds + 1):
        count = options.requests * done // options.rounds - traffic.outcomes.total()
        await traffic.send_round(server.url, count, options.clients, models.GUESTS[options.guests])
        # On a thread, so that the loop can close the round's connections meanwhile.
        await asyncio.to_thread(evidence.gather)
        readings.append(take_reading(process))
        figures = {
            "requests": traffic.outcomes.total(),
            "seconds": round(time.monotonic() - start),
            "server_cpu_seconds": round(sum(process.cpu_times()[:4]), 1),
            "failed": sum(traffic.outcomes[each] for each in (WRONG, SERVER_ERROR, FAILED)),
            "other_faults": len(evidence.faults),
            **readings[-1],
        }
        print(*(f"{name}={value}" for name, value in figures.items()), flush=True)
    return readings
