from itertools import cycle

import ml_dtypes
import numpy as np
import pytest

from tests.backends.harness import FORMATS, ISAS, ROTATED_FORMATS, Harness, declare, every_isa, normal
from treadle.executor.parameters import to_numpy
from treadle.ops import Linear, Norm

every_format = pytest.mark.parametrize("weight_format", FORMATS)
# Of a row of weights, relative to its length.
WORST_ERRORS = {"q8": 0.01, "q6": 0.04, "q5": 0.06, "q4": 0.12}
ACTIVATIONS = {
    "none": lambda x: x,
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def product(isa, rows, matrix, weight_format, bias=None, activation="none", gated=False, **options):
    linear = Linear(declare(matrix, gated=gated), None if bias is None else declare(bias, gated=gated))
    weights = {linear.weight: matrix} | ({} if bias is None else {linear.bias: bias})

    def body(ops, x):
        return (ops.gated_linear if gated else ops.linear)(x, linear, activation)

    harness = Harness(isa, rows, body, weights, weight_format, **options)
    return harness, harness.backend.weights.read(linear.weight, 0, len(matrix))


def rotation(width):
    """The matrix that rotates a padded row: Hadamard's, with signs, over pieces of up to 256 values."""
    state, signs = 1, []
    for _ in range(256):
        state = (state * 1664525 + 1013904223) % 2**32
        signs.append(-1 if state >> 31 else 1)
    matrix, first = np.zeros((width, width)), 0
    while first < width:
        piece = np.ones((1, 1))
        while 2 * len(piece) <= min(256, width - first):
            piece = np.kron([[1, 1], [1, -1]], piece) / np.sqrt(2)
        matrix[first : first + len(piece), first : first + len(piece)] = (piece * signs[: len(piece)]).T
        first += len(piece)
    return matrix


def rounded_to_bytes(rows, group_size, power_of_two=False):
    """Also returns how far each value could be from the kernel's, which may have taken a near tie the other way."""
    groups = np.pad(rows.astype(float), [(0, 0), (0, -rows.shape[1] % group_size)]).reshape(len(rows), -1, group_size)
    scales = np.maximum(np.abs(groups).max(axis=2, keepdims=True), 1e-30) / 127
    scales = 2 ** np.ceil(np.log2(scales)) if power_of_two else scales
    doubts = scales * (np.abs(groups / scales % 1 - 0.5) < 1e-4)
    return (each.reshape(len(rows), -1)[:, : rows.shape[1]] for each in (np.rint(groups / scales) * scales, doubts))


def assert_is_product(result, rows, weights, weight_format):
    doubts = np.zeros(rows.shape)
    if weight_format in ROTATED_FORMATS:
        turn = rotation(rows.shape[1])
        rows, doubts = rounded_to_bytes(rows @ turn, 256)
        weights = weights @ turn
    elif weight_format == "bf16":
        rows = rows.astype(ml_dtypes.bfloat16)
    inputs = rows.astype(np.float64)
    # Each addition rounds by at most 2**-24 of the terms' total size; the errors add like a random walk.
    bound = (4 + np.sqrt(rows.shape[1])) * 2.0**-24 * (np.abs(inputs) @ np.abs(weights.T))
    assert (np.abs(result - inputs @ weights.T) <= bound + doubts @ np.abs(weights.T)).all()


@every_isa
@every_format
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (3, 17, 33), (7, 130, 95), (131, 300, 64), (19, 40, 736)]
)
def test_product_matches_numpy(isa, weight_format, rows, outputs, inputs):
    if weight_format in ROTATED_FORMATS:
        # Rotated weights have errors in their padding too, which cannot be read back.
        inputs += -inputs % 32
    x = normal(rows, inputs)
    harness, weights = product(isa, x, normal(outputs, inputs, seed=1), weight_format)
    assert_is_product(harness.run(), x, weights, weight_format)


