"""The inputs of a vision tower's step, which is one tile."""

import numpy as np

from treadle.models.vision.tower import NUM_CHANNELS, Patching, Tower
from treadle.ops import Floats, ImageInputs, ModelInputs


def tile_inputs(tower: Tower, pixels: Floats) -> ModelInputs:
    """`pixels` is [row, column, channel]. Patches come token by token, and both go by rows and then by columns."""
    patching = tower.patching
    height, width, _ = pixels.shape
    num_rows = height // patching.patch_side
    num_columns = width // patching.patch_side
    side = patching.merge_side
    grid = np.arange(num_rows * num_columns, dtype=np.int32)
    places = grid.reshape(num_rows // side, side, num_columns // side, side).swapaxes(1, 2).ravel()
    rows, columns = np.divmod(places, num_columns)
    table_rows, table_weights = tower.positions.terms(rows, columns, num_rows, num_columns)

    offsets = np.array([0, len(places)], np.int32)
    first_patches = grid[:: patching.patches_per_token].copy()
    return ModelInputs(
        input_ids=np.zeros_like(grid),
        position_ids=grid,
        past_kv_lengths=offsets[:1],
        total_kv_lengths=offsets[1:],
        input_offsets=offsets,
        cu_seqlens=offsets,
        logit_rows=first_patches + (patching.patches_per_token - 1),
        pooled_starts=first_patches,
        images=ImageInputs(
            rows=grid,
            vectors=_patches(pixels, patching)[rows, columns].reshape(len(places), -1),
            axis_positions=np.stack([rows, columns], axis=1),
            table_rows=table_rows.astype(np.int32),
            table_weights=table_weights.astype(np.float32),
        ),
    )


def _patches(pixels: Floats, patching: Patching) -> Floats:
    """A view whose first two axes are a patch's row and column, and whose others hold its values in their order."""
    side = patching.patch_side
    height, width, _ = pixels.shape
    patches = pixels.reshape(height // side, side, width // side, side, NUM_CHANNELS).swapaxes(1, 2)
    if patching.channels_last:
        return patches
    one_frame = np.moveaxis(patches, -1, 2)[:, :, :, None]
    return np.broadcast_to(one_frame, (*one_frame.shape[:3], patching.num_frames, side, side))
