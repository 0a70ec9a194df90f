"""Weights that come quantised keep the values that the gguf library decodes."""

import gguf
import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, every_isa, normal
from tests.backends.test_matmul import rounded_to_bytes
from tests.checkpoint.gguf_files import random_blocks
from treadle.ops import Linear
from treadle.quant.formats import KEPT_AS
from treadle.values import QuantisedRows, to_floats
from treadle.weights import Source, Weight

# For each type, the bytes of a block that hold codes.
CODES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL"], slice(2, None)),
    **dict.fromkeys(["Q4_1", "Q5_1"], slice(4, None)),
    **dict.fromkeys(["Q4_K", "Q5_K"], slice(16, None)),
    "Q2_K": slice(16, 80),
    "Q3_K": slice(0, 96),
    "Q6_K": slice(0, 192),
    "IQ4_XS": slice(8, None),
    "MXFP4": slice(1, None),
}
TYPES = list(CODES)
WITH_MINIMUM = ["Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"]
# Their weights are multiplied as whole bytes, beside which the inputs keep their exact scale.
WITH_BYTES = ["Q8_0", "IQ4_NL", "IQ4_XS"]
every_type = pytest.mark.parametrize("type_name", TYPES)


def product_with(isa, type_name, rows, data, skipped=(0, 0), **options):
    weight = Weight((Source("stored", (len(data),)),), rows.shape[1], skipped_inputs=skipped)
    stored = {"stored": KEPT_AS[type_name]}
    harness = Harness(
        isa,
        rows,
        lambda ops, x: ops.linear(x, Linear(weight)),
        {weight: QuantisedRows(data, type_name)},
        stored=stored,
        **options,
    )
    return harness, harness.backend.weights.read(weight, 0, len(data))


@every_isa
@every_type
@pytest.mark.parametrize("skipped", [(0, 0), (96, 32), (480, 256)], ids=str)
def test_values_are_kept_and_the_product_matches_numpy(isa, type_name, skipped):
    data, rows = random_blocks(type_name, 45, 768), normal(7, 768 - sum(skipped))
    # Inputs that get the largest codes, also under a scale that is a power of two.
    rows[:2] = [[126.75], [-126.75]]
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])[:, skipped[0] : 768 - skipped[1]]
    harness, found = product_with(isa, type_name, rows, data, skipped)
    # With a minimum, the same value is reached by another rounding.
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=2**-23 * np.abs(expected).max() * (type_name in WITH_MINIMUM)
    )
    inputs, doubts = rounded_to_bytes(rows, 32, power_of_two=type_name not in WITH_BYTES)
    bound = 32 * 2.0**-24 * np.abs(inputs).sum(axis=1, keepdims=True) * np.abs(expected).mean(axis=1)
    assert (np.abs(harness.run() - inputs @ expected.T) <= bound + doubts @ np.abs(expected.T)).all()


@every_isa
@every_type
def test_the_largest_codes_saturate_no_integer_sum(isa, type_name):
    data, rows = random_blocks(type_name, 2, 256), np.full((2, 256), [[126.75], [-126.75]], np.float32)
    blocks = data.reshape(2, -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1])
    blocks[0, :, CODES[type_name]] = 0xFF
    blocks[1, :, CODES[type_name]] = 0x77 if type_name == "MXFP4" else 0x7F
    harness, weights = product_with(isa, type_name, rows, data)
    inputs, _ = rounded_to_bytes(rows, 32, power_of_two=type_name not in WITH_BYTES)
    np.testing.assert_allclose(harness.run(), inputs @ weights.T, atol=1e-5 * 127 * np.abs(weights).sum(axis=1).max())


@every_type
def test_any_batch_threads_and_isa_give_the_same_bits(type_name):
    data, rows = random_blocks(type_name, 70, 512), normal(70, 512)
    expected = product_with("portable", type_name, rows, data, num_threads=1)[0].run()
    for isa in ISAS:
        harness, _ = product_with(isa, type_name, rows, data, num_threads=3)
        for picks in ([5], [69, 3], range(7), range(70)):
            np.testing.assert_array_equal(harness.run(picks), expected[list(picks)])


@every_type
def test_memory_is_near_the_size_on_disk(type_name):
    data, rows = random_blocks(type_name, 64, 1024), normal(1, 1024)
    # Scales of six bits take a byte, and Q3_K has the most of those.
    table_bytes = 32 * 1024 * 4
    assert (
        product_with(ISAS[-1], type_name, rows, data)[0].backend.weights.num_bytes - table_bytes
        <= (1.04 if type_name == "Q3_K" else 1.03) * data.nbytes
    )


def test_a_quantised_vector_is_decoded_as_a_matrix_is():
    blocks = gguf.quantize(np.arange(64, dtype=np.float32), gguf.GGMLQuantizationType.Q8_0)
    vector, matrix = (to_floats(QuantisedRows(each, "Q8_0")) for each in (blocks, blocks[None]))
    assert vector.tolist() == matrix[0].tolist() == pytest.approx(range(64), abs=0.5)
