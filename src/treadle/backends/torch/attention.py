"""Paged attention in plain torch, for every device that has no Triton."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from treadle.backends.torch.step import NO_WINDOW, Step, Tiles
from treadle.ops import AttentionSpec

TILE_ROWS = 64
# Bounds the keys, values and scores that are gathered at a time.
_MAX_VALUES = 1 << 24


def attend(
    queries: torch.Tensor, cache: torch.Tensor, spec: AttentionSpec, step: Step, sinks: torch.Tensor | None
) -> torch.Tensor:
    """`queries` is [row, head, dimension], and `cache` is [keys or values, slot, KV head, dimension]."""
    window = spec.window or NO_WINDOW
    block_tables = step.paging(spec).block_tables
    # Tiles are padded to one size. The results of the padding go to a spare row, which is dropped.
    spare_row = len(queries)
    output = queries.new_empty((spare_row + 1, *queries.shape[1:]))
    images = step.inputs.images
    most_ahead = (
        int(images.lookaheads.max()) if spec.sees_whole_images and images and images.lookaheads is not None else 0
    )
    lookaheads = step.tensors["lookaheads"] if most_ahead else torch.zeros_like(step.tensors["position_ids"])
    for tiles in step.tiles:
        offsets = torch.arange(tiles.max_rows, device=queries.device)
        for table, length in _batches(tiles, spec, most_ahead):
            # Each is [tile, 1].
            sequence, first_row, num_rows, past = table[:, :, None].unbind(1)
            first_position = (past + 1 - window).clamp(min=0)
            positions = first_position + torch.arange(length, device=queries.device)
            # Padding repeats the tile's own last row and position. Any other slot may hold NaN, which no mask removes.
            rows = torch.minimum(offsets, num_rows - 1)
            read = torch.minimum(positions, past + num_rows - 1 + lookaheads[first_row + num_rows - 1])
            slots = block_tables[sequence, read // step.block_size] * step.block_size + read % step.block_size
            # How far each key lies behind each query, as [tile, 1, row, position].
            distance = (past + rows)[:, None, :, None] - positions[:, None, None, :]
            is_visible = (distance >= -lookaheads[first_row + rows][:, None, :, None]) & (distance < window)
            if spec.hides_first:
                is_visible &= (positions[:, None, None, :] > 0) | (distance == 0)
            attended = _attend_tiles(queries[first_row + rows], cache[:, slots], is_visible, spec.scale, sinks)
            output[torch.where(offsets < num_rows, first_row + offsets, spare_row)] = attended
    return output[:-1]


def _batches(tiles: Tiles, spec: AttentionSpec, most_ahead: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Cuts the table into runs that fit `_MAX_VALUES`. Each comes with the most positions that a tile of it sees."""
    # A key and a value for each KV head, and a score for each query.
    values_per_position = 2 * spec.kv_heads * spec.head_size + spec.heads * tiles.max_rows
    most_in_window = (spec.window or NO_WINDOW) + tiles.max_rows - 1
    first = 0
    while first < len(tiles.lengths):
        length = min(int(tiles.lengths[first]), most_in_window) + most_ahead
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
        additive = torch.where(mask, 0, -torch.inf)
        mask = functional.pad(additive, (0, 1)).repeat(1, len(sinks), 1, 1).to(queries.dtype)
        mask[:, :, :, -1] = sinks[:, None]
    keys, values = cached
    attended = functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    return attended.transpose(1, 2)