@every_isa
@every_format
def test_extreme_values_neither_saturate_nor_leak(isa, weight_format):
    signs = np.sign(normal(2, 96))
    x = np.float32([np.ones(96), -np.ones(96), signs[0], np.zeros(96), 1e18 * signs[1], 1e-18 * signs[1]])
    x = np.vstack([x, np.full((2, 96), [[np.nan], [np.inf]], np.float32)])
    matrix = np.float32([np.ones(96), -np.ones(96), signs[0], np.zeros(96), 6e4 * signs[1], 1e-4 * signs[0]])
    harness, weights = product(isa, x, matrix, weight_format)
    result = harness.run()
    assert_is_product(result[:6], x[:6], weights, weight_format)
    assert not np.isfinite(result[6:]).any()
    errors = np.linalg.norm(weights[:5] - matrix[:5], axis=1)
    assert (errors <= WORST_ERRORS.get(weight_format, 2**-8) * np.linalg.norm(matrix[:5], axis=1)).all()


@every_isa
@pytest.mark.parametrize("weight_format", ROTATED_FORMATS)
def test_the_largest_rotated_codes_saturate_no_integer_sum(isa, weight_format):
    # These are what the rotation will give. A run among zeros gets q4's outermost levels.
    rotated = np.float32([np.ones(256), np.sign(normal(256)), np.arange(256) < 16])
    x = np.float32(np.vstack([rotated, -rotated]) @ rotation(256).T)
    harness, weights = product(isa, x, x, weight_format)
    assert_is_product(harness.run(), x, weights, weight_format)


@every_isa
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_bias_activation_and_gate(isa, activation, gated):
    x, matrix, bias = normal(5, 19) * np.float32([[1e-3], [1], [1], [30], [1e4]]), normal(74, 19), normal(74)
    harness, _ = product(isa, x, matrix, "f32", bias, activation, gated)
    sums = x.astype(np.float64) @ matrix.T + bias
    expected = ACTIVATIONS[activation](sums[:, :37]) * sums[:, 37:] if gated else ACTIVATIONS[activation](sums)
    assert (np.abs(harness.run() - expected) <= 2e-6 * np.abs(expected).max(axis=1, keepdims=True)).all()


@every_format
@pytest.mark.parametrize("width", [20, 576, 600])
def test_a_row_has_the_same_bits_in_any_batch_on_any_isa_and_threads(weight_format, width):
    x, matrix = normal(150, width), normal(90, width)
    expected = product("portable", x, matrix, weight_format, activation="silu", num_threads=1)[0].run()
    for isa, num_threads in zip(ISAS, cycle([3, 2, 1, 5, 2, 4])):
        harness, _ = product(isa, x, matrix, weight_format, activation="silu", num_threads=num_threads)
        for picks in ([5], [9, 2], range(7), range(13), range(17), range(3, 70), range(150)):
            np.testing.assert_array_equal(harness.run(picks), expected[picks])


@every_isa
@pytest.mark.parametrize(
    ("weight_format", "dtype"), [("f32", np.float32), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16)]
)
def test_unquantised_weights_round_as_numpy_does_and_survive_whole(isa, weight_format, dtype):
    matrix = normal(37, 45) * np.float32(10) ** np.linspace(-9, 4, 45, dtype=np.float32)
    for source in (matrix, matrix.astype(dtype), np.asfortranarray(matrix.astype(dtype))):
        _, weights = product(isa, normal(1, 45), to_numpy("source", source), weight_format)
        np.testing.assert_array_equal(weights, matrix.astype(dtype).astype(np.float32))


@every_isa
@pytest.mark.parametrize(("weight_format", "error"), [("q8", 0.0075), ("q6", 0.03), ("q5", 0.042), ("q4", 0.072)])
@pytest.mark.parametrize("width", [45, 300, 960])
def test_a_rotation_keeps_huge_values_from_rounding_their_neighbours_away(isa, weight_format, error, width):
    x, matrix = normal(40, width), normal(64, width) ** 3
    # One scale for a block would round all the other inputs to zero.
    x[:, 7] = 300
    matrix[:, 7] = 0
    harness, weights = product(isa, x, matrix, weight_format)
    assert np.linalg.norm(weights - matrix) < error * np.linalg.norm(matrix)
    # Against the weights as they are kept, so this is the inputs' error alone.
    expected = x.astype(float) @ weights.T
    assert np.linalg.norm(harness.run() - expected) < 0.15 * np.linalg.norm(x[:, 8:] @ matrix[:, 8:].T)


