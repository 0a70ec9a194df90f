"""Paged attention in plain torch, for every device that has no Triton."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from treadle.backends.torch.step import Step, Tiles
from treadle.ops import AttentionSpec

TILE_ROWS = 64
# Bounds the keys, values and scores that are gathered at a time.
_MAX_VALUES = 1 << 24


def attend(queries: torch.Tensor, cache: torch.Tensor, spec: AttentionSpec, step: Step) -> torch.Tensor:
    """`queries` is [row, head, dimension], and `cache` is [keys or values, slot, KV head, dimension]."""
    # The extra row takes the results of padding.
    output = queries.new_empty((len(queries) + 1, *queries.shape[1:]))
    for tiles in step.tiles:
        values_per_position, first = 2 * spec.kv_heads * spec.head_size + spec.heads * tiles.max_rows, 0
        while first < len(tiles.lengths):
            length = int(tiles.lengths[first])
            batch = slice(first, first + max(1, _MAX_VALUES // (length * values_per_position)))
            _attend_tiles(
                queries, cache, spec, step, Tiles(tiles.max_rows, tiles.table[batch], tiles.lengths[batch]), output
            )
            first = batch.stop
    return output[:-1]


def _attend_tiles(
    queries: torch.Tensor, cache: torch.Tensor, spec: AttentionSpec, step: Step, tiles: Tiles, output: torch.Tensor
) -> None:
    sequence, first_row, num_rows, past = tiles.table[:, :, None].unbind(1)
    offsets = torch.arange(tiles.max_rows, device=queries.device)
    positions = torch.arange(int(tiles.lengths[0]), device=queries.device)
    # Padding repeats the tile's own last position. Any other slot may hold NaN, which a mask does not remove.
    read = torch.minimum(positions, past + num_rows - 1)
    slots = step.tensors["block_tables"][sequence, read // step.block_size] * step.block_size + read % step.block_size
    keys, values = cache[:, slots].to(queries.dtype).transpose(2, 3)
    tiled = queries[first_row + torch.minimum(offsets, num_rows - 1)].transpose(1, 2)
    visible = positions <= (past + offsets)[:, None, :, None]
    attended = scaled_dot_product_attention(tiled, keys, values, visible, scale=spec.scale, enable_gqa=True)
    output[torch.where(offsets < num_rows, first_row + offsets, len(queries))] = attended.transpose(1, 2)
