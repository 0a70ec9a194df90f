"""The families that see, by the `model_type` of their whole checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle.images.processor import ImageProcessor
from treadle.images.smolvlm import SmolVlmProcessor
from treadle.models.vision import smolvlm
from treadle.models.vision.tower import Tower


class VisionFamily(NamedTuple):
    # Takes the whole of config.json, and the width of the text model.
    build_tower: Callable[[Mapping[str, Any], int], Tower]
    processor_type: type[ImageProcessor]


VISION_FAMILIES = {
    "idefics3": VisionFamily(smolvlm.build, SmolVlmProcessor),
    "smolvlm": VisionFamily(smolvlm.build, SmolVlmProcessor),
}
