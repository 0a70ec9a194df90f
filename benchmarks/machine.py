"""This machine's limits, and how speed grows with its cores. If it has fewer than 16, that many are also simulated.

python -m benchmarks.machine
"""

import argparse
import contextlib
import platform
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.simulation import Barrier, Trace, simulate
from treadle import EngineArgs
from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import choose_isa, measure_peaks
from treadle.bench.local import LocalEngine
from treadle.bench.workloads import WORKLOADS, Measurement, Workload, warm_up
from treadle.engine.pacer import Pacer
from treadle.executor.machine import numa_nodes, usable_cores

# Answers are cut to this many tokens, since the runs on one thread take most of the time.
MOST_NEW_TOKENS = 32
MANY_CORES = 16

# By number of threads, then by workload.
Efficiencies = dict[int, dict[str, float]]


class WarmEngine(NamedTuple):
    local: LocalEngine
    # Every engine gets the same tokens.
    workloads: dict[str, Workload]

    def trace(self, name: str) -> Trace:
        return Trace.record(partial(self.local.run, self.workloads[name]))


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def doubling_up_to(num_cores: int) -> list[int]:
    return [*(2**power for power in range((num_cores - 1).bit_length())), num_cores]


def measure_barrier(num_cores: int) -> Barrier | None:
    seconds = _native.Device(choose_isa(), num_cores).seconds_per_barrier() if num_cores > 1 else None
    return None if seconds is None else Barrier(seconds, num_cores)


@contextlib.contextmanager
def warm_engine(
    args: EngineArgs, num_threads: int, names: Sequence[str], with_peaks: bool = False
) -> Iterator[WarmEngine]:
    local = LocalEngine(args.replace(num_threads=num_threads), with_peaks)
    with contextlib.closing(local.engine):
        generator = random.Random(0)

        def take(count: int) -> list[int]:
            return generator.choices(range(local.engine.infer_engine.vocab_size), k=count)

        local.run(warm_up(take))
        yield WarmEngine(local, {name: shortened(WORKLOADS[name](take)) for name in names})


def shortened(workload: Workload) -> Workload:
    return replace(workload, requests=[(prompt, min(count, MOST_NEW_TOKENS)) for prompt, count in workload.requests])


def share_of_limits(run: Measurement) -> str:
    return ", ".join(f"{reached / peak:.0%} of {peak:.0f} {unit}" for unit, (reached, peak) in run.peaks.items())


def report_measured(args: EngineArgs, options: argparse.Namespace) -> Efficiencies:
    print(f"\nMeasured, the best of {options.repeat}. Efficiency is the speed per thread, over that of one thread.")
    print("workload threads  tokens/s efficiency  share of the limits")
    on_one_thread: dict[str, float] = {}
    efficiencies: Efficiencies = {}
    for count in sorted({1, *options.threads}):
        with warm_engine(args, count, options.only, with_peaks=True) as (local, workloads):
            for name, workload in workloads.items():
                best = max((local.run(workload) for _ in range(options.repeat)), key=lambda run: run.tokens_per_second)
                rate = best.tokens_per_second
                efficiency = rate / count / on_one_thread.setdefault(name, rate)
                efficiencies.setdefault(count, {})[name] = efficiency
                print(f"{name:8}{count:8}{rate:10.1f}{efficiency:11.0%}  {share_of_limits(best)}", flush=True)
    return efficiencies


def traces(
    args: EngineArgs, options: argparse.Namespace, counts: Sequence[int]
) -> Iterator[tuple[int, str, Trace, float]]:
    """For each number of threads and each workload, its trace and the seconds that it takes an engine of one thread."""
    # The pacer would shorten the steps to suit the one core that is traced, and differently in each run.
    unpaced = mock.patch.object(Pacer, "target_tokens", return_value=args.max_num_batched_tokens)
    with unpaced, warm_engine(args, 1, options.only) as single:
        for count in counts:
            with warm_engine(args, count, options.only) as engine:
                for name in options.only:
                    # In turns, since a shared machine's speed drifts.
                    turns = [(engine.trace(name), single.trace(name)) for _ in range(options.repeat)]
                    traced, alone = map(Trace.least, zip(*turns, strict=True))
                    yield count, name, traced, alone.seconds


