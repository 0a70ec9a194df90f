"""Gemma 3's preprocessing: the whole image as one square tile and, with pan and scan, slices of it as more."""

from dataclasses import dataclass
from math import ceil, floor
from typing import TYPE_CHECKING, Any

from treadle.errors import CheckpointError
from treadle.images.picture import Size
from treadle.images.processor import BILINEAR, ImageLayout, ImageProcessor, ImageSettings
from treadle.models.config import Index, read_config
from treadle.models.vision.siglip import SiglipConfig
from treadle.models.vision.tower import vision_config_of

if TYPE_CHECKING:
    from PIL.Image import Image

_OPENING = "\n\n<start_of_image>"
_CLOSING = "<end_of_image>\n\n"


@dataclass(frozen=True, kw_only=True)
class Gemma3Settings(ImageSettings):
    """Gemma 3's fields of preprocessor_config.json."""

    resample: Index = BILINEAR
    # A `height` and a `width`, which can only be the tower's.
    size: dict | None = None  # type: ignore[type-arg]
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2


class Gemma3Processor(ImageProcessor):
    """The `ImageProcessor` of Gemma 3."""

    placeholder = "<start_of_image>"
    image_token = "<image_soft_token>"
    settings_type = Gemma3Settings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        edge = read_config(SiglipConfig, vision_config_of(self.config)).image_size
        if any(each not in (edge, None) for each in (self.settings.size or {}).values()):
            raise CheckpointError(f"the size of an image can only be {edge} by {edge} for this model")
        self._tile = Size(edge, edge)

    def lay_out(self, size: Size, is_low_detail: bool) -> ImageLayout:
        num_crops = 0 if is_low_detail else self._num_crops(size)
        self.check_cost(1 + num_crops, self._tile)
        if not num_crops:
            return ImageLayout((self._tile,), (_OPENING, _CLOSING))
        # The model was trained with these very words.
        texts = (
            f"Here is the original image {_OPENING}",
            f"{_CLOSING} and here are some crops to help you see better {_OPENING}",
            *[f"{_CLOSING} {_OPENING}"] * (num_crops - 1),
            _CLOSING,
        )
        return ImageLayout((self._tile,) * (1 + num_crops), texts)

    def cut(self, image: "Image", layout: ImageLayout) -> "list[Image]":
        tiles = [self.resized(image, self._tile)]
        num_crops = len(layout.tile_sizes) - 1
        length = max(image.size)
        for index in range(num_crops):
            step = ceil(length / num_crops)
            # In a tiny image, the steps may pass its end.
            start = min(index * step, length - 1)
            end = min(start + step, length)
            box = (start, 0, end, image.height) if image.width >= image.height else (0, start, image.width, end)
            tiles.append(self.resized(image.crop(box), self._tile))
        return tiles

    def _num_crops(self, size: Size) -> int:
        """The longer side is cut into nearly square crops, unless they would be too small."""
        settings: Gemma3Settings = self.settings
        shorter, longer = sorted(size)
        if not settings.do_pan_and_scan or longer / shorter < settings.pan_and_scan_min_ratio_to_activate:
            return 0
        count = min(floor(longer / shorter + 0.5), longer // settings.pan_and_scan_min_crop_size)
        count = min(max(2, count), settings.pan_and_scan_max_num_crops)
        return count if min(ceil(longer / count), shorter) >= settings.pan_and_scan_min_crop_size else 0
