"""Packs an adapter's updates for the native kernels."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from treadle.backends.cpu import _native
from treadle.backends.cpu.weights import PackedWeights
from treadle.weights import MatrixUse, Weight, WeightUpdate


def pack_adapter(updates: Iterable[WeightUpdate], weights: PackedWeights, as_bf16: bool) -> _native.Adapter:
    """A matrix that holds several projections gets one update, in which each of them has ranks of its own."""
    by_matrix: defaultdict[tuple[Weight, int, MatrixUse], list[WeightUpdate]] = defaultdict(list)
    for update in updates:
        part, row_in_part = weights.locate(update.weight, update.first_row)
        by_matrix[update.weight, part, update.use].append(update._replace(first_row=row_in_part))

    adapter = _native.Adapter()
    for (weight, part, use), own in by_matrix.items():
        reducing = np.concatenate([update.reducing for update in own])
        num_outputs = len(own[0].expanding) if use == "lookup" else weights.rows_in(weight, part)
        expanding = np.zeros((num_outputs, len(reducing)), np.float32)
        first_rank = 0
        for update in own:
            num_rows, rank = update.expanding.shape
            expanding[update.first_row : update.first_row + num_rows, first_rank : first_rank + rank] = update.expanding
            first_rank += rank
        adapter.add(weights.matrices[weight][part], _native.MatrixUse[use], reducing, expanding, as_bf16)
    return adapter
