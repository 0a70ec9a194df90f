"""Matches an adapter with the model, and cuts it for each rank."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.adapters.stored import StoredAdapter, StoredUpdate
from treadle.checkpoint.tensors import select_rows
from treadle.errors import CheckpointError
from treadle.executor.parameters import Parameter
from treadle.values import to_floats
from treadle.weights import MatrixUse, WeightUpdate

_MULTIPLIED_ROLES = ("layer", "vocabulary", "router", "pooler")
_LOOKED_UP_ROLES = ("vocabulary", "positions", "token_types")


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


def match_adapter(stored: StoredAdapter, parameters: Mapping[str, Parameter], max_rank: int) -> Adapter:
    """`parameters` are those of the whole model."""
    if not stored.updates:
        raise CheckpointError("it has no LoRA tensors")
    updates = sorted((_matched(each, parameters, max_rank) for each in stored.updates), key=lambda each: each[:4])
    hasher = hashlib.sha256()
    for update in updates:
        halves = (update.reducing, update.expanding)
        hasher.update(repr((update[:4], update.scale, [(half.shape, half.dtype) for half in halves])).encode())
        for half in halves:
            hasher.update(half.tobytes())
    return Adapter(tuple(updates), hasher.digest())


def _matched(stored: StoredUpdate, parameters: Mapping[str, Parameter], max_rank: int) -> TensorUpdate:
    name = stored.tensor_name
    parameter = parameters.get(name)
    if parameter is None:
        raise CheckpointError(f"it updates {name}, which this model does not have")
    weight, source = parameter.weight, parameter.source
    is_lookup = stored.use == "lookup"
    if not weight.inputs or weight.role not in (_LOOKED_UP_ROLES if is_lookup else _MULTIPLIED_ROLES):
        raise CheckpointError(f"it updates {name}, to which no adapter can be applied")
    num_rows = sum(source.sections)
    num_outputs, num_inputs = (weight.inputs, num_rows) if is_lookup else (num_rows, weight.inputs)
    rank = len(stored.reducing)
    if (stored.reducing.shape, stored.expanding.shape) != ((rank, num_inputs), (num_outputs, rank)):
        raise CheckpointError(
            f"its halves for {name} have the shapes {stored.reducing.shape} and {stored.expanding.shape}, but that"
            f" matrix has {num_inputs} inputs and {num_outputs} outputs"
        )
    if not 0 < rank <= max_rank:
        raise CheckpointError(f"it has the rank {rank} for {name}, and max_lora_rank is {max_rank}")
    if not all(np.isfinite(to_floats(half)).all() for half in (stored.reducing, stored.expanding)):
        raise CheckpointError(f"its update of {name} has values that are not finite")
    expanding = stored.expanding
    if source.interleaved:
        expanding = np.concatenate([select_rows(weight, source, expanding, 0, rows) for rows in source.kept])
    return TensorUpdate(source.name, stored.use, source.expert or 0, 0, stored.reducing, expanding, stored.scale)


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
