import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, declare, every_isa_and_device, normal
from treadle.ops import Experts, Linear
from treadle.weights import Source, Weight

NUM_EXPERTS, WIDTH, INNER = 19, 45, 37


def make(isa, rows, top_k, normalise, spoiled=(), **options):
    width = rows.shape[1]

    def stack(size, inputs, gated=False):
        weight = Weight((Source("stack", (size,)),), inputs, gated=gated, num_experts=NUM_EXPERTS)
        values = normal(NUM_EXPERTS, size, *[inputs] * bool(inputs)) * (0.3 if inputs else 4)
        values[list(spoiled)] = np.nan
        return weight, values

    gate = normal(NUM_EXPERTS, width) * 0.3
    stacks = [stack(2 * INNER, width, True), stack(2 * INNER, None, True), stack(width, INNER), stack(width, None)]
    up, up_bias, down, down_bias = (weight for weight, _ in stacks)
    router = declare(gate, role="router")
    experts = Experts(Linear(router), Linear(up, up_bias), "clamped_swiglu", Linear(down, down_bias), top_k, normalise)
    first = {weight: values[0] for weight, values in stacks}
    harness = Harness(isa, rows, lambda ops, x: ops.experts(x, experts), {router: gate} | first, **options)
    for weight, values in stacks:
        for expert, each in enumerate(values):
            harness.backend.weights.write(weight, expert * weight.rows, each)
    return harness, gate, [values.astype(float) for _, values in stacks]


@every_isa_and_device
@pytest.mark.parametrize(
    ("top_k", "normalise", "width"),
    [(1, True, WIDTH), (4, True, WIDTH), (4, False, WIDTH), (NUM_EXPERTS, False, WIDTH), (3, True, 1100)],
)
def test_experts_match_numpy(isa, top_k, normalise, width):
    rows = normal(150, width) * (WIDTH / width) ** 0.5
    harness, gate, (up, up_bias, down, down_bias) = make(isa, rows, top_k, normalise)
    shares = np.exp(rows.astype(float) @ gate.T)
    chosen = np.where(shares >= np.sort(shares)[:, -top_k, None], shares, 0)
    chosen /= (chosen if normalise else shares).sum(axis=1, keepdims=True)
    gates, ups = np.split(np.einsum("ri,eoi->reo", rows, up) + up_bias, 2, axis=2)
    gates = np.minimum(gates, 7)
    hidden = gates / (1 + np.exp(-1.702 * gates)) * (np.clip(ups, -7, 7) + 1)
    expected = np.einsum("re,reo->ro", chosen, np.einsum("rei,eoi->reo", hidden, down) + down_bias)
    np.testing.assert_allclose(harness.run(), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("weight_format", ["bf16", "q4"])
@pytest.mark.parametrize("width", [WIDTH, 600])
def test_any_batch_threads_and_isa_give_the_same_bits(weight_format, width):
    rows = normal(400, width)
    expected = make("portable", rows, 4, False, weight_format=weight_format, num_threads=1)[0].run()
    for isa in ISAS:
        harness = make(isa, rows, 4, False, weight_format=weight_format, num_threads=3)[0]
        for picks in ([5], [399, 3], range(70), range(400)):
            np.testing.assert_array_equal(harness.run(picks), expected[list(picks)])


@every_isa_and_device
def test_only_the_chosen_experts_are_read_and_a_row_of_nan_harms_no_other(isa):
    rows = np.vstack([normal(1, WIDTH), np.full((1, WIDTH), np.nan, np.float32)])
    clean, gate, _ = make(isa, rows, 3, True)
    spoiled = make(isa, rows, 3, True, spoiled=np.argsort(gate @ rows[0])[:-3])[0]
    np.testing.assert_allclose(spoiled.run()[0], clean.run([0])[0], atol=1e-4, equal_nan=False)
