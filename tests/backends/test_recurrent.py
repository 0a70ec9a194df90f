"""The recurrent kernels give the same bits however they are run. tests/models checks their values."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, declare, normal
from tests.support import ints, step_inputs
from treadle.ops import ConvolutionSpec, DeltaSpec, Norm

LENGTH = 50


def convolution(isa, num_threads):
    taps, bias = normal(288, 3), normal(288)
    spec = ConvolutionSpec(declare(taps), declare(bias))
    return Harness(
        isa,
        normal(LENGTH, 3 * 288),
        lambda ops, rows: ops.gated_convolution(rows, spec),
        {spec.taps: taps, spec.bias: bias},
        specs=[spec],
        num_threads=num_threads,
    )


def delta_rule(isa, num_threads):
    values = normal(384, 4), normal(4), normal(4, seed=1), normal(64)
    taps, rates, bias, norm = weights = [declare(each) for each in values]
    spec = DeltaSpec(2, 4, 32, 64, taps, rates, bias, Norm(norm, 1e-6))

    def body(ops, rows):
        return ops.gated_delta(ops.take_columns(rows, range(640)), ops.take_columns(rows, range(640, 648)), spec)

    return Harness(
        isa,
        3 * normal(LENGTH, 648),
        body,
        dict(zip(weights, values, strict=True)),
        specs=[spec],
        num_threads=num_threads,
    )


def run(harness, *sequences):
    """Each sequence is its rows, the slot that it starts from, and a slot for each row."""
    inputs = step_inputs([(rows, 0, range(4)) for rows, _, _ in sequences])
    slots = ints([slot for _, _, own in sequences for slot in own])
    return harness.backend.forward(
        replace(inputs, past_state_slots=ints([past for _, past, _ in sequences]), state_slots=slots)
    )


@pytest.mark.parametrize("make", [convolution, delta_rule])
@pytest.mark.parametrize("isa", [*ISAS, "cpu"])
def test_any_chunks_slots_threads_and_isa_give_the_same(make, isa):
    expected, harness = run(make("portable", 1), (range(LENGTH), -1, [0] * LENGTH)), make(isa, 3)
    first = run(harness, (range(1), -1, [5]), (range(20), -1, [1] * 9 + [2] * 11))
    second = run(
        harness,
        (range(20, 50), 2, [2] * 30),
        (range(9, 12), 1, [3] * 3),
        (range(9, 10), 1, [4]),
        (range(1, 3), 5, [5] * 2),
    )
    rows = [0, *range(20), *range(20, 50), 9, 10, 11, 9, 1, 2]
    np.testing.assert_allclose(np.vstack([first, second]), expected[rows], atol=0 if isa in ISAS else 1e-4, rtol=0)


@pytest.mark.parametrize("make", [convolution, delta_rule])
@pytest.mark.parametrize(
    "sequence",
    [
        (range(2), 8, [0, 0]),
        (range(2), -2, [0, 0]),
        (range(2), 0, [0, -1]),
        (range(2), 0, [0, 2**31 - 1]),
        (range(2), 0, [0]),
        (range(2), 0, []),
    ],
)
def test_a_bad_slot_is_refused(make, sequence):
    with pytest.raises(ValueError, match="state slot"):
        run(make(ISAS[-1], 2), sequence)
