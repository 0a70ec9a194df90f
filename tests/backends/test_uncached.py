"""The ops of a model without a cache: attention within whole texts, pooling, and the activations of encoders."""

import math
from itertools import pairwise

import numpy as np
import pytest

from tests.backends.harness import ISAS, Harness, declare, every_isa, every_isa_and_device, normal
from tests.support import ints
from treadle import CacheConfig, ModelInputs
from treadle.ops import AttentionSpec, DistanceBias, Linear

# They end within a tile and at its end, and within the first span of 256 and beyond it.
LENGTHS = [1, 16, 37, 2, 300]
BUCKETS = (0, 1, 1, 2, 3, 4, 5, 5, 6)
# As in test_attention.py, for scores of the same spread.
BYTES_TOLERANCE = 0.02


def whole_texts(texts, **fields):
    offsets = ints(np.cumsum([0, *map(len, texts)]))
    rows = ints(np.concatenate(texts))
    return ModelInputs(
        input_ids=rows,
        position_ids=rows,
        past_kv_lengths=ints([0] * len(texts)),
        total_kv_lengths=np.diff(offsets),
        input_offsets=offsets,
        cu_seqlens=offsets,
        **{"logit_rows": ints(range(len(rows))), **fields},
    )


def texts_of(lengths):
    return [range(start, end) for start, end in pairwise(np.cumsum([0, *lengths]))]


def make_attention(isa, kv_format, heads, kv_heads, size, window, is_bidirectional, has_biases, num_threads=2):
    table = normal(max(BUCKETS) + 1, heads)
    bias = DistanceBias(declare(table, role="distances"), BUCKETS) if has_biases else None
    options = {"window": window, "is_cached": False, "is_bidirectional": is_bidirectional, "distance_bias": bias}
    spec = AttentionSpec(heads, kv_heads, size, size**-0.5, **options)
    qkv = normal(sum(LENGTHS), (heads + 2 * kv_heads) * size)
    weights = {bias.table: table} if bias else {}
    backend = Harness(isa, qkv, lambda ops, rows: ops.attention(rows, spec), weights, num_threads=num_threads).backend
    backend.allocate_cache(CacheConfig(kv_format=kv_format))
    return backend, np.vstack([plain_attention(spec, qkv[list(text)], table) for text in texts_of(LENGTHS)])


