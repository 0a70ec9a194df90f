"""What the processors of all families that see have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from treadle.errors import CheckpointError, ConfigError, InvalidRequestError
from treadle.images.picture import Size
from treadle.models.config import Index, read_config
from treadle.models.vision.tower import NUM_CHANNELS, Patching
from treadle.ops import Floats
from treadle.text.processor import Processor
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's filters are numbered from 0.
_NUM_FILTERS = 6
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3
# What one image may cost. The encoder's activations grow with a tile's patches, and all the tiles are cut at once.
_MAX_PATCHES = 1 << 14
_MAX_TILES = 256
_MAX_PIXELS = 1 << 25
# Pillow's filters take memory in proportion to a side, so one that is longer is first reduced by a whole factor.
_MAX_FILTERED_SIDE = 1 << 15
# Far above the 255 of a level that is not scaled, and far below what would overflow in the encoder.
_MAX_VALUE = 1e4
# These cannot change an image's tokens.
_HARMLESS = {
    *("audio_kwargs", "do_convert_rgb", "do_sample_frames", "fps", "max_frames", "min_frames", "num_frames"),
    *("return_tensors", "use_fast", "videos_kwargs"),
}


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The fields of preprocessor_config.json that all families have. Each adds its own, and changes defaults."""

    do_resize: bool = True
    resample: Index = BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True


class ImageLayout(NamedTuple):
    """What takes the place of one image in a prompt. A tile is what the encoder takes at once."""

    tile_sizes: tuple[Size, ...]
    # The text before each tile's tokens, and that after the last tile's.
    texts: tuple[str, ...]


class ImageProcessor(Processor, ABC):
    """A family's preprocessing. `lay_out` needs only an image's size, so a cached image is never resized."""

    # What the chat template writes for an image.
    placeholder: ClassVar[str]
    # What it writes before and after that.
    frame: ClassVar[tuple[str, str]] = ("", "")
    # The token that stands at each position of a tile.
    image_token: ClassVar[str]
    settings_type: ClassVar[type[ImageSettings]]
    # For settings that have no `image_mean` or `image_std`.
    usual_mean: ClassVar[float] = 0.5
    usual_deviation: ClassVar[float] = 0.5

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: Mapping[str, Any],
        patching: Patching,
        stored_settings: Mapping[str, Any],
        overrides: Mapping[str, Any],
        request_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """`config` is all of config.json. The overrides are the engine's `mm_processor_kwargs` and a request's."""
        super().__init__(tokenizer)
        self.config = config
        self.patching = patching
        for_engine, for_request = (
            self._checked(each, stored_settings) for each in (overrides, request_overrides or {})
        )
        given = self.merged(stored_settings, for_engine, for_request)
        self.settings: Any = read_config(self.settings_type, given)
        self._max_patches = self.max_patches(read_config(self.settings_type, self.merged(stored_settings, for_engine)))
        if self.settings.resample >= _NUM_FILTERS:
            raise CheckpointError(f"the model's image settings have an unknown resample: {self.settings.resample}")
        self._values = self._values_of_levels(given)

    @cached_property
    def identity(self) -> str:
        """Covers all that decides a tile's values, but for the image and its layout."""
        return hashlib.sha256(repr((type(self).__name__, self.settings)).encode() + self._values.tobytes()).hexdigest()

    @property
    def filler_id(self) -> int:
        """The id that the model is given at a tile's positions. Its embedding is replaced."""
        return 0

    @abstractmethod
    def lay_out(self, size: Size, is_low_detail: bool) -> ImageLayout:
        """The sides of each tile are multiples of `patching.token_side`."""

    def cut(self, image: "Image", layout: ImageLayout) -> "list[Image]":
        """The tiles. In most families there is one, which is the whole image."""
        return [self.resized(image, size) for size in layout.tile_sizes]

    def normalised(self, tile: "Image") -> Floats:
        """As [row, column, channel]."""
        return np.asarray(self._values[np.asarray(tile), np.arange(NUM_CHANNELS)])

    def merged(self, stored: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A null leaves a setting as it was."""
        return {name: value for each in (stored, *overrides) for name, value in each.items() if value is not None}

    def max_patches(self, own_settings: Any) -> int:
        """Of a tile, whatever a request asks for. `own_settings` are the engine's."""
        return _MAX_PATCHES

    def check_cost(self, num_tiles: int, tile_size: Size) -> None:
        """Refuses an image that its settings would make too large for memory."""
        num_pixels = tile_size.width * tile_size.height
        for count, limit, unit in (
            (num_pixels // self.patching.patch_side**2, self._max_patches, "patches in a tile"),
            (num_tiles, _MAX_TILES, "tiles"),
            (num_tiles * num_pixels, _MAX_PIXELS, "pixels in its tiles"),
        ):
            if count > limit:
                raise InvalidRequestError(
                    f"with these mm_processor_kwargs an image would have {count} {unit}; the limit is {limit}",
                    "mm_processor_kwargs",
                )

    def nearest_grid(self, size: Size) -> Size:
        """The tokens of an image that is not to be resized. It still is, a little, unless they fit it exactly."""
        return Size(*(max(1, round(length / self.patching.token_side)) for length in size))

    def one_tile(self, grid: Size, opening: str, closing: str) -> ImageLayout:
        """`grid` is in tokens. A side is squeezed if the tower has no positions for it."""
        patching = self.patching
        longest = max(1, patching.max_side // patching.merge_side) if patching.max_side else max(grid)
        size = Size(*(min(count, longest) * patching.token_side for count in grid))
        self.check_cost(1, size)
        return ImageLayout((size,), (opening, closing))

    def resized(self, image: "Image", size: Size) -> "Image":
        if max(image.size) > _MAX_FILTERED_SIDE and image.size != size:
            image = image.reduce((ceil(image.width / _MAX_FILTERED_SIDE), ceil(image.height / _MAX_FILTERED_SIDE)))
        return image.resize(size, self.settings.resample)

    def _checked(self, overrides: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """transformers also takes them under `images_kwargs`."""
        flat = dict(overrides)
        if isinstance(flat.get("images_kwargs"), Mapping):
            flat.update(flat.pop("images_kwargs"))
        known = {"image_mean", "image_std", *(each.name for each in fields(self.settings_type))}
        for name, value in flat.items():
            if name not in known | _HARMLESS and value not in (None, stored.get(name)):
                raise ConfigError(f"{name!r:.60} is not supported; these are: {', '.join(sorted(known))}")
        return flat

    def _values_of_levels(self, given: Mapping[str, Any]) -> Floats:
        """As [level, channel]."""
        levels = np.arange(256)[:, None].repeat(NUM_CHANNELS, axis=1)
        with np.errstate(all="ignore"):
            values = (levels * self.settings.rescale_factor if self.settings.do_rescale else levels).astype(np.float32)
            if self.settings.do_normalize:
                values -= _per_channel(given, "image_mean", self.usual_mean)
                values /= _per_channel(given, "image_std", self.usual_deviation)
        if not (np.abs(values) <= _MAX_VALUE).all():
            raise CheckpointError(f"rescale_factor, image_mean and image_std give pixels values beyond {_MAX_VALUE:g}")
        return values


def _per_channel(settings: Mapping[str, Any], name: str, usual: float) -> Floats:
    given = settings.get(name, usual)
    try:
        return np.broadcast_to(np.asarray(given, np.float32), NUM_CHANNELS)
    except (OverflowError, TypeError, ValueError):
        raise CheckpointError(f"the model's image settings have an unusable {name}: {given!r:.60}") from None
