"""The formats of AWQ, GPTQ and compressed-tensors hold (code - zero point) * scale exactly, in any order of inputs."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, every_isa, normal
from tests.backends.test_matmul import rounded_to_bytes
from treadle.backends.cpu import _native
from treadle.ops import Linear
from treadle.weights import Source, Weight

every_size = pytest.mark.parametrize("block_size", [32, 64, 128])


def random_matrix(block_size, rows, inputs, scale_type=np.float16):
    """The stored blocks, and the weights that they mean."""
    generator = np.random.default_rng([block_size, rows, inputs])
    shape = (rows, inputs // block_size, 1)
    # Some are subnormal as f16.
    scales = (generator.normal(0, 0.02, shape) * generator.choice([1, 1e-4], shape)).astype(scale_type)
    scales = scales.astype(np.float32)
    zero_points = generator.integers(17, size=shape, dtype=np.uint8)
    codes = generator.integers(16, size=(*shape[:2], block_size), dtype=np.uint8)
    blocks = np.concatenate([scales.view(np.uint8), zero_points, codes[..., ::2] | codes[..., 1::2] << 4], axis=2)
    weights = (codes.astype(np.float32) - zero_points) * scales
    return blocks.reshape(rows, -1), weights.reshape(rows, inputs)


def product_with(isa, block_size, rows, blocks, skipped=(0, 0), order=None, num_threads=2):
    weight = Weight((Source("stored", (len(blocks),)),), rows.shape[1], skipped_inputs=skipped)
    harness = Harness(
        isa,
        rows,
        lambda ops, x: ops.linear(x, Linear(weight)),
        {weight: None},
        stored={"stored": f"int4_{block_size}"},
        num_threads=num_threads,
    )
    (matrix,) = harness.backend.weights.matrices[weight]
    device = _native.Device(isa, num_threads)
    matrix.repack(device, 0, blocks, True)
    if order is not None:
        matrix.set_input_order(order)
    return harness, matrix.unpack(device)


def assert_product_matches(harness, rows, weights):
    inputs, doubts = rounded_to_bytes(rows, 32, power_of_two=True)
    bound = 32 * 2.0**-24 * np.abs(inputs).sum(axis=1, keepdims=True) * np.abs(weights).mean(axis=1)
    assert (np.abs(harness.run() - inputs @ weights.T) <= bound + doubts @ np.abs(weights.T)).all()


@every_isa
@every_size
@pytest.mark.parametrize("scale_type", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("skipped", [(0, 0), (96, 32), (480, 256)], ids=str)
def test_values_are_kept_and_the_product_matches_numpy(isa, block_size, scale_type, skipped):
    blocks, weights = random_matrix(block_size, 45, 896, scale_type)
    rows, expected = normal(7, 896 - sum(skipped)), weights[:, skipped[0] : 896 - skipped[1]]
    harness, found = product_with(isa, block_size, rows, blocks, skipped)
    np.testing.assert_array_equal(found, expected)
    assert_product_matches(harness, rows, expected)


@every_size
def test_columns_meet_the_inputs_of_their_order_with_the_same_bits_everywhere(block_size):
    (blocks, weights), rows = random_matrix(block_size, 70, 384), normal(70, 384)
    order = np.random.default_rng(0).permutation(384).astype(np.int32)
    harness, found = product_with("portable", block_size, rows, blocks, order=order, num_threads=1)
    np.testing.assert_array_equal(found[:, order], weights)
    assert_product_matches(harness, rows[:, order], weights)
    expected = harness.run()
    for isa in ISAS:
        harness, _ = product_with(isa, block_size, rows, blocks, order=order, num_threads=3)
        for picks in ([5], [69, 3], range(70)):
            np.testing.assert_array_equal(harness.run(picks), expected[list(picks)])


@pytest.mark.parametrize(
    ("name", "order"), [("int4_32", [0] * 32), ("int4_32", range(1, 33)), ("int4_32", range(31)), ("q4_0", range(32))]
)
def test_an_order_has_each_input_once(name, order):
    matrix = _native.Matrix(_native.Arena(1 << 16), _native.Format[name], 2, 32, False)
    with pytest.raises(ValueError, match="order does not fit"):
        matrix.set_input_order(np.array(order, np.int32))


@every_size
def test_memory_is_near_the_size_on_disk(block_size):
    # A checkpoint has an f16 scale and four bits of zero point for each block.
    on_disk = 2048 * 2048 * (4 + 20 / block_size) / 8
    assert _native.Matrix.bytes_for(_native.Format[f"int4_{block_size}"], 2048, 2048, False) <= 1.04 * on_disk
