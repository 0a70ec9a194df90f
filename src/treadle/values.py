"""The values of weights on their way in: NumPy arrays, or rows that are quantised already."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.codes import ScaledCodes
from treadle.weights import GROUP_SIZE

# NumPy has no bfloat16, and the package that adds one takes over half a second to import.
BFLOAT16 = np.dtype([("bfloat16_bits", np.uint16)])
DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
# The bits of infinity. Those of any NaN are higher, apart from the sign.
_INFINITY_BITS = {np.dtype(np.float16): 0x7C00, BFLOAT16: 0x7F80}
_SIGN_BIT = 0x8000


@dataclass(frozen=True)
class QuantisedRows:
    """Rows of blocks, as GGUF's quantised types have them."""

    # The bytes of whole rows, even if only some `columns` count.
    data: NDArray[np.uint8]
    type_name: str
    # MXFP4 as safetensors has it: a byte holds two neighbours, and not inputs i and i + 16.
    paired_nibbles: bool = False
    columns: slice | None = None

    def __len__(self) -> int:
        return len(self.data)

    def cut(self, columns: slice) -> Self:
        return replace(self, columns=columns)


Values = NDArray[Any] | QuantisedRows | ScaledCodes


def to_floats(values: Values) -> NDArray[np.float32]:
    if isinstance(values, ScaledCodes):
        return values.to_floats()
    if not isinstance(values, QuantisedRows):
        if values.dtype == BFLOAT16:
            # A bfloat16 is the upper half of a float32.
            return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return np.asarray(values, np.float32)
    import gguf

    # Damaged scales give NaN, which shows in the model's output without a warning here.
    with np.errstate(all="ignore"):
        floats = gguf.dequantize(np.ascontiguousarray(values.data), gguf.GGMLQuantizationType[values.type_name])
    if values.paired_nibbles:
        # The library took each byte for inputs i and i + 16, so the halves of each group are interleaved again.
        floats = floats.reshape(-1, 2, GROUP_SIZE // 2).transpose(0, 2, 1).reshape(floats.shape)
    return floats[..., values.columns or slice(None)]


def are_finite(values: NDArray[Any]) -> bool:
    """Whether they would all be finite as float32. It makes no copy, since a tensor may take gigabytes."""
    if infinity := _INFINITY_BITS.get(values.dtype):
        most_positive, most_negative = values.view(np.int16).max(), values.view(np.uint16).max()
        return bool(most_positive < infinity and most_negative < _SIGN_BIT + infinity)
    largest = float(np.finfo(np.float32).max)
    return -largest <= float(values.min()) and float(values.max()) <= largest