def plain_attention(spec, qkv, table):
    vectors = qkv.astype(float).reshape(len(qkv), -1, spec.head_size).transpose(1, 0, 2)
    queries, keys, values = np.split(vectors, [spec.heads, spec.heads + spec.kv_heads])
    keys, values = (np.repeat(each, spec.heads // spec.kv_heads, 0) for each in (keys, values))
    scores = queries @ keys.transpose(0, 2, 1) * spec.scale
    distance = np.arange(len(qkv))[None] - np.arange(len(qkv))[:, None]
    if spec.distance_bias:
        reach = len(BUCKETS) // 2
        scores += table[np.array(BUCKETS)[distance.clip(-reach, reach) + reach]].transpose(2, 0, 1)
    is_seen = (abs(distance) < (spec.window or len(qkv))) & (spec.is_bidirectional | (distance <= 0))
    weights = np.exp(scores) * is_seen
    return (weights / weights.sum(2, keepdims=True) @ values).transpose(1, 0, 2).reshape(len(qkv), -1)


every_kind = pytest.mark.parametrize(
    "kind",
    [
        (3, 3, 32, None, True, False),
        (2, 2, 20, None, True, True),
        (4, 2, 16, 21, True, True),
        (2, 1, 64, None, False, False),
        # Large enough for AMX.
        (4, 1, 128, 270, True, True),
    ],
)


@every_isa_and_device
@every_kind
def test_attention_matches_numpy(isa, kind):
    backend, expected = make_attention(isa, "f32", *kind)
    np.testing.assert_allclose(backend.forward(whole_texts(texts_of(LENGTHS))), expected, atol=1e-5)


@every_isa
@every_kind
def test_attention_in_integers_is_close(isa, kind):
    backend, expected = make_attention(isa, "q8r", *kind)
    errors = np.linalg.norm(backend.forward(whole_texts(texts_of(LENGTHS))) - expected, axis=1)
    assert np.sqrt(np.mean(np.square(errors / np.linalg.norm(expected, axis=1)))) < BYTES_TOLERANCE


@pytest.mark.parametrize("kv_format", ["f32", "q8r"])
@every_kind
def test_a_text_has_the_same_bits_alone_and_on_every_isa(kv_format, kind):
    texts = texts_of(LENGTHS)
    together = make_attention(ISAS[0], kv_format, *kind)[0].forward(whole_texts(texts))
    for isa in ISAS:
        backend, _ = make_attention(isa, kv_format, *kind, num_threads=3)
        # The longest comes first, so that the others find its keys and values in their tiles.
        for text in reversed(texts):
            np.testing.assert_array_equal(backend.forward(whole_texts([text])), together[list(text)])


def pooling_backend(isa, rows, mode):
    def head(ops, body_rows):
        ops.sample(ops.pool_rows(body_rows, mode))

    return Harness(isa, rows, lambda ops, embedded: embedded, head=head).backend


@every_isa_and_device
@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("first", lambda rows, positions: rows[0]),
        ("last", lambda rows, positions: rows[-1]),
        ("max", lambda rows, positions: rows.max(0)),
        ("mean", lambda rows, positions: rows.mean(0)),
        ("mean_sqrt_length", lambda rows, positions: rows.sum(0) / math.sqrt(len(rows))),
        ("weighted_mean", lambda rows, positions: np.average(rows, 0, positions + 1)),
    ],
)
def test_pooling_matches_numpy(isa, mode, pool):
    # More texts than the head takes at once.
    texts = texts_of([1 + number % 7 for number in range(70)])
    rows = normal(texts[-1].stop, 45)
    skipped = [len(text) // 3 for text in texts]
    pooled = [text[count:] for text, count in zip(texts, skipped, strict=True)]
    inputs = whole_texts(
        texts, logit_rows=ints([own[-1] for own in pooled]), pooled_starts=ints([own[0] for own in pooled])
    )
    expected = [pool(rows[list(own)], np.array(own) - text.start) for own, text in zip(pooled, texts, strict=True)]
    np.testing.assert_allclose(pooling_backend(isa, rows, mode).forward(inputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "which rows to pool"),
        ({"pooled_starts": ints([0])}, "needs a start"),
        ({"pooled_starts": ints([0, 2])}, "outside their sequence"),
        ({"pooled_starts": ints([0, 6])}, "outside their sequence"),
    ],
)
def test_rows_to_pool_are_checked(fields, message):
    backend = pooling_backend(ISAS[-1], normal(6, 8), "mean")
    with pytest.raises(ValueError, match=message):
        backend.forward(whole_texts(texts_of([3, 3]), logit_rows=ints([2, 5]), **fields))


def test_a_text_cannot_be_continued():
    backend, _ = make_attention(ISAS[-1], "f32", 1, 1, 16, None, True, False)
    inputs = whole_texts(texts_of([3]))
    inputs.past_kv_lengths = ints([2])
    with pytest.raises(ValueError, match="longer than its block table"):
        backend.forward(inputs)


@every_isa
def test_gelu_is_the_exact_one(isa):
    values = np.concatenate([np.linspace(-9, 9, 4000), [-1e30, 1e30, 0]]).astype(np.float32)[:, None]
    identity = np.ones((1, 1), np.float32)
    linear = Linear(declare(identity))
    result = Harness(isa, values, lambda ops, rows: ops.linear(rows, linear, "gelu"), {linear.weight: identity}).run()
    expected = [[value * math.erfc(-value / math.sqrt(2)) / 2] for value in values[:, 0].tolist()]
    np.testing.assert_allclose(result, expected, rtol=2**-23, atol=2e-7)
