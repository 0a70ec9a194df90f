"""Adapters as tensors, and what they add to the products of a step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from treadle.ops import Ints
from treadle.weights import MatrixUse, Weight, WeightUpdate

Tensor = torch.Tensor


class _Update(NamedTuple):
    # Those of the product that it adds to.
    outputs: slice
    reducing: Tensor
    expanding: Tensor


# By weight, use and expert.
TensorAdapter = Mapping[tuple[Weight, MatrixUse, int], list[_Update]]


def upload_adapter(updates: Iterable[WeightUpdate], dtype: torch.dtype, device: torch.device) -> TensorAdapter:
    adapter = defaultdict(list)
    for weight, use, first_row, reducing, expanding in updates:
        expert, first_output = divmod(first_row, weight.rows)
        halves = (torch.tensor(half, dtype=dtype, device=device) for half in (reducing, expanding))
        adapter[weight, use, expert].append(_Update(slice(first_output, first_output + len(expanding)), *halves))
    return dict(adapter)


class RowAdapters:
    """The adapter of each of some rows. The host knows them, so choosing rows never waits for the device."""

    def __init__(self, adapters: Mapping[int, TensorAdapter], slots: Ints) -> None:
        self._adapters = adapters
        self._slots = np.asarray(slots)
        self._rows_by_slot: dict[int, Tensor] = {}

    def of_rows(self, rows: Ints) -> "RowAdapters":
        return RowAdapters(self._adapters, self._slots[rows])

    def add_to_product(self, outputs: Tensor, inputs: Tensor, weight: Weight, expert: int = 0) -> None:
        for rows, update in self._updates(weight, "product", expert, outputs.device):
            reduced = functional.linear(inputs[rows], update.reducing)
            outputs[rows, update.outputs] += functional.linear(reduced, update.expanding)

    def add_to_lookup(self, outputs: Tensor, table_rows: Tensor, table: Weight) -> None:
        for rows, update in self._updates(table, "lookup", 0, outputs.device):
            outputs[rows] += functional.linear(update.reducing.T[table_rows[rows]], update.expanding)

    def _updates(
        self, weight: Weight, use: MatrixUse, expert: int, device: torch.device
    ) -> Iterator[tuple[Tensor, _Update]]:
        for slot in set(self._slots.tolist()) - {-1}:
            for update in self._adapters[slot].get((weight, use, expert), ()):
                if slot not in self._rows_by_slot:
                    self._rows_by_slot[slot] = torch.from_numpy(np.flatnonzero(self._slots == slot)).to(device)
                yield self._rows_by_slot[slot], update
