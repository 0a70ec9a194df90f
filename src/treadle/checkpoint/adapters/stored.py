"""An adapter as its files have it, before it is matched with a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.weights import MatrixUse


class StoredUpdate(NamedTuple):
    """It adds `scale * expanding @ reducing` to one tensor of the base. PEFT calls the two B and A."""

    # As the base's safetensors name it.
    tensor_name: str
    use: MatrixUse
    # As [rank, input] and [output, rank], in their stored type. The inputs of a lookup are the table's rows.
    reducing: NDArray[Any]
    expanding: NDArray[Any]
    scale: float


@dataclass(frozen=True)
class StoredAdapter:
    updates: list[StoredUpdate]
    # What it says that it was made for, if anything.
    base_name: str | None
