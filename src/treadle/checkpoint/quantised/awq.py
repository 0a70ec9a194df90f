"""AWQ, in the GEMM layout of AutoAWQ.

`qweight` is [input, word] and `qzeros` is [group, word], where a word of 32 bits holds the codes of eight rows.
`scales` is [group, row]. The factors by which AWQ scales the inputs are folded into the checkpoint's other weights.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.quantised.method import ModuleKind, QuantisedMatrix, Scheme, Shape, Stored
from treadle.checkpoint.quantised.scales import companion, span
from treadle.checkpoint.quantised.settings import Settings, is_listed
from treadle.codes import ScaledCodes, decode, transposed
from treadle.values import DTYPES, to_floats

# For each of a word's rows, the nibble that has its code.
_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_WORD_ROWS = len(_NIBBLES)
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)


class Awq:
    """A `Method`."""

    def __init__(self, settings: Settings) -> None:
        settings.forbid("rotation", "adapter")
        for name in ("version", "format", "checkpoint_format"):
            settings.choice(name, "gemm", ["gemm"])
        # The other back ends are kernels to run with. This one is a layout.
        if settings.get("backend", "") == "llm-awq":
            raise settings.refusal("backend", "llm-awq", ["autoawq"])
        # quant_config.json has the second of each pair of names.
        for name in ("bits", "w_bit"):
            settings.choice(name, 4, [4])
        group_size = settings.group_size("group_size", settings.group_size("q_group_size", 128))
        self._scheme = Scheme("uint4", group_size)
        self._in_floats = settings.names("modules_to_not_convert")

    def expected(self, names: Sequence[str], kind: ModuleKind) -> Scheme | None:
        return self._scheme if kind == "layer" and not any(is_listed(each, self._in_floats) for each in names) else None

    def find(self, stored: Stored, name: str, shape: Shape) -> QuantisedMatrix | None:
        module = name.removesuffix(".weight")
        if not (words := stored.get(f"{module}.qweight")):
            return None
        scales, zeros = (companion(stored, f"{module}.{each}", words) for each in ("scales", "qzeros"))
        num_groups = scales.shape[0] if scales.shape else 0
        num_words = ceil(shape.rows / _WORD_ROWS)
        words.require((*shape.stack, shape.inputs, num_words), ["I32"])
        scales.require((num_groups, shape.rows), DTYPES)
        zeros.require((num_groups, num_words), ["I32"])
        group_size = span(scales, num_groups, shape.inputs, [self._scheme.group_size])

        def read(expert: int, rows: range) -> ScaledCodes:
            own_words = slice(rows.start // _WORD_ROWS, ceil(rows.stop / _WORD_ROWS))
            within = slice(rows.start % _WORD_ROWS, rows.start % _WORD_ROWS + len(rows))
            nibbles = decode(np.ascontiguousarray(zeros.map()[:, own_words]).view(np.uint8), "uint4")
            zero_points = nibbles.reshape(num_groups, -1, _WORD_ROWS)[..., _NIBBLES].reshape(num_groups, -1)
            return ScaledCodes(
                code_type="uint4",
                codes=_codes_by_row(words.map().view(np.uint32)[:, own_words])[within],
                scales=to_floats(scales.map()[:, rows.start : rows.stop]).T,
                zeros=zero_points[:, within].T.astype(np.float32),
                inputs=shape.inputs,
                group_size=group_size,
            )

        return QuantisedMatrix(Scheme("uint4", group_size), read)


def _codes_by_row(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """Turns [input, word] into [row, byte], with two neighbouring inputs in each byte."""
    if len(words) % 2:
        words = np.pad(words, [(0, 1), (0, 0)])
    even, odd = transposed(words[0::2]), transposed(words[1::2])
    # The two inputs' nibbles 0, 2, 4 and 6 side by side, and then their nibbles 1, 3, 5 and 7.
    pairs = (even & _LOW_NIBBLES | (odd & _LOW_NIBBLES) << 4, even >> 4 & _LOW_NIBBLES | odd & ~_LOW_NIBBLES)
    codes = np.empty((len(even), _WORD_ROWS, even.shape[1]), np.uint8)
    for row, nibble in enumerate(_NIBBLES):
        codes[:, row] = pairs[nibble % 2].view(np.uint8)[:, nibble // 2 :: 4]
    return codes.reshape(-1, even.shape[1])
