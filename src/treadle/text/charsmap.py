"""Checks SentencePiece's table for normalising. The tokenizers library does not, and panics on a damaged one.

The table is the size of a trie in bytes, the trie, and the replacements in UTF-8. The trie is a double array of 32-bit
units. A node leads to a base, and its child for a byte is at the base XOR that byte. If a text ends at the node, the
unit at the base itself says where the replacement starts.
"""

import numpy as np

_UNIT_BYTES = 4
_IS_VALUE, _HAS_LONG_OFFSET, _HAS_VALUE = 1 << 31, 1 << 9, 1 << 8
_OFFSET_SHIFT = 10
_LONG_OFFSET_SHIFT = 8


def is_sound_charsmap(table: bytes) -> bool:
    """Whether every lookup stays within the trie, and ends at the start of a character."""
    trie_bytes = int.from_bytes(table[:_UNIT_BYTES], "little")
    if not 0 < trie_bytes <= len(table) - _UNIT_BYTES or trie_bytes % _UNIT_BYTES:
        return False
    units = np.frombuffer(table, "<u4", trie_bytes // _UNIT_BYTES, offset=_UNIT_BYTES).astype(np.int64)
    # With a place for an empty replacement at the very end.
    replacements = np.frombuffer(table[_UNIT_BYTES + trie_bytes :] + b"\0", np.uint8)

    # The first unit is followed as the root, whatever it claims to be.
    places = np.union1d([0], np.flatnonzero((units & _IS_VALUE) == 0))
    nodes = units[places]
    offsets = (nodes >> _OFFSET_SHIFT) << np.where(nodes & _HAS_LONG_OFFSET, _LONG_OFFSET_SHIFT, 0)
    bases = places ^ offsets
    furthest_children = bases | 0xFF
    if (furthest_children >= len(units)).any():
        return False
    starts = units[bases[(nodes & _HAS_VALUE) != 0]] & ~_IS_VALUE
    continues_character = (replacements & 0xC0) == 0x80
    return bool((starts < len(replacements)).all() and not continues_character[starts].any())
