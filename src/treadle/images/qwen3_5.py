"""Qwen3.5's preprocessing: one tile, which keeps the image's own size if that lies between two numbers of pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, floor, sqrt
from typing import Any

from treadle.images.picture import Size
from treadle.images.processor import ImageLayout, ImageProcessor, ImageSettings
from treadle.models.config import Index

# Checkpoints allow four times as many, whose attention takes sixteen times as long. llama.cpp has this bound too.
_USUAL_MAX_TOKENS = 4096
_LOW_DETAIL_TOKENS = 256
# transformers refuses a more extreme shape. Here it is squeezed, so as to keep within `max_pixels`.
_MAX_ASPECT_RATIO = 200
_NAMES_IN_SIZE = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


@dataclass(frozen=True, kw_only=True)
class Qwen35Settings(ImageSettings):
    """Qwen3.5's fields of preprocessor_config.json."""

    min_pixels: Index = 256 * 256
    max_pixels: int
    # Another way to give those two. Despite their names, its edges are numbers of pixels.
    size: dict | None = None  # type: ignore[type-arg]


class Qwen35Processor(ImageProcessor):
    """The `ImageProcessor` of Qwen3.5."""

    placeholder = image_token = "<|image_pad|>"
    frame = ("<|vision_start|>", "<|vision_end|>")
    settings_type = Qwen35Settings

    def merged(self, stored: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().merged(_with_pixel_bounds(stored))
        usual = _USUAL_MAX_TOKENS * self.patching.token_side**2
        stored_bound = settings.get("max_pixels", usual)
        settings["max_pixels"] = min(stored_bound, usual) if type(stored_bound) is int else stored_bound
        return super().merged(settings, *map(_with_pixel_bounds, overrides))

    def max_patches(self, own_settings: Qwen35Settings) -> int:
        # Sides are rounded up to reach `min_pixels`, which may pass `max_pixels`.
        pixels = max(own_settings.max_pixels, 2 * own_settings.min_pixels)
        return max(super().max_patches(own_settings), pixels // self.patching.patch_side**2)

    def lay_out(self, size: Size, is_low_detail: bool) -> ImageLayout:
        least, most = self.settings.min_pixels, self.settings.max_pixels
        if is_low_detail:
            most = min(most, _LOW_DETAIL_TOKENS * self.patching.token_side**2)
            grid = self._grid(size, min(least, most // 2), most)
        else:
            grid = self._grid(size, least, most) if self.settings.do_resize else self.nearest_grid(size)
        # The chat template writes the tokens that stand around an image.
        return self.one_tile(grid, "", "")

    def _grid(self, size: Size, min_pixels: int, max_pixels: int) -> Size:
        side = self.patching.token_side
        area = size.width * size.height
        counts = [round(length / side) for length in size]
        rounded_area = counts[0] * counts[1] * side**2
        if rounded_area > max_pixels:
            counts = [floor(length / sqrt(area / max_pixels) / side) for length in size]
        elif rounded_area < min_pixels:
            counts = [ceil(length * sqrt(min_pixels / area) / side) for length in size]
        if max(size) / min(size) > _MAX_ASPECT_RATIO:
            longest = max_pixels // side**2 // max(1, min(counts))
            counts = [min(count, longest) for count in counts]
        return Size(*(max(1, count) for count in counts))


def _with_pixel_bounds(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Where both are given, `min_pixels` and `max_pixels` prevail over `size`."""
    size = settings.get("size")
    if not isinstance(size, Mapping):
        return dict(settings)
    bounds = {name: size.get(edge, size.get(name)) for name, edge in _NAMES_IN_SIZE.items()}
    return {**settings, **{name: bound for name, bound in bounds.items() if settings.get(name) is None}, "size": None}
