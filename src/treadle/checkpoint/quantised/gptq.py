"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it.

`qweight` is [word, row], and a word of 32 bits holds the codes of neighbouring inputs, the earliest lowest. `scales` is
[group, row]. `qzeros` is [group, word], and there a word holds neighbouring rows. `g_idx` has the group of each input.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np

from treadle.checkpoint.quantised.method import ModuleKind, QuantisedMatrix, Scheme, Shape, Stored
from treadle.checkpoint.quantised.scales import companion, read_groups, span
from treadle.checkpoint.quantised.settings import Settings, compile_pattern
from treadle.codes import CodeType, ScaledCodes, decode, transposed
from treadle.values import DTYPES, to_floats

_CODE_TYPES: dict[int, CodeType] = {4: "uint4", 8: "uint8"}
# The first format stores each zero point less one. GPTQModel takes the ones from a whole word at once, so a zero point
# of 0 borrows from the next. Adding them to the whole word undoes that too.
_ONES = {4: 0x11111111, 8: 0x01010101}


def _scheme(settings: Settings) -> Scheme:
    code_type = _CODE_TYPES[settings.choice("bits", 4, _CODE_TYPES)]
    has_order = settings.get("desc_act", False) and not settings.get("static_groups", False)
    return Scheme(code_type, settings.group_size("group_size", 128), settings.get("sym", True), has_order=has_order)


class Gptq:
    """A `Method`."""

    def __init__(self, settings: Settings) -> None:
        settings.forbid("is_marlin_format", "rotation", "adapter")
        settings.choice("pack_dtype", "int32", ["int32"])
        formats = ["gptq", "gptq_v2"]
        self._is_first_format = (
            settings.choice("checkpoint_format", settings.choice("format", "gptq", formats), formats) == "gptq"
        )
        self._usual = _scheme(settings)
        self._has_head = settings.get("lm_head", False)
        # The first pattern that matches a module gives it other settings or, after "-:", leaves it in floats.
        dynamic = settings.section("dynamic")
        self._exceptions = [
            (
                compile_pattern("dynamic", key.removeprefix("+:").removeprefix("-:")),
                None if key.startswith("-:") else _scheme(Settings({**settings.values, **dynamic.section(key).values})),
            )
            for key in dynamic.values
        ]

    def expected(self, names: Sequence[str], kind: ModuleKind) -> Scheme | None:
        if kind == "embedding" or (kind == "head" and not self._has_head):
            return None
        return next((scheme for pattern, scheme in self._exceptions if any(map(pattern.match, names))), self._usual)

    def find(self, stored: Stored, name: str, shape: Shape) -> QuantisedMatrix | None:
        module = name.removesuffix(".weight")
        if not (words := stored.get(f"{module}.qweight")):
            return None
        scales, zeros = (companion(stored, f"{module}.{each}", words) for each in ("scales", "qzeros"))
        declared = self.expected([module], "layer") or self._usual
        bits = 8 if words.shape[:1] == (ceil(shape.inputs / 4),) else 4
        num_groups = scales.shape[0] if scales.shape else 0
        words.require((*shape.stack, ceil(shape.inputs * bits / 32), shape.rows), ["I32"])
        scales.require((num_groups, shape.rows), DTYPES)
        zeros.require((num_groups, ceil(shape.rows * bits / 32)), ["I32"])
        group_size = span(scales, num_groups, shape.inputs, [declared.group_size])
        groups = read_groups(stored, f"{module}.g_idx", shape.inputs, group_size, declared.has_order)
        code_type = _CODE_TYPES[bits]

        def read(expert: int, rows: range) -> ScaledCodes:
            picked = slice(rows.start, rows.stop)
            zero_words = zeros.map().view(np.uint32) + np.uint32(_ONES[bits] if self._is_first_format else 0)
            return ScaledCodes(
                code_type=code_type,
                codes=transposed(words.map()[:, picked]).view(np.uint8),
                scales=to_floats(scales.map()[:, picked]).T,
                zeros=decode(zero_words.view(np.uint8), code_type)[:, picked].T.astype(np.float32),
                inputs=shape.inputs,
                group_size=group_size,
                groups=groups,
            )

        return QuantisedMatrix(Scheme(code_type, group_size, declared.is_symmetric), read, groups)
