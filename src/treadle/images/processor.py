"""What the processors of all families that see have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from treadle.errors import CheckpointError, ConfigError
from treadle.images.picture import Size
from treadle.models.config import Index, read_config
from treadle.models.vision.tower import Patching
from treadle.ops import Floats
from treadle.text.processor import Processor
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

_NUM_CHANNELS = 3
# Pillow's filters are numbered from 0.
_NUM_FILTERS = 6
BICUBIC = 3
LANCZOS = 1


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """The fields of preprocessor_config.json that all families have. Each adds its own, and changes defaults."""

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
    # The token that stands at each position of a tile.
    image_token: ClassVar[str]
    settings_type: ClassVar[type[ImageSettings]]

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: Mapping[str, Any],
        patching: Patching,
        stored_settings: Mapping[str, Any],
        overrides: Mapping[str, Any],
    ) -> None:
        """`config` is the whole of config.json, and `overrides` are the caller's `mm_processor_kwargs`."""
        super().__init__(tokenizer)
        known = {"image_mean", "image_std", *(each.name for each in fields(self.settings_type))}
        if unknown := overrides.keys() - known:
            raise ConfigError(f"{min(unknown)!r:.60} is not supported; these are: {', '.join(sorted(known))}")
        given = {**stored_settings, **overrides}
        self.config = config
        self.patching = patching
        self.settings: Any = read_config(self.settings_type, given)
        if self.settings.resample >= _NUM_FILTERS:
            raise CheckpointError(f"the model's image settings have an unknown resample: {self.settings.resample}")
        self._mean = _per_channel(given, "image_mean")
        self._deviation = _per_channel(given, "image_std")
        if not self._deviation.all():
            raise CheckpointError("the model's image settings have an image_std of 0")

    @property
    def identity(self) -> str:
        """Covers all that decides a tile's values, but for the image and its layout."""
        return repr((type(self).__name__, self.settings, self._mean.tolist(), self._deviation.tolist()))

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

    def resized(self, image: "Image", size: Size) -> "Image":
        return image.resize(size, self.settings.resample)

    def normalised(self, tile: "Image") -> Floats:
        """As [row, column, channel]."""
        levels = np.arange(256)[:, None].repeat(_NUM_CHANNELS, axis=1)
        values = (levels * self.settings.rescale_factor if self.settings.do_rescale else levels).astype(np.float32)
        if self.settings.do_normalize:
            values = (values - self._mean) / self._deviation
        return np.asarray(values[np.asarray(tile), np.arange(_NUM_CHANNELS)])


def _per_channel(settings: Mapping[str, Any], name: str) -> Floats:
    given = settings.get(name)
    try:
        values = np.broadcast_to(np.asarray(0.5 if given is None else given, np.float32), _NUM_CHANNELS)
    except (TypeError, ValueError):
        values = np.full(1, np.nan, np.float32)
    if not np.isfinite(values).all():
        raise CheckpointError(f"the model's image settings have an unusable {name}: {given!r:.60}")
    return values
