"""The families that see, by the `model_type` of their whole checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle.images.gemma3 import Gemma3Processor
from treadle.images.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from treadle.images.processor import ImageProcessor
from treadle.images.qwen3_5 import Qwen35Processor
from treadle.images.smolvlm import SmolVlmProcessor
from treadle.models.vision import gemma3, gemma4, gemma4_unified, qwen3_5, smolvlm
from treadle.models.vision.tower import Tower


class VisionFamily(NamedTuple):
    # Takes the whole of config.json, and the width of the text model.
    build_tower: Callable[[Mapping[str, Any], int], Tower]
    processor_type: type[ImageProcessor]


VISION_FAMILIES = {
    "gemma3": VisionFamily(gemma3.build, Gemma3Processor),
    "gemma4": VisionFamily(gemma4.build, Gemma4Processor),
    "gemma4_unified": VisionFamily(gemma4_unified.build, Gemma4UnifiedProcessor),
    "idefics3": VisionFamily(smolvlm.build, SmolVlmProcessor),
    "qwen3_5": VisionFamily(qwen3_5.build, Qwen35Processor),
    "qwen3_5_moe": VisionFamily(qwen3_5.build, Qwen35Processor),
    "smolvlm": VisionFamily(smolvlm.build, SmolVlmProcessor),
}
