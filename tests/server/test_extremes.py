"""The costliest requests, against a real server with a real model."""

import pytest

from benchmarks import extremes, hard_cases
from tests.support import SMOL

pytestmark = pytest.mark.slow

# The promise to other clients. It is several times what the cases take, so this is no measure of speed.
DEADLINE = 2
# The others have to be answered.
CAUSES = {
    "an ambiguous grammar": "max_grammar_mask_seconds",
    "a prompt of 5 MB": "maximum context length",
    "a body of a million arrays": "--max-body-values",
    "a reply of 200 MB": "--max-reply-bytes",
}


@pytest.fixture(scope="module")
def capped(real):
    real(SMOL, "native")
    with hard_cases.capped_server() as server:
        yield server


@pytest.mark.parametrize("name", hard_cases.CASES)
def test_a_hard_request_is_answered_or_refused_and_holds_up_no_other(capped, name):
    outcome = capped.ask(hard_cases.CASES[name])
    assert outcome.status in ((400, 413) if name in CAUSES else (200,)), outcome.error
    assert CAUSES.get(name, "") in outcome.error
    assert outcome.neighbour_seconds < DEADLINE
    assert outcome.peak_bytes < hard_cases.MEMORY_CAP


def test_extreme_requests_beside_ordinary_ones(real):
    real(SMOL, "native")
    report = extremes.run(seconds=12)
    assert not extremes.has_failed(report), report
    assert report["ordinary"]["equal"] > 0
    assert report["extreme"]["200"] > 0
    assert max(report["peak_mb_by_sixth"]) < hard_cases.MEMORY_CAP / 1e6
