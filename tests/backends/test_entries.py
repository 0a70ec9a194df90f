"""The bytes of blocks and states, on their way out of a rank's memory and back."""

import numpy as np
import pytest

from treadle.backends.cpu import _native

BLOCK_SIZE, NUM_ENTRIES = 48, 11


def memory_of(kv_format):
    caches = [_native.Cache(kv_format, NUM_ENTRIES * BLOCK_SIZE, heads, size) for heads, size in [(3, 24), (1, 64)]]
    return _native.Memory(caches, [_native.State(NUM_ENTRIES, 37, False)], BLOCK_SIZE), caches


@pytest.mark.parametrize("kv_format", _native.CacheFormat)
def test_entries_do_not_overlap_and_have_all_that_a_copy_of_a_block_has(kv_format):
    (memory, caches), device = memory_of(kv_format), _native.Device("portable", 2)
    rng = np.random.default_rng(0)
    entries = rng.permutation(NUM_ENTRIES).tolist()
    # A rank is given its columns of wider rows.
    rows = rng.integers(256, size=(NUM_ENTRIES, memory.entry_bytes + 5), dtype=np.uint8)[:, 5:]
    memory.write_entries(device, entries, rows)
    for cache in caches:
        cache.copy(entries[0] * BLOCK_SIZE, entries[1] * BLOCK_SIZE, BLOCK_SIZE)
    expected, read = rows.copy(), np.zeros(rows.shape, np.uint8)
    expected[1, : -37 * 4] = rows[0, : -37 * 4]
    memory.read_entries(device, entries, read)
    assert (read == expected).all()


@pytest.mark.parametrize("method", ["read_entries", "write_entries"])
def test_entries_and_rows_that_do_not_fit_are_refused(method):
    (memory, caches), device = memory_of(_native.CacheFormat.q8r), _native.Device("portable", 1)
    row = np.zeros((1, memory.entry_bytes), np.uint8)
    for entries, rows in [([-1], row), ([NUM_ENTRIES], row), ([0, 1], row), ([0], row[:, 1:]), ([0], row[:, ::-1])]:
        with pytest.raises(ValueError, match=r"negative|outside|do not fit|lie together"):
            getattr(memory, method)(device, entries, rows)
    with pytest.raises(ValueError, match="whole tiles"):
        getattr(_native.Memory(caches, [], 0), method)(device, [0], row)
    with pytest.raises(ValueError, match="outside the states"):
        getattr(_native.Memory([], [_native.State(2, 1, False)], 16), method)(device, [2], row[:, :4])
