"""Paged attention in plain torch, for every device that has no Triton."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from treadle.backends.torch.step import Step, Tiles
from treadle.ops import AttentionSpec

TILE_ROWS = 64
# Bounds the keys, values and scores that are gathered at a time.
_MAX_VALUES = 1 << 24
_NO_WINDOW = 1 << 30


def attend(
    queries: torch.Tensor, cache: torch.Tensor, spec: AttentionSpec, step: Step, sinks: torch.Tensor | None
) -> torch.Tensor:
    """`queries` is [row, head, dimension], and `cache` is [keys or values, slot, KV head, dimension]."""
    # The extra row takes the results of padding.
    output, window = queries.new_empty((len(queries) + 1, *queries.shape[1:])), spec.window or _NO_WINDOW
    for tiles in step.tiles:
        offsets = torch.arange(tiles.max_rows, device=queries.device)
        for table, length in _batches(tiles, spec):
            sequence, first_row, num_rows, past = table[:, :, None].unbind(1)
            positions = (past + 1 - window).clamp(min=0) + torch.arange(length, device=queries.device)
            # Padding repeats the tile's own last row and position. Any other slot may hold NaN, which no mask removes.
            rows, read = torch.minimum(offsets, num_rows - 1), torch.minimum(positions, past + num_rows - 1)
            slots = step.paging(spec)[0][sequence, read // step.block_size] * step.block_size + read % step.block_size
            distance = (past + rows)[:, None, :, None] - positions[:, None, None, :]
            attended = _attend_tiles(
                queries[first_row + rows], cache[:, slots], (distance >= 0) & (distance < window), spec.scale, sinks
            )
            output[torch.where(offsets < num_rows, first_row + offsets, len(queries))] = attended
    return output[:-1]


def _batches(tiles: Tiles, spec: AttentionSpec) -> Iterator[tuple[torch.Tensor, int]]:
    """Runs of the table, each with the most positions that one of its tiles sees."""
    values_per_position, first = 2 * spec.kv_heads * spec.head_size + spec.heads * tiles.max_rows, 0
    while first < len(tiles.lengths):
        length = min(int(tiles.lengths[first]), (spec.window or _NO_WINDOW) + tiles.max_rows - 1)
        count = max(1, _MAX_VALUES // (length * values_per_position))
        yield tiles.table[first : first + count], length
        first += count


def _attend_tiles(
    queries: torch.Tensor, cached: torch.Tensor, mask: torch.Tensor, scale: float, sinks: torch.Tensor | None
) -> torch.Tensor:
    cached = cached.to(queries.dtype).transpose(2, 3)
    if sinks is not None:
        # A sink is one more position, with a key and a value of zeros, and its logit in the mask.
        cached = functional.pad(cached, (0, 0, 0, 1))
        mask = functional.pad(torch.where(mask, 0, -torch.inf), (0, 1)).repeat(1, len(sinks), 1, 1).to(queries.dtype)
        mask[:, :, :, -1] = sinks[:, None]
    keys, values = cached
    attended = functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    return attended.transpose(1, 2)
