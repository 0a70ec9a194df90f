import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, declare, every_isa, every_isa_and_device, normal
from tests.support import step_inputs
from treadle import CacheConfig
from treadle.ops import AttentionSpec, Rope

NUM_BLOCKS = 128
# Two units in the last place of a float16 near 4, the largest value here.
F16_TOLERANCE = 2**-8
# Rounding to bytes moves each of a query, a key and a value by 0.6% of its length, and the weights by about 1%.
BYTES_TOLERANCE = 0.02
# So many for each KV head, and so large, that AMX takes even a task of a few rows.
HEADS_FOR_AMX = (12, 128)


def make_spec(heads, kv_heads, size, rotated, window=None, has_sinks=False, hides_first=False):
    rope = Rope(tuple((0.7 ** np.arange(rotated // 2, dtype=np.float32)).tolist()), 1.1) if rotated else None
    sinks = declare(sinks_of(heads)) if has_sinks else None
    return AttentionSpec(heads, kv_heads, size, size**-0.5, rope, window, sinks=sinks, hides_first=hides_first)


def sinks_of(heads):
    return 3 * normal(heads)


def make_backend(isa, spec, qkv, kv_format, **options):
    sinks = {spec.sinks: sinks_of(spec.heads)} if spec.sinks else {}
    backend = Harness(isa, qkv, lambda ops, rows: ops.attention(rows, spec), sinks, specs=[spec], **options).backend
    backend.allocate_cache(CacheConfig(kv_format=kv_format, num_blocks=NUM_BLOCKS, num_window_blocks=NUM_BLOCKS))
    return backend


def random_qkv(spec, length):
    return normal(length, (spec.heads + 2 * spec.kv_heads) * spec.head_size)


def plain_attention(spec, qkv, kv_format):
    weights, values = weights_and_values(spec, qkv, kv_format)
    return (weights @ values).transpose(1, 0, 2).reshape(len(qkv), -1)


def weights_and_values(spec, qkv, kv_format):
    vectors = qkv.reshape(len(qkv), -1, spec.head_size).copy()
    if spec.rope:
        half, turned = len(spec.rope.frequencies), spec.heads + spec.kv_heads
        angles = (np.arange(len(qkv), dtype=np.float32)[:, None, None] * np.float32(spec.rope.frequencies)).astype(
            float
        )
        cos, sin = (np.float32(turn(angles)) * np.float32(spec.rope.magnitude) for turn in (np.cos, np.sin))
        low, high = vectors[:, :turned, :half].copy(), vectors[:, :turned, half : 2 * half].copy()
        vectors[:, :turned, : 2 * half] = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=2)
    queries, cached = np.split(vectors, [spec.heads], axis=1)
    if kv_format == "f16":
        cached = np.clip(cached, -65504, 65504).astype(np.float16)
    keys, values = (np.repeat(each, spec.heads // spec.kv_heads, 1) for each in np.split(cached.astype(float), 2, 1))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * spec.scale
    length = len(qkv)
    scores = np.where(np.tri(length) > np.tri(length, k=-(spec.window or length)), scores, -np.inf)
    if spec.hides_first:
        scores[:, 1:, 0] = -np.inf
    top = scores.max(axis=2, keepdims=True)
    weights = np.exp(scores - top)
    totals = weights.sum(axis=2, keepdims=True) + (
        np.exp(sinks_of(spec.heads)[:, None, None] - top) if spec.sinks else 0
    )
    return weights / totals, values.transpose(1, 0, 2)


def in_chunks(backend, ends, blocks):
    starts = [0, *ends[:-1]]
    return np.vstack(
        [backend.forward(step_inputs([(range(a, b), a, blocks)])) for a, b in zip(starts, ends, strict=True)]
    )


every_shape = pytest.mark.parametrize(
    ("shape", "length"),
    [
        ((1, 1, 2, 2), 1),
        ((6, 2, 20, 12), 531),
        ((7, 1, 80, 0), 270),
        ((3, 1, 64, 64), 40),
        ((2, 2, 128, 128), 40),
        ((2, 1, 16, 8, 1), 40),
        ((4, 2, 20, 20, 45, True), 531),
        ((1, 1, 16, 0, 300), 800),
        ((4, 2, 32, 8, None, False, True), 270),
    ],
)


@every_isa_and_device
@pytest.mark.parametrize("kv_format", ["f32", "f16"])
@every_shape
def test_attention_matches_numpy(isa, kv_format, shape, length):
    spec = make_spec(*shape)
    qkv = random_qkv(spec, length)
    blocks = np.random.default_rng(0).permutation(NUM_BLOCKS)
    result = in_chunks(make_backend(isa, spec, qkv, kv_format), [length], blocks)
    # With torch's own sines a key may round to the next float16, and Triton multiplies in float16.
    tolerance = 1e-5 if isa in ISAS or kv_format == "f32" else F16_TOLERANCE
    np.testing.assert_allclose(result, plain_attention(spec, qkv, kv_format), atol=tolerance)


def worst_relative_error(found, expected):
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def with_huge_channels(spec, qkv):
    """Three channels of every key are a hundred times the rest, as a bias makes them in Qwen2.5."""
    heads = qkv.reshape(len(qkv), -1, spec.head_size).copy()
    heads[:, spec.heads : spec.heads + spec.kv_heads, -3:] += [300, -200, 100]
    return heads.reshape(qkv.shape)


@every_isa
@pytest.mark.parametrize("kv_format", ["q8", "q8r"])
@every_shape
def test_integer_attention_is_within_its_rounding_of_numpy(isa, kv_format, shape, length):
    spec = make_spec(*shape)
    qkv = random_qkv(spec, length)
    result = in_chunks(make_backend(isa, spec, qkv, kv_format), [length], np.random.default_rng(0).permutation(128))
    expected = plain_attention(spec, qkv, "f32")
    assert np.linalg.norm(result - expected) < BYTES_TOLERANCE * np.linalg.norm(expected)
    assert worst_relative_error(result, expected) < 5 * BYTES_TOLERANCE


@every_isa
@pytest.mark.parametrize("size", [64, 80, 128])
def test_huge_channels_in_the_keys_ruin_plain_bytes_but_not_those_with_residuals(isa, size):
    spec = make_spec(4, 2, size, 16)
    qkv = with_huge_channels(spec, random_qkv(spec, 400))
    expected = plain_attention(spec, qkv, "f32")
    errors = {
        kv_format: np.linalg.norm(in_chunks(make_backend(isa, spec, qkv, kv_format), [400], range(25)) - expected)
        / np.linalg.norm(expected)
        for kv_format in ("q8", "q8r")
    }
    assert errors["q8r"] < BYTES_TOLERANCE < 5 * BYTES_TOLERANCE < errors["q8"]


@every_isa
@pytest.mark.parametrize("factor", [0, 1e-6, 1e12])
def test_integer_attention_takes_values_from_zero_to_huge(isa, factor):
    spec = make_spec(2, 1, 32, 0)
    qkv = random_qkv(spec, 300)
    qkv[:, -32:] *= factor
    qkv[::3, -32:] = 0
    expected = plain_attention(spec, qkv, "f32")
    result = in_chunks(make_backend(isa, spec, qkv, "q8r"), [300], range(19))
    assert np.linalg.norm(result - expected) <= BYTES_TOLERANCE * np.linalg.norm(expected)


@every_isa
@pytest.mark.parametrize("gap", [4.0, 5.1, 6.2, 6.3, 7.0, 9.0, 1e4])
def test_many_small_weights_that_are_alike_keep_their_share(isa, gap):
    spec = make_spec(1, 1, 16, 0)
    # The first key scores `gap` above all the others, and every value is the same.
    qkv = np.zeros((256, 48), np.float32)
    qkv[:, 0], qkv[0, 16], qkv[:, 32:] = 4, gap, normal(16)
    result = in_chunks(make_backend(isa, spec, qkv, "q8r"), [256], range(16))
    # The dither has 16 levels, so each of 255 weights is off by up to 1/32 of the 254 steps.
    assert worst_relative_error(result, qkv[:, 32:]) < 0.04


@every_isa
@pytest.mark.parametrize("column", [0, 32, 64], ids=["query", "key", "value"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_integer_attention_does_not_hide_what_is_not_finite(isa, column, bad):
    spec = make_spec(1, 1, 32, 0)
    qkv = random_qkv(spec, 20)
    qkv[19, column] = bad
    result = in_chunks(make_backend(isa, spec, qkv, "q8r"), [20], range(2))
    assert np.isfinite(result[:19]).all()
    assert not np.isfinite(result[19]).any()


@pytest.mark.parametrize("kv_format", ["f16", "q8", "q8r"])
def test_a_copied_block_serves_as_its_source_does(kv_format):
    spec = make_spec(4, 2, 32, 16)
    backend = make_backend(ISAS[-1], spec, with_huge_channels(spec, random_qkv(spec, 40)), kv_format)
    expected = in_chunks(backend, [40], [0, 1, 2])[32:]
    backend.copy_blocks([(0, 37), (1, 18)], windowed=False)
    np.testing.assert_array_equal(backend.forward(step_inputs([(range(32, 40), 32, [37, 18, 5])])), expected)


@every_isa
def test_huge_scores_and_values_stay_finite_in_f16(isa):
    spec = make_spec(2, 1, 16, 0)
    qkv = random_qkv(spec, 300) * 1e5
    result = in_chunks(make_backend(isa, spec, qkv, "f16"), [300], range(19))
    np.testing.assert_allclose(result, plain_attention(spec, qkv, "f16"), rtol=1e-6)


@every_isa
@pytest.mark.parametrize("kv_format", ["f16", "q8", "q8r"])
@pytest.mark.parametrize(("heads", "size"), [(3, 24), HEADS_FOR_AMX])
def test_nan_left_in_a_block_or_in_a_later_token_is_never_read(isa, kv_format, heads, size):
    spec = make_spec(heads, 1, size, 24)
    qkv = np.vstack([random_qkv(spec, 21), np.full((1, (heads + 2) * size), np.nan, np.float32)])
    backend = make_backend(isa, spec, qkv, kv_format)
    clean = in_chunks(backend, [21], [0, 1])
    backend.forward(step_inputs([([21] * 32, 0, [0, 1])]))
    np.testing.assert_array_equal(in_chunks(backend, [5, 6, 22], [0, 1])[:21], clean)


@pytest.mark.parametrize("window", [None, 3, 16, 100, 257])
# AMX takes the heads of 128 and more.
@pytest.mark.parametrize(("kv_format", "size"), [("f16", 40), ("q8", 40), ("q8r", 40), ("q8r", 128), ("q8", 256)])
def test_any_chunks_threads_and_isa_give_the_same_bits(window, kv_format, size):
    spec = make_spec(6, 2, size, 40, window, has_sinks=window == 100)
    # The rows differ in size, so that q8r refines some scores of a tile and leaves others.
    qkv = random_qkv(spec, 560) * np.exp(normal(560, 1))
    expected = in_chunks(make_backend("portable", spec, qkv, kv_format, num_threads=1), [560], range(35))
    for isa in ISAS:
        backend = make_backend(isa, spec, qkv, kv_format, num_threads=3)
        ends = [1, 18, 250, 255, 256, 257, 260, 510, 515, 516, 559, 560]
        np.testing.assert_array_equal(in_chunks(backend, ends, range(100, 30, -2)), expected)


@every_isa
@pytest.mark.parametrize("window", [None, 290])
@pytest.mark.parametrize(("kv_format", "group", "size"), [("f16", 2, 16), ("q8r", *HEADS_FOR_AMX)])
def test_sequences_that_share_a_prefix_get_what_each_gets_alone(isa, window, kv_format, group, size):
    spec = make_spec(2 * group, 2, size, 16, window)
    backend = make_backend(isa, spec, random_qkv(spec, 600), kv_format)
    prefix = list(range(33))
    in_chunks(backend, [33 * 16], prefix)
    chunks = [(range(560 + index, 561 + index + index % 3), 33 * 16, [*prefix, 40 + index]) for index in range(20)]
    alone = [backend.forward(step_inputs([chunk])) for chunk in chunks]
    np.testing.assert_array_equal(backend.forward(step_inputs(chunks)), np.vstack(alone))


@every_isa
@pytest.mark.parametrize(("kv_format", "rtol"), [("f16", 0), ("q8", BYTES_TOLERANCE), ("q8r", BYTES_TOLERANCE)])
def test_eviction_scores_are_the_attention_received_and_the_same_in_any_chunks(isa, kv_format, rtol):
    spec = make_spec(6, 2, 20, 12)
    scores = []
    qkv = random_qkv(spec, 531)
    for ends in ([531], [3, 250, 257, 258, 520, 523, 531]):
        backend, total = make_backend(isa, spec, qkv, kv_format, num_threads=len(ends)), np.zeros(531, np.int64)
        for start, end in zip([0, *ends], ends, strict=False):
            backend.forward(
                step_inputs([([7, 8], 0, [99]), (range(start, end), start, range(34))], tally_attention=True)
            )
            total[:end] += backend.attention_received()[2:]
        scores.append(total)
    np.testing.assert_array_equal(*scores)
    # Each of the 3,186 weights in a sum is rounded by up to half a unit.
    received = weights_and_values(spec, qkv, kv_format)[0].sum((0, 1))
    np.testing.assert_allclose(scores[0] / 2**21, received, rtol=rtol, atol=1e-4)


def test_a_short_chunk_is_cut_finer_for_more_threads_and_keeps_its_bits():
    spec = make_spec(8, 2, 16, 16)
    qkv = random_qkv(spec, 364)
    few, many = (make_backend(ISAS[-1], spec, qkv, "f16", num_threads=count) for count in (1, 8))
    np.testing.assert_array_equal(*(in_chunks(backend, [300, 364], range(23)) for backend in (few, many)))
    assert few._plan.profile().fewest_items["attention"] <= 8
    assert many._plan.profile().fewest_items["attention"] == 32
