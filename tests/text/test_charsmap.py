import numpy as np
import pytest
from tokenizers import normalizers

from treadle.text.charsmap import is_sound_charsmap


def table(start=0, root_base=128, node_base=1, num_units=256):
    """It replaces "a" with whatever is at `start` of its replacements."""
    units = np.zeros(256, "<u4")
    node = 128 ^ ord("a")
    units[0] = root_base << 10
    units[node] = (node ^ node_base) << 10 | 1 << 8 | ord("a")
    units[1] = 1 << 31 | start
    trie = units[:num_units].tobytes()
    return len(trie).to_bytes(4, "little") + trie + "é\0z\0".encode()


@pytest.mark.parametrize(("start", "expected"), [(0, "éb"), (3, "zb"), (5, "b")])
def test_a_sound_table_is_one_that_the_library_can_follow(start, expected):
    assert is_sound_charsmap(table(start))
    assert normalizers.Precompiled(table(start)).normalize_str("ab") == expected


@pytest.mark.parametrize(
    "damage", [{"start": 6}, {"start": 1}, {"root_base": 256}, {"node_base": 256}, {"num_units": 200}, {"num_units": 0}]
)
def test_a_table_that_would_make_the_library_panic_is_not_sound(damage):
    assert not is_sound_charsmap(table(**damage))
    with pytest.raises(BaseException, match=r"out of bounds|char boundary"):
        normalizers.Precompiled(table(**damage)).normalize_str("ab")