@every_isa
@pytest.mark.parametrize("weight_format", ["q6", "q5", "q4"])
def test_inputs_are_multiplied_by_their_factors_and_weights_are_read_back_without_them(isa, weight_format):
    x, matrix = normal(9, 320), normal(40, 320, seed=1)
    factors = np.exp(normal(320)).astype(ml_dtypes.bfloat16).astype(np.float32)
    plain, plain_weights = product(isa, x * factors, matrix / factors, weight_format)

    scaled, _ = product(isa, x, matrix, weight_format)
    store = scaled.backend.weights
    weight = list(store.matrices)[-1]
    store.matrices[weight][0].set_input_factors(factors)
    store.write(weight, 0, matrix)
    np.testing.assert_array_equal(scaled.run(), plain.run())
    np.testing.assert_array_equal(store.read(weight, 0, 40), plain_weights * factors)


def test_a_matrix_observes_the_squares_of_its_inputs():
    x = normal(9, 45)
    harness, _ = product(ISAS[-1], x, normal(40, 45), "q4")
    (matrix,) = list(harness.backend.weights.matrices.values())[-1]
    harness.run()
    matrix.start_observing()
    harness.run([2])
    harness.run()
    squares, num_rows = matrix.finish_observing()
    assert num_rows == 10
    np.testing.assert_allclose(squares, np.square(x[[2, *range(9)]], dtype=float).sum(axis=0), rtol=1e-14)


@every_isa
@pytest.mark.parametrize(("weight_format", "levels"), [("q8_0", 128), ("q4_0", 8)])
def test_quantising_in_groups_beats_plain_rounding(isa, weight_format, levels):
    matrix = normal(50, 128) ** 3
    _, weights = product(isa, normal(1, 128), matrix, "f32", stored={"weight": weight_format})
    groups = matrix.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], 1) / -levels
    plain = np.clip(np.rint(groups / scales), -levels, levels - 1) * scales
    # The quantiser counts an error by the size of its weight.
    assert np.square((weights - matrix) * matrix).sum() < np.square((plain - groups) * groups).sum()


@pytest.mark.parametrize("num_threads", [1, 2, 11])
@pytest.mark.parametrize("outputs", [100, 700])
@pytest.mark.parametrize("operands", ["two", "one", "the same", "one kept"])
def test_a_norm_has_the_same_bits_in_place_and_if_the_next_product_makes_it(num_threads, outputs, operands):
    """A product of the norm's own width may be given the buffer of one of its operands."""
    x, matrix, weight = normal(70, 100), normal(outputs, 100), normal(100)
    norm, linear = Norm(declare(weight), 1e-5), Linear(declare(matrix))

    def run(is_plain):
        def body(ops, rows):
            first = ops.scale(rows, 3.0)
            second = {"one": None, "the same": first}.get(operands, rows)
            normed, total = ops.add_norm(first, second, norm)
            # These keep the norm's operands in their buffers, and the product away from it.
            for operand in (first, rows) if is_plain else ():
                ops.scale(operand, 1.0)
            projected = ops.take_columns(ops.linear(normed, linear), range(outputs - 100, outputs))
            result = ops.add(projected, ops.multiply(normed, total))
            return ops.add(result, first) if operands == "one kept" else result

        weights = {norm.weight: weight, linear.weight: matrix}
        return Harness(ISAS[-1], x, body, weights, "q8", num_threads=num_threads).run

    expected, fused = run(is_plain=True)(), run(is_plain=False)
    for picks in [*([row] for row in range(70)), range(4), range(9, 14), range(70)]:
        np.testing.assert_array_equal(fused(picks), expected[picks])


@every_isa
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [1, 31, 100])
def test_add_norm_matches_numpy(isa, centered, width):
    x = normal(5, width) * np.float32([[1], [0], [1e-12], [1e15], [3]]) + np.float32([[0], [0], [0], [0], [5]])
    weight, bias = normal(width, seed=1), normal(width, seed=2)
    norm = Norm(declare(weight), 1e-5, declare(bias), centered)
    normed, total = (
        Harness(
            isa, x, lambda ops, rows, at=at: ops.add_norm(rows, rows, norm)[at], {norm.weight: weight, norm.bias: bias}
        ).run()
        for at in (0, 1)
    )
    np.testing.assert_array_equal(total, x + x)
    deviations = total.astype(np.float64) - (total.mean(axis=1, keepdims=True, dtype=np.float64) if centered else 0)
    expected = deviations / np.sqrt(np.square(deviations).mean(axis=1, keepdims=True) + 1e-5) * weight + bias
    np.testing.assert_allclose(normed, expected, atol=3e-6)
