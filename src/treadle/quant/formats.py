"""The table of weight formats. csrc/format.h has the same formats for the kernels, and a test compares the two."""

from dataclasses import dataclass
from typing import Literal

from treadle.config import WeightFormat

# A user can ask for a WeightFormat. The others come only from checkpoints that are quantised already.
_GgufFormat = Literal[
    "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q6k", "q5k", "q4k", "q3k", "q2k", "iq4_nl", "iq4_xs", "mxfp4"
]
MatrixFormat = Literal[WeightFormat, _GgufFormat, "int4_32", "int4_64", "int4_128"]

# A packed matrix is made of panels of this many rows.
PANEL_ROWS = 32


@dataclass(frozen=True)
class FormatTraits:
    """One way to keep a matrix in memory."""

    name: MatrixFormat
    # Of one weight, without its share of the scales.
    bits: int
    # It has codes and scales. Otherwise it is dense: each weight is a float.
    is_quantised: bool
    # The type in a checkpoint whose values it holds unchanged. No type matches a format that rotates its weights.
    stored_type: str | None
    # Whether any floats can be converted to it. Otherwise its only source is its stored type.
    from_floats: bool
    # Each input has a factor, which calibration finds.
    is_calibrated: bool = False


FORMATS: dict[MatrixFormat, FormatTraits] = {
    traits.name: traits
    for traits in (
        FormatTraits("f32", bits=32, is_quantised=False, stored_type="F32", from_floats=True),
        FormatTraits("f16", bits=16, is_quantised=False, stored_type="F16", from_floats=True),
        FormatTraits("bf16", bits=16, is_quantised=False, stored_type="BF16", from_floats=True),
        FormatTraits("q8", bits=8, is_quantised=True, stored_type=None, from_floats=True),
        FormatTraits("q6", bits=6, is_quantised=True, stored_type=None, from_floats=True, is_calibrated=True),
        FormatTraits("q5", bits=5, is_quantised=True, stored_type=None, from_floats=True, is_calibrated=True),
        FormatTraits("q4", bits=4, is_quantised=True, stored_type=None, from_floats=True, is_calibrated=True),
        FormatTraits("q8_0", bits=8, is_quantised=True, stored_type="Q8_0", from_floats=True),
        FormatTraits("q4_0", bits=4, is_quantised=True, stored_type="Q4_0", from_floats=True),
        FormatTraits("q5_0", bits=5, is_quantised=True, stored_type="Q5_0", from_floats=False),
        FormatTraits("q4k", bits=4, is_quantised=True, stored_type="Q4_K", from_floats=False),
        FormatTraits("q5k", bits=5, is_quantised=True, stored_type="Q5_K", from_floats=False),
        FormatTraits("q6k", bits=6, is_quantised=True, stored_type="Q6_K", from_floats=False),
        FormatTraits("mxfp4", bits=4, is_quantised=True, stored_type="MXFP4", from_floats=False),
        FormatTraits("q4_1", bits=4, is_quantised=True, stored_type="Q4_1", from_floats=False),
        FormatTraits("q5_1", bits=5, is_quantised=True, stored_type="Q5_1", from_floats=False),
        FormatTraits("q2k", bits=2, is_quantised=True, stored_type="Q2_K", from_floats=False),
        FormatTraits("q3k", bits=3, is_quantised=True, stored_type="Q3_K", from_floats=False),
        FormatTraits("iq4_nl", bits=4, is_quantised=True, stored_type="IQ4_NL", from_floats=False),
        FormatTraits("iq4_xs", bits=4, is_quantised=True, stored_type="IQ4_XS", from_floats=False),
        # Those of AWQ, GPTQ and compressed-tensors, with so many inputs under one scale and zero point.
        FormatTraits("int4_32", bits=4, is_quantised=True, stored_type="INT4_32", from_floats=False),
        FormatTraits("int4_64", bits=4, is_quantised=True, stored_type="INT4_64", from_floats=False),
        FormatTraits("int4_128", bits=4, is_quantised=True, stored_type="INT4_128", from_floats=False),
    )
}

DENSE_FORMATS = tuple(name for name, traits in FORMATS.items() if not traits.is_quantised)
# By stored type, the format that holds its values unchanged. The kernels cannot read a type that is missing here.
KEPT_AS = {traits.stored_type: name for name, traits in FORMATS.items() if traits.stored_type}
