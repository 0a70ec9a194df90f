"""What each method's reader gives: a forecast from the settings, and a description of each matrix in the files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.safetensors import StoredTensor
from treadle.codes import FLOAT_CODES, CodeType, ScaledCodes
from treadle.quant.blocks import INT4_TYPES
from treadle.quant.choice import FP8_TYPE
from treadle.weights import GROUP_SIZE

# By name, all the tensors of the files.
Stored = Mapping[str, StoredTensor]
ModuleKind = Literal["layer", "head", "embedding"]


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantised."""

    code_type: CodeType
    # The inputs under one scale, or None for a whole row.
    group_size: int | None
    is_symmetric: bool = True
    # The rows under one scale.
    block_rows: int = 1
    # A tensor has to say which group each input is in.
    has_order: bool = False

    def stored_type(self, inputs: int, keeps_order: bool = True) -> str:
        """For rows of so many inputs. Without `keeps_order`, they have an activation order that cannot be kept."""
        if self.code_type in FLOAT_CODES:
            return FP8_TYPE
        name = "INT4" if self.code_type == "uint4" else "INT8"
        group_size = min(self.group_size or inputs, inputs)
        if not keeps_order:
            return f"{name} in activation order"
        if inputs % GROUP_SIZE or group_size % GROUP_SIZE:
            return f"{name} in groups that are no multiple of {GROUP_SIZE}"
        if self.code_type == "uint4":
            return next(each for each, size in INT4_TYPES.items() if group_size % size == 0)
        return "Q8_0" if self.is_symmetric else f"{name} with zero points"


class Shape(NamedTuple):
    """Of the matrix that the model needs, whatever a rank keeps of it."""

    rows: int
    inputs: int
    # The number of experts, if one tensor holds them all.
    stack: tuple[int, ...] = ()


@dataclass(frozen=True)
class QuantisedMatrix:
    """A matrix in the files, whose tensors have been found and checked."""

    scheme: Scheme
    # Takes a place in the stack, or 0, and a run of rows.
    read: Callable[[int, range], ScaledCodes]
    # As in `ScaledCodes`.
    groups: NDArray[np.int32] | None = None


class Method(Protocol):
    """Reads the checkpoints of one `quant_method`."""

    def expected(self, names: Sequence[str], kind: ModuleKind) -> Scheme | None:
        """What the settings say of the module that has one of these names. None if they leave it in floats.

        It serves the plan that is made before the download. Tools differ in how they match names, so a matrix is read
        as its tensors show it to be.
        """

    def find(self, stored: Stored, name: str, shape: Shape) -> QuantisedMatrix | None:
        """`name` is the one that the matrix would have in floats. None if the files do not have it quantised."""