def report_simulated(args: EngineArgs, options: argparse.Namespace, barrier: Barrier, measured: Efficiencies) -> None:
    print("\nSIMULATED, from the costs of work items on one core here. This ignores memory bandwidth, which bounds")
    print("decode, as well as rows that pass between caches, NUMA, threads that wake from sleep, and a lower clock.")
    print(f"A barrier is taken to cost {barrier.on(2) * 1e6:.2f} us for each doubling of the threads.")
    print("workload threads  slow  simulated efficiency  work serial barriers imbalance")
    # The most threads that were measured show how far the simulation can be trusted.
    counts = sorted({max(measured), *options.simulate} - {1})
    for count, name, trace, seconds_alone in traces(args, options, counts):
        for num_slow in [0, count // 2] if options.slow_speed else [0]:
            speeds = [1.0] * (count - num_slow) + [options.slow_speed] * num_slow
            timing = simulate(trace, speeds, barrier)
            seconds = timing.seconds
            check = f"  against {measured[count][name]:.0%} measured" if count in measured and not num_slow else ""
            print(
                f"{name:8}{count:8}{num_slow:6}{seconds_alone / seconds / sum(speeds):22.0%}"
                f"{timing.work / seconds:6.0%}{timing.serial / seconds:7.0%}"
                f"{timing.barriers / seconds:9.0%}{timing.imbalance / seconds:10.0%}{check}",
                flush=True,
            )


def parse_options(arguments: Sequence[str] | None, num_cores: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("-q", "--quantization", default="q8", help="or 'none', for the weights as they are stored")
    add("--only", default="prefill,decode,batch", type=lambda text: text.split(","), help=", ".join(WORKLOADS))
    add("--repeat", type=int, default=3)
    add("--threads", type=int, nargs="*", help="the numbers to measure besides 1; by default 2, 4 ... all cores")
    add("--simulate", type=int, nargs="*", help="the numbers of threads to simulate, if any")
    add("--slow-speed", type=float, help="also simulate half of the cores at this speed, such as 0.6")
    add("--barrier-us", type=float, help="simulate with this cost of a barrier of two threads, not the measured one")
    parser.set_defaults(threads=doubling_up_to(num_cores), simulate=[MANY_CORES] if num_cores < MANY_CORES else [])
    options = parser.parse_args(arguments)
    if unknown := set(options.only) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}")
    if min([options.repeat, *options.threads, *options.simulate]) < 1:
        parser.error("--repeat, --threads and --simulate are at least 1")
    if options.slow_speed is not None and not 0 < options.slow_speed < 1:
        parser.error("--slow-speed lies between 0 and 1")
    if options.barrier_us is not None and not options.barrier_us >= 0:
        parser.error("--barrier-us is at least 0")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    num_cores = usable_cores()
    options = parse_options(arguments, num_cores)
    bandwidth, peak = measure_peaks("q8", num_cores)
    print(f"{cpu_name()}, {choose_isa()}. Usable cores: {num_cores}. NUMA nodes: {max(1, len(numa_nodes()))}.")
    print(f"All cores read {bandwidth / 1e9:.0f} GB/s, and do {peak / 1e9:.0f} G int8 multiply-adds/s.")
    barrier = measure_barrier(num_cores)
    if barrier:
        print(f"A barrier of all cores takes {barrier.seconds * 1e6:.2f} us.")
    if options.barrier_us is not None:
        barrier = Barrier(options.barrier_us / 1e6, 2)

    quantization = None if options.quantization == "none" else options.quantization
    # Without prefix caching a workload can be repeated as it is.
    args = EngineArgs(options.model, quantization=quantization, enable_prefix_caching=False)
    print(f"{options.model}, {quantization or 'as stored'}, with at most {MOST_NEW_TOKENS} tokens in an answer.")
    measured = report_measured(args, options)
    if options.simulate and barrier:
        report_simulated(args, options, barrier, measured)
    elif options.simulate:
        print("\nA barrier can be measured only on two idle cores or more, so simulating needs --barrier-us here.")


if __name__ == "__main__":
    main()
