"""An adapter as its files have it, before it is matched with a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.checkpoint.safetensors import StoredTensor
from treadle.errors import CheckpointError
from treadle.weights import MatrixUse


class Swapping(NamedTuple):
    """Whether `expanding @ reducing` is as [input, output], by how the base stores its tensor. None is unknown."""

    if_plain: bool | None = False
    if_transposed: bool | None = False


class StoredUpdate(NamedTuple):
    """It adds `scale * expanding @ reducing` to one tensor of the base. PEFT calls the two B and A."""

    # As a base in the same kind of file names it.
    tensor_name: str
    use: MatrixUse
    # As [rank, input] and [output, rank], after an axis for the experts of a stack. A lookup's inputs are its rows.
    reducing: NDArray[Any]
    expanding: NDArray[Any]
    scale: float
    swapping: Swapping = Swapping()

    def swapped(self) -> "StoredUpdate":
        """The update of the transposed matrix."""
        return self._replace(reducing=self.expanding.swapaxes(-1, -2), expanding=self.reducing.swapaxes(-1, -2))


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What an adapter says of the model that it was made for. It may say nothing."""

    name: str | None = None
    # As transformers names the class, and the module that has it.
    class_name: str | None = None
    model_type: str | None = None
    task_type: str | None = None
    # If so, its last layer is the model's last layer of that kind.
    targets_every_layer: bool = False


@dataclass(frozen=True)
class StoredAdapter:
    updates: list[StoredUpdate]
    origin: Origin
    # Whole tensors, under the base's names. The adapter is right only for a base that has the same values.
    copies: list[StoredTensor] = field(default_factory=list)
    # Only a GGUF file has one. Its tensors have llama.cpp's names and order.
    architecture: str | None = None


def paired(halves: Iterable[tuple[str, str, NDArray[Any]]]) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """Takes each tensor after the name of its matrix and its letter, A or B. Returns the two of each matrix."""
    found: dict[str, dict[str, NDArray[Any]]] = {}
    for name, letter, values in halves:
        if found.setdefault(name, {}).setdefault(letter, values) is not values:
            raise CheckpointError(f"it has two of lora_{letter} for {name!r:.120}")
    for name, own in found.items():
        if len(own) < 2:
            raise CheckpointError(f"it has only one of lora_A and lora_B for {name!r:.120}")
    return {name: (own["A"], own["B"]) for name, own in found.items()}
