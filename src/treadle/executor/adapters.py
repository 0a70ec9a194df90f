"""An adapter that fits the model, and each rank's share of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.adapters.stored import StoredUpdate
from treadle.executor.parameters import Parameter
from treadle.values import to_floats
from treadle.weights import MatrixUse, WeightUpdate


class TensorUpdate(NamedTuple):
    """A `StoredUpdate` that fits the model. Its rows are in the order in which the model declares them."""

    # The tensor's usual name.
    name: str
    use: MatrixUse
    # 0 in a tensor without experts.
    expert: int
    # The first of the tensor's rows that it is for. It may be for only one of the projections in a tensor.
    first_row: int
    reducing: NDArray[Any]
    expanding: NDArray[Any]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter that has been read and checked. It never changes, whatever becomes of its files."""

    updates: tuple[TensorUpdate, ...]
    # A SHA-256 of its content.
    digest: bytes
    # The updates of the vision encoder. They are fitted only for an image, so that text never needs its files.
    vision_updates: tuple[StoredUpdate, ...] = ()

    @property
    def vision_digest(self) -> bytes | None:
        """None if it leaves an image's vectors as they are."""
        return self.digest if self.vision_updates else None


def updates_for_rank(adapter: Adapter, parameters: Mapping[str, Parameter]) -> Iterator[WeightUpdate]:
    """`parameters` are the rank's. An update is linear, so the shares of the ranks add up as those of a matrix do."""
    for update in adapter.updates:
        parameter = parameters.get(update.name)
        if parameter is None:
            continue
        weight = parameter.weight
        kept_rows = np.concatenate([np.arange(run.start, run.stop) for run in parameter.source.kept])
        reducing = to_floats(update.reducing)
        expanding = to_floats(update.expanding) * np.float32(update.scale)
        if update.use == "lookup":
            yield WeightUpdate(weight, "lookup", 0, reducing[:, kept_rows], expanding)
            continue
        own_rows = kept_rows - update.first_row
        (places,) = np.nonzero((own_rows >= 0) & (own_rows < len(expanding)))
        first_column, _ = weight.skipped_inputs
        columns = slice(first_column, first_column + (weight.inputs or 0))
        first_row = update.expert * weight.rows + parameter.first_row + int(places[0])
        yield WeightUpdate(weight, "product", first_row, reducing[:, columns], expanding[own_rows[places]])
