"""Images that are given as NumPy arrays or torch tensors."""

from typing import Any

import numpy as np
from PIL import Image

from treadle.images.picture import Size, UnreadableImageError

_CHANNEL_COUNTS = (1, 3, 4)


def array_size(array: Any) -> Size:
    height, width = array.shape[1:] if _has_channels_first(tuple(array.shape)) else array.shape[:2]
    return Size(width, height)


def array_image(array: Any) -> Image.Image:
    """It may share the array's memory."""
    if hasattr(array, "detach"):
        # NumPy has no bfloat16.
        array = (array.float() if array.is_floating_point() else array).detach().cpu()
    values = np.asarray(array)
    if _has_channels_first(values.shape):
        values = values.transpose(1, 2, 0)
    return Image.fromarray(_levels(values[..., 0] if values.shape[2:] == (1,) else values))


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    """If both ends could be the channels, they are the last, as in vLLM."""
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNEL_COUNTS):
        return False
    if len(shape) == 3 and shape[0] in _CHANNEL_COUNTS:
        return True
    raise UnreadableImageError(
        f"its shape is {shape}, and an image has 1, 3 or 4 channels, first or last; embeddings are not supported"
    )


def _levels(values: np.ndarray) -> np.ndarray:
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind == "u" and values.itemsize == 2:
        return np.asarray(values >> 8, np.uint8)
    if kind not in "biuf" or not 0 <= values.min() <= values.max() <= 255:
        raise UnreadableImageError("its values must be from 0 to 255, or floats from 0 to 1")
    is_fraction = kind in "bf" and values.max() <= 1
    return np.asarray(np.rint(values * np.float32(255 if is_fraction else 1)), np.uint8)
