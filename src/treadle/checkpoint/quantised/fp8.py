"""FP8, as transformers, AutoFP8 and FBGEMM write it: a byte for each weight, and a scale for a tensor, row or block."""

from collections.abc import Sequence

import numpy as np

from treadle.checkpoint.quantised.method import ModuleKind, QuantisedMatrix, Scheme, Shape, Stored
from treadle.checkpoint.quantised.scales import Grid, companion
from treadle.checkpoint.quantised.settings import Settings, is_listed
from treadle.codes import CodeType, ScaledCodes

FP8_CODES: dict[str, CodeType] = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
# Despite the first one's name, codes are multiplied by either.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")


class Fp8:
    """A `Method`."""

    def __init__(self, settings: Settings) -> None:
        settings.choice("expert_dtype", "fp8", ["fp8"])
        block_rows, group_size = settings.block_shape("weight_block_size") or (1, None)
        self._scheme = Scheme("e4m3", group_size, block_rows=block_rows)
        self._in_floats = settings.names("modules_to_not_convert") + settings.names("ignored_layers")

    def expected(self, names: Sequence[str], kind: ModuleKind) -> Scheme | None:
        return self._scheme if kind == "layer" and not any(is_listed(each, self._in_floats) for each in names) else None

    def find(self, stored: Stored, name: str, shape: Shape) -> QuantisedMatrix | None:
        scale_names = [name + suffix for suffix in _SCALE_SUFFIXES]
        present = [each for each in scale_names if each in stored]
        if not (codes := stored.get(name)) or not (present or codes.dtype in FP8_CODES):
            return None
        codes.require((*shape.stack, shape.rows, shape.inputs), FP8_CODES)
        scales = companion(stored, (present or scale_names)[0], codes)
        grid = Grid.of(scales, shape, [self._scheme])
        code_type = FP8_CODES[codes.dtype]

        def read(expert: int, rows: range) -> ScaledCodes:
            own_scales = grid.read_scales(scales, expert, rows)
            return ScaledCodes(
                code_type=code_type,
                codes=codes.map_rows(expert, rows),
                scales=own_scales,
                zeros=np.zeros_like(own_scales),
                inputs=shape.inputs,
                group_size=grid.group_size,
            )

        return QuantisedMatrix(Scheme(code_type, grid.group_size), read)
