"""A checkpoint's tensors, seen in the order in which a model declares their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray

from treadle.errors import CheckpointError
from treadle.values import Values
from treadle.weights import Source, Weight

Array = TypeVar("Array", bound=NDArray[Any])


@dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint, as its stored type and a way to read its rows."""

    # As safetensors or GGUF names it.
    type_name: str
    # Takes an expert's number, or 0, and a run of rows within one section. A file is mapped anew for each call,
    # so that its pages are released with the result.
    read: Callable[[int, range], Values]


# Takes a weight, one of its sources, and the names that the tensor may have.
TensorFinder = Callable[[Weight, Source, list[str]], Tensor]


def check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(shape) != expected:
        raise CheckpointError(f"{name} has shape {tuple(shape)}, but the model needs {expected}")


def select_rows(weight: Weight, source: Source, stored: Array, expert: int, rows: range) -> Array:
    """Picks rows by their declared order. `stored` has its rows on the first axis or, in a stack, on the second."""
    picked = slice(rows.start, rows.stop)
    if source.interleaved:
        section, first = divmod(rows.start, source.sections[0])
        picked = slice(2 * first + section, 2 * (first + len(rows)), 2)
    index = (expert, picked) if weight.is_stacked_in(source) else picked
    return stored[index]  # type: ignore[return-value]


def array_tensor(weight: Weight, source: Source, type_name: str, whole: Callable[[], NDArray[Any]]) -> Tensor:
    """A tensor whose values have the shape and the order that the source declares. `whole` returns them all."""

    def read(expert: int, rows: range) -> Values:
        stored = whole()
        if source.stored_shape is not None:
            stored = stored.reshape((source.rows, -1) if weight.inputs else -1)
        if weight.role == "taps":
            # They are stored as [channel, 1, tap].
            stored = stored[:, 0]
        if source.transposed:
            stored = stored.swapaxes(-1, -2)
        return select_rows(weight, source, stored, expert, rows)

    return Tensor(type_name, read)
