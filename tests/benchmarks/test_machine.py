"""`benchmarks.machine`, and the simulation that it stands on."""

import re

import numpy as np
import pytest

from benchmarks import machine
from benchmarks.simulation import Barrier, Timing, Trace, job_seconds, queues_visited, simulate
from tests.backends.harness import ISAS, Harness, declare, normal
from tests.support import save_tiny_model
from treadle.bench import local
from treadle.ops import Linear


def trace_of(jobs, serial_seconds):
    return Trace(np.array([len(job) for job in jobs]), np.concatenate(jobs), np.array(serial_seconds))


@pytest.mark.parametrize(
    ("items", "speeds", "steal_seconds", "expected"),
    [
        ([1, 1, 1, 1], [1, 1], 0.5, 2),
        ([1, 1, 1], [1, 1], 0, 2),
        # The second thread ends its own two, and takes the first's last.
        ([5, 4, 1, 1], [1, 1], 0.5, 6.5),
        # The fast core does four, and the slow one two.
        ([1] * 6, [1, 0.5], 0, 4),
    ],
)
def test_a_simulated_job_ends_with_its_last_item(items, speeds, steal_seconds, expected):
    assert job_seconds(items, speeds, steal_seconds) == expected


def test_a_thief_tries_its_own_group_first():
    assert list(queues_visited(9, 19)) == [*range(9, 16), 8, 17, 18, 16, *range(1, 8), 0]


def test_simulated_time_is_told_apart():
    trace = trace_of([[3.0], [1.0] * 5, [2.0, 2.0]], [0.5, 0, 0, 0.25])
    # The five items meet four threads, and the two items only two.
    expected = Timing(work=(5 + 4) / 4, serial=3.75, barriers=0.25 + 0.125, imbalance=1.125 - 0.25 + 1)
    assert simulate(trace, [1] * 4, Barrier(0.125, 2)) == expected


def test_each_cost_is_taken_at_its_least():
    least = Trace.least([trace_of([[1, 9]], [2, 3]), trace_of([[5, 4]], [7, 1])])
    assert (list(least.jobs()), least.seconds) == ([[1, 4]], 8)
    with pytest.raises(ValueError, match="differ"):
        Trace.least([trace_of([[1, 1], [1]], [0] * 3), trace_of([[1], [1, 1]], [0] * 3)])


def test_a_traced_step_has_the_items_of_its_threads_and_the_same_result():
    matrix = normal(640, 50)
    linear = Linear(declare(matrix))
    harness = Harness(
        ISAS[-1], normal(1, 50), lambda ops, x: ops.linear(x, linear), {linear.weight: matrix}, num_threads=16
    )
    results = []
    trace = Trace.record(lambda: results.append(harness.run()))
    np.testing.assert_array_equal(results[0], harness.run())
    assert max(trace.num_items) == 640 / 16
    assert (len(trace.item_seconds), len(trace.serial_seconds)) == (sum(trace.num_items), len(trace.num_items) + 1)


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Runs the command on a tiny model, as if on a machine with so many cores."""
    save_tiny_model(tmp_path, "llama")
    for module in (machine, local):
        monkeypatch.setattr(module, "measure_peaks", lambda *_: (1e10, 1e11))
    monkeypatch.setattr(machine, "measure_barrier", lambda cores: Barrier(1e-6, cores) if cores > 1 else None)

    def run(num_cores, *arguments):
        monkeypatch.setattr(machine, "usable_cores", lambda: num_cores)
        machine.main(["--model", str(tmp_path), "--only", "decode", "--repeat", "2", *arguments])
        measured, _, simulated = capsys.readouterr().out.partition("SIMULATED")
        return measured, simulated

    return run


def thread_counts(table):
    return [int(count) for count in re.findall(r"^decode +(\d+)", table, re.MULTILINE)]


def test_few_cores_are_measured_and_sixteen_simulated(report):
    measured, simulated = report(3)
    assert thread_counts(measured) == [1, 2, 3]
    assert measured.count("% of 10 GB/s") == measured.count("% of 100 G multiply-adds/s") == 3
    assert thread_counts(simulated) == [3, 16]
    assert simulated.count("% measured") == 1


def test_sixteen_cores_need_no_simulation(report):
    measured, simulated = report(16, "--threads", "4")
    assert (thread_counts(measured), simulated) == ([1, 4], "")


def test_one_core_simulates_only_if_it_is_given_a_barrier(report):
    measured, simulated = report(1)
    assert "--barrier-us" in measured
    assert not simulated
    assert thread_counts(report(1, "--barrier-us", "0.5", "--slow-speed", "0.5")[1]) == [16, 16]


@pytest.mark.parametrize("arguments", ["--only sprint", "--threads 0", "--slow-speed 1", "--barrier-us nan"])
def test_bad_options_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        machine.main(arguments.split())
