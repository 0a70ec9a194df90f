"""A short soak, and the rule by which a long one counts as growing."""

import pytest

from benchmarks.soak.growth import growth
from benchmarks.soak.run import Options, run

AT_REST = {"server_mb": 300, "children_mb": 30, "descriptors": 20, "threads": 12, "processes": 2}


@pytest.mark.slow
def test_a_short_soak_has_no_fault(tmp_path):
    report = run(Options(requests=400, rounds=2, guests="tiny"), tmp_path)
    assert report.faults == []
    assert sum(report.outcomes.values()) == 400
    # Preemption depends on timing, and comes about once in 500 requests. So only a long soak insists on it.
    certain = {"adapters put in a slot", "models that left memory", "image tiles encoded"}
    assert all(report.mechanisms[name] for name in certain)


def test_a_slow_leak_is_growth_and_a_passing_swell_is_not():
    leaking = [AT_REST | {"server_mb": 300 + index / 5, "descriptors": 20 + index // 40} for index in range(50)]
    assert growth(leaking) == ["server_mb grew from 300.8 to 309.4", "descriptors grew from 20 to 21"]
    swelling = [AT_REST | {"threads": 30 if index % 5 == 2 and index > 5 else 12} for index in range(50)]
    assert growth(swelling) == []
