"""The recurrent kernels give the same bits however they are run, and the delta rule does not drift."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, declare, every_isa, normal
from tests.support import ints, step_inputs
from treadle import CacheConfig
from treadle.executor.inputs import check_bounds
from treadle.ops import DRAFT_PLACES, ConvolutionSpec, DeltaSpec, Norm

LENGTH = 50


def convolution(isa, num_threads, num_taps=3):
    taps, bias = normal(288, num_taps), normal(288)
    spec = ConvolutionSpec(declare(taps), declare(bias))
    return Harness(
        isa,
        normal(LENGTH, 3 * 288),
        lambda ops, rows: ops.gated_convolution(rows, spec),
        {spec.taps: taps, spec.bias: bias},
        specs=[spec],
        num_threads=num_threads,
    )


class DeltaLayer:
    """Random weights and inputs for four value heads on two key heads. A test may change them in place."""

    def __init__(self, length=LENGTH, key_size=32, value_size=64):
        self.key_size, self.value_size = key_size, value_size
        ends = np.cumsum([2 * key_size, 2 * key_size, 4 * value_size, 4 * value_size, 4, 4])
        self.rows = 3 * normal(length, ends[-1])
        self.queries, self.keys, self.values, self.gates, self.strengths, self.steps = np.hsplit(self.rows, ends[:-1])
        self.taps = normal(ends[2], 4)
        self.log_rates, self.step_bias, self.norm = normal(4) - 3, normal(4, seed=1), normal(value_size)

    def harness(self, isa, num_threads, kv_format):
        values = self.taps, self.log_rates, self.step_bias, self.norm
        taps, rates, bias, norm = weights = [declare(each) for each in values]
        spec = DeltaSpec(2, 4, self.key_size, self.value_size, taps, rates, bias, Norm(norm, 1e-6))
        columns = range(self.rows.shape[1])

        def body(ops, rows):
            return ops.gated_delta(ops.take_columns(rows, columns[:-8]), ops.take_columns(rows, columns[-8:]), spec)

        weights = dict(zip(weights, values, strict=True))
        harness = Harness(isa, self.rows, body, weights, specs=[spec], num_threads=num_threads)
        harness.backend.allocate_cache(CacheConfig(kv_format=kv_format, num_blocks=1, num_state_slots=8))
        return harness

    def in_float64(self):
        length = len(self.rows)
        padded = np.pad(np.float64(self.rows[:, : len(self.taps)]), [(3, 0), (0, 0)])
        convolved = silu(sum(padded[tap : tap + length] * self.taps[:, tap] for tap in range(4)))
        probes = convolved[:, : 4 * self.key_size].reshape(length, 2, 2, -1).repeat(2, axis=2)
        probes /= np.sqrt(np.sum(probes**2, -1, keepdims=True) + 1e-6)
        values = convolved[:, 4 * self.key_size :].reshape(length, 4, -1)
        decays = np.exp(-np.exp(self.log_rates) * np.logaddexp(0, np.float64(self.steps) + self.step_bias))
        betas = sigmoid(np.float64(self.strengths))
        matrices, recalled = np.zeros((4, self.key_size, self.value_size)), np.empty_like(values)
        for token, (queries, keys) in enumerate(probes):
            matrices *= decays[token, :, None, None]
            changes = betas[token, :, None, None] * (values[token, :, None] - keys[:, None] @ matrices)
            matrices += keys[:, :, None] * changes
            recalled[token] = (queries[:, None] @ matrices)[:, 0] / np.sqrt(self.key_size)
        normed = recalled / np.sqrt(np.mean(recalled**2, -1, keepdims=True) + 1e-6) * self.norm
        return normed.reshape(length, -1) * silu(np.float64(self.gates))


def sigmoid(values):
    return np.exp(-np.logaddexp(0, -values))


def silu(values):
    return values * sigmoid(values)


def delta_rule(isa, num_threads):
    return DeltaLayer().harness(isa, num_threads, "f16")


def quantised_delta_rule(isa, num_threads):
    return DeltaLayer().harness(isa, num_threads, "q8r")


def run(harness, *sequences, **fields):
    """Each sequence is its rows, the slot that it starts from, and a slot for each row."""
    arrays = {name: ints(values) for name, values in fields.items()}
    inputs = step_inputs([(rows, 0, range(256)) for rows, _, _ in sequences], **arrays)
    slots = ints([slot for _, _, own in sequences for slot in own])
    return harness.backend.forward(
        replace(inputs, past_state_slots=ints([past for _, past, _ in sequences]), state_slots=slots)
    )


def run_whole(harness):
    return run(harness, (range(harness.num_rows), -1, [0] * harness.num_rows))


@pytest.mark.parametrize(
    ("make", "isa"),
    [*product([convolution, delta_rule], [*ISAS, "cpu"]), *product([quantised_delta_rule], ISAS)],
)
def test_any_chunks_slots_threads_and_isa_give_the_same(make, isa):
    expected, harness = run_whole(make("portable", 1)), make(isa, 3)
    first = run(harness, (range(1), -1, [5]), (range(20), -1, [1] * 9 + [2] * 11))
    second = run(
        harness,
        (range(20, 50), 2, [2] * 30),
        (range(9, 12), 1, [3] * 3),
        (range(9, 10), 1, [4]),
        (range(1, 3), 5, [5] * 2),
    )
    # A new sequence takes nothing over from the slot's last owner.
    third = run(harness, (range(17), -1, [2] * 17))
    rows = [0, *range(20), *range(20, 50), 9, 10, 11, 9, 1, 2, *range(17)]
    actual = np.vstack([first, second, third])
    np.testing.assert_allclose(actual, expected[rows], atol=0 if isa in ISAS else 1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize(
    ("make", "isa"),
    [*product([convolution, delta_rule], [*ISAS, "cpu"]), *product([quantised_delta_rule], ISAS)],
)
@pytest.mark.parametrize("seed", range(4))
def test_a_state_goes_on_from_any_number_of_its_drafts(make, isa, seed):
    """Three sequences go through the same rows, each at its own pace. Their wrong drafts are other rows."""
    expected, harness, rng = run_whole(make("portable", 1)), make(isa, 3), np.random.default_rng(seed)
    positions, kept = {1: 0, 4: 0, 6: 0}, []
    while unfinished := [slot for slot, position in positions.items() if position < LENGTH]:
        sequences, places, right_rows, now_kept = [], [], [], []
        for slot in rng.permutation(unfinished)[: rng.integers(1, 4)]:
            start, first_place = positions[slot], 21 * len(sequences)
            right = range(LENGTH)[start : start + 1 + rng.choice([0, 1, 2, 5, 17])]
            rows = [*right, *rng.integers(LENGTH, size=rng.integers(4))]
            sequences.append((rows, slot if start else -1, [slot] * len(rows)))
            right_rows += enumerate(right, len(places))
            places += [-1, *range(first_place, first_place + len(rows) - 1)]
            now_kept += [(slot, first_place, len(right) - 1)] * (len(right) > 1)
            positions[slot] = right.stop
        actual = run(harness, *sequences, draft_places=places, kept_drafts=np.reshape(kept, (-1, 3)))
        own, theirs = np.transpose(right_rows)
        np.testing.assert_allclose(actual[own], expected[theirs], atol=0 if isa in ISAS else 1e-4, rtol=0)
        kept = now_kept


@every_isa
@pytest.mark.parametrize("size", range(1, 10))
def test_a_step_may_end_with_any_number_of_tokens_pending(isa, size):
    harness = quantised_delta_rule(isa, 2)
    chunks = [range(LENGTH)[start : start + size] for start in range(0, LENGTH, size)]
    parts = [
        run(harness, (rows, step % 2 if step else -1, [1 - step % 2] * len(rows))) for step, rows in enumerate(chunks)
    ]
    assert (np.vstack(parts) == run_whole(harness)).all()


@pytest.mark.parametrize("num_taps", range(2, 9))
def test_a_convolution_takes_any_number_of_taps(num_taps):
    expected = run_whole(convolution("cpu", 1, num_taps))
    np.testing.assert_allclose(run_whole(convolution(ISAS[-1], 2, num_taps)), expected, atol=1e-4, rtol=0)


def as_drawn(layer):
    pass


def never_forgets(layer):
    layer.log_rates[:] = -12


def forgets_at_once(layer):
    layer.log_rates[:] = 3


def writes_faintly_after_the_start(layer):
    never_forgets(layer)
    layer.strengths[100:] -= 12


def only_reads_after_the_start(layer):
    layer.log_rates[:] = -30
    layer.strengths[100:] -= 17


def has_keys_that_are_nearly_one_channel(layer):
    never_forgets(layer)
    layer.taps[:] = abs(layer.taps)
    layer.keys[:, :: layer.key_size] = 300


def has_values_that_grow_and_shrink(layer):
    layer.values *= np.float32([1e-2, 1e4, 1, 1e3]).repeat(len(layer.values) // 4)[:, None]
    layer.values[:, ::7] = 0


@pytest.mark.parametrize(
    ("change", "quantised_tolerance"),
    [
        (as_drawn, 2e-4),
        (forgets_at_once, 1e-4),
        (has_values_that_grow_and_shrink, 1e-3),
        (never_forgets, 1.5e-3),
        (only_reads_after_the_start, 1.5e-3),
        # These two are the worst for 16 bits: what is written is about as small as a column's step.
        (writes_faintly_after_the_start, 8e-3),
        (has_keys_that_are_nearly_one_channel, 1.5e-2),
    ],
)
def test_the_delta_rule_stays_accurate_over_a_long_sequence(change, quantised_tolerance):
    layer = DeltaLayer(4096, 128, 128)
    change(layer)
    expected = layer.in_float64()
    for kv_format, tolerance in [("f32", 1e-5), ("f16", 1e-5), ("q8", quantised_tolerance)]:
        error = run_whole(layer.harness(ISAS[-1], 2, kv_format)) - expected
        # By stretches of 256 tokens, so that an error that grows cannot hide in the mean.
        relative = np.linalg.norm(error.reshape(16, -1), axis=1) / np.linalg.norm(expected.reshape(16, -1), axis=1)
        assert relative.max() < tolerance


@pytest.mark.parametrize("sizes", [(96, 32), (32, 160), (1024, 32)])
@pytest.mark.parametrize(("kv_format", "tolerance"), [("f16", 1e-5), ("q8r", 1e-3)])
def test_the_delta_rule_takes_heads_of_any_size(sizes, kv_format, tolerance):
    layer = DeltaLayer(LENGTH, *sizes)
    expected = layer.in_float64()
    error = run_whole(layer.harness(ISAS[-1], 2, kv_format)) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


def test_codes_do_not_overflow_when_every_token_writes_the_same():
    layer = DeltaLayer()
    never_forgets(layer)
    layer.taps[:] = 1
    layer.queries[:] = layer.keys[:] = np.arange(64) % 32 == 5
    layer.values[:] = layer.values[0]
    layer.strengths[:] = -4
    actual = run_whole(layer.harness(ISAS[-1], 2, "q8"))
    np.testing.assert_allclose(actual, layer.in_float64(), atol=1e-3, rtol=1e-3)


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


@pytest.mark.parametrize("checker", ["native", "python"])
@pytest.mark.parametrize(
    "fields",
    [
        {"draft_places": [-1, DRAFT_PLACES]},
        {"draft_places": [-2, 0]},
        {"draft_places": [0, -1]},
        {"draft_places": [0]},
        {"kept_drafts": [(8, 0, 1)]},
        {"kept_drafts": [(-1, 0, 1)]},
        {"kept_drafts": [(0, -1, 2)]},
        {"kept_drafts": [(0, 0, 0)]},
        {"kept_drafts": [(0, DRAFT_PLACES - 1, 2)]},
        {"kept_drafts": [(0, 2**31 - 1, 2**31 - 1)]},
        {"kept_drafts": [(0, 0, 1), (0, 1, 1)]},
        {"kept_drafts": [(0, 0)]},
    ],
    ids=str,
)
def test_bad_drafts_are_refused(checker, fields):
    arrays = {name: ints(values) for name, values in fields.items()}
    inputs = step_inputs([(range(2), 0, [0])], past_state_slots=ints([-1]), state_slots=ints([0, 0]), **arrays)
    model, cache = SimpleNamespace(vocab_size=9, max_positions=9), CacheConfig(num_blocks=1, num_state_slots=8)
    checks = {
        "native": convolution(ISAS[-1], 2).backend.forward,
        "python": lambda inputs: check_bounds(inputs, model, cache, None),
    }
    checks[checker](
        replace(inputs, draft_places=ints([-1, DRAFT_PLACES - 1]), kept_drafts=ints([(7, 0, DRAFT_PLACES)]))
    )
    with pytest.raises(ValueError, match=r"draft|state slot"):
        checks[checker](inputs)


@every_isa
@pytest.mark.parametrize("kv_format", ["f16", "q8r"])
@pytest.mark.parametrize("part", ["queries", "keys", "values"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_delta_rule_does_not_hide_what_is_not_finite(isa, kv_format, part, bad):
    layer = DeltaLayer()
    layer.taps[:] = abs(layer.taps)
    getattr(layer, part)[20, 0] = bad
    result = run_whole(layer.harness(isa, 2, kv_format))
    assert np.isfinite(result[:20]).all()
    assert not np.isfinite(result[20]).all()
