"""SmolVLM's preprocessing: a grid of square tiles, and then the whole image as one more."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any

from treadle.errors import CheckpointError
from treadle.images.picture import Size
from treadle.images.processor import LANCZOS, ImageLayout, ImageProcessor, ImageSettings
from treadle.models.config import Index, read_config
from treadle.models.vision.smolvlm import SmolVlmVisionConfig
from treadle.models.vision.tower import vision_config_of

if TYPE_CHECKING:
    from PIL.Image import Image

_BOUNDARY = "<fake_token_around_image>"
_WHOLE_IMAGE = "<global-img>"
# The reference never scales an image beyond this.
_MAX_EDGE = 4096
_USUAL_TILES_PER_EDGE = 4


@dataclass(frozen=True, kw_only=True)
class SmolVlmSettings(ImageSettings):
    """SmolVLM's fields of preprocessor_config.json."""

    resample: Index = LANCZOS
    do_image_splitting: bool = True
    # Each has a `longest_edge`: that of the image before it is cut, and that of a tile.
    size: dict | None = None  # type: ignore[type-arg]
    max_image_size: dict | None = None  # type: ignore[type-arg]


@dataclass(frozen=True)
class _Bound:
    """The form of the settings `size` and `max_image_size`."""

    longest_edge: int


class SmolVlmProcessor(ImageProcessor):
    """The `ImageProcessor` of SmolVLM and Idefics3."""

    placeholder = image_token = "<image>"
    settings_type = SmolVlmSettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        usual_edge = read_config(SmolVlmVisionConfig, vision_config_of(self.config)).image_size
        self._tile_edge = _longest_edge(self.settings.max_image_size, usual_edge)
        self._longest_edge = min(_longest_edge(self.settings.size, _USUAL_TILES_PER_EDGE * self._tile_edge), _MAX_EDGE)
        # What is left beyond the last whole patch is not seen, as in the 2.2B models.
        seen_edge = self._tile_edge - self._tile_edge % self.patching.patch_side
        if not seen_edge or seen_edge % self.patching.token_side:
            raise CheckpointError(f"max_image_size must be a multiple of {self.patching.token_side}")
        self._tile = Size(seen_edge, seen_edge)

    def lay_out(self, size: Size, is_low_detail: bool) -> ImageLayout:
        tile = self._tile
        num_columns, num_rows = self._grid(self._scaled(size))
        is_whole = is_low_detail or not self.settings.do_image_splitting or num_columns * num_rows == 1
        self.check_cost(1 if is_whole else num_columns * num_rows + 1, tile)
        if is_whole:
            return ImageLayout((tile,), (_BOUNDARY + _WHOLE_IMAGE, _BOUNDARY))
        texts = []
        for row in range(num_rows):
            for column in range(num_columns):
                line_break = "\n" if row > 0 and column == 0 else ""
                texts.append(f"{line_break}{_BOUNDARY}<row_{row + 1}_col_{column + 1}>")
        return ImageLayout((tile,) * (len(texts) + 1), (*texts, f"\n\n{_BOUNDARY}{_WHOLE_IMAGE}", _BOUNDARY))

    def cut(self, image: "Image", layout: ImageLayout) -> "list[Image]":
        """Each resizing starts from the one before, as in training."""
        edge = self._tile_edge
        scaled_size = self._scaled(Size(*image.size))
        image = self.resized(image, scaled_size)
        tiles = []
        if len(layout.tile_sizes) > 1:
            num_columns, num_rows = self._grid(scaled_size)
            image = self.resized(image, Size(num_columns * edge, num_rows * edge))
            for top in range(0, image.height, edge):
                tiles += [image.crop((left, top, left + edge, top + edge)) for left in range(0, image.width, edge)]
        return [tile.crop((0, 0, *self._tile)) for tile in (*tiles, self.resized(image, Size(edge, edge)))]

    def _scaled(self, size: Size) -> Size:
        """Up or down, to the longest edge. The other edge is made even."""
        if not self.settings.do_resize and max(size) <= _MAX_EDGE:
            return size
        width, height = _with_longest_edge(size, self._longest_edge)
        if size.width >= size.height:
            return Size(width, max(1, height + height % 2))
        return Size(max(1, width + width % 2), height)

    def _grid(self, size: Size) -> tuple[int, int]:
        """The columns and the rows of tiles that cover it."""
        edge = self._tile_edge
        width, height = _with_longest_edge(size, ceil(max(size) / edge) * edge)
        return max(1, ceil(width / edge)), max(1, ceil(height / edge))


def _longest_edge(bound: Mapping[str, Any] | None, usual: int) -> int:
    return read_config(_Bound, bound).longest_edge if bound else usual


def _with_longest_edge(size: Size, edge: int) -> Size:
    aspect_ratio = size.width / size.height
    return Size(edge, int(edge / aspect_ratio)) if size.width >= size.height else Size(int(edge * aspect_ratio), edge)
