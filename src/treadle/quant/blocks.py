"""Lays codes and scales out as the blocks that the native core repacks, so that they keep their values."""

import numpy as np
from numpy.typing import NDArray

from treadle.codes import FLOAT_CODES, ScaledCodes, pair_nibbles
from treadle.values import QuantisedRows
from treadle.weights import GROUP_SIZE

# By stored type, the inputs under one scale. The largest comes first.
INT4_TYPES = {"INT4_128": 128, "INT4_64": 64, "INT4_32": 32}


def input_order(rows: ScaledCodes) -> NDArray[np.int32] | None:
    """Under an activation order, the inputs sorted by their groups. That is the order of the columns in blocks."""
    return None if rows.groups is None else np.argsort(rows.groups, kind="stable").astype(np.int32)


def to_blocks(rows: ScaledCodes, stored_type: str | None) -> QuantisedRows | None:
    """None if blocks of this type cannot hold the codes. An INT4 type must be the one that their reader gave them."""
    if stored_type in INT4_TYPES:
        return QuantisedRows(_int4_blocks(rows, INT4_TYPES[stored_type]), stored_type, paired_nibbles=True)
    if stored_type == "Q8_0" and (blocks := _q8_0_blocks(rows)) is not None:
        return QuantisedRows(blocks, stored_type)
    return None


def _int4_blocks(rows: ScaledCodes, size: int) -> NDArray[np.uint8]:
    """A block is a float32 scale, a byte of zero point, and its codes."""
    order = input_order(rows)
    codes = rows.codes if order is None else pair_nibbles(rows.numbers().take(order, axis=1))
    groups = np.arange(0, rows.inputs, size) // rows.group_size
    if padding := len(groups) * size // 2 - codes.shape[1]:
        codes = np.pad(codes, [(0, 0), (0, padding)])
    blocks = np.empty((len(rows), len(groups)), [("scale", "<f4"), ("zero", "u1"), ("codes", "u1", size // 2)])
    blocks["scale"] = rows.scales[:, groups]
    blocks["zero"] = rows.zeros[:, groups]
    blocks["codes"] = codes.reshape(*blocks.shape, -1)
    return blocks.view(np.uint8)


def _q8_0_blocks(rows: ScaledCodes) -> NDArray[np.uint8] | None:
    """A block is a float16 scale and signed bytes, with no zero point."""
    if rows.code_type in FLOAT_CODES or rows.groups is not None:
        return None
    if rows.inputs % GROUP_SIZE or rows.group_size % GROUP_SIZE:
        return None
    groups = np.arange(0, rows.inputs, GROUP_SIZE) // rows.group_size
    centred = rows.numbers().reshape(len(rows), -1, GROUP_SIZE) - rows.zeros[:, groups, None].astype(np.int16)
    limits = np.iinfo(np.int8)
    if centred.min() < limits.min or centred.max() > limits.max:
        return None
    blocks = np.empty(centred.shape[:2], [("scale", "<f2"), ("codes", "i1", GROUP_SIZE)])
    with np.errstate(all="ignore"):
        blocks["scale"] = rows.scales[:, groups]
    blocks["codes"] = centred
    return blocks.view(np.uint8)
