"""The families that see, by the `model_type` of their whole checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle.checkpoint.vision import VisionFiles
from treadle.images.gemma3 import Gemma3Processor
from treadle.images.gemma4 import Gemma4Processor, Gemma4UnifiedProcessor
from treadle.images.processor import ImageProcessor
from treadle.images.qwen3_5 import Qwen35Processor
from treadle.images.smolvlm import SmolVlmProcessor
from treadle.models.vision import gemma3, gemma4, gemma4_unified, qwen3_5, smolvlm
from treadle.models.vision.tower import Tower
from treadle.text.tokenizer import Tokenizer


class VisionFamily(NamedTuple):
    """The code for one kind of vision encoder."""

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


class Vision(NamedTuple):
    """One checkpoint's vision encoder, as far as it is known without reading a weight."""

    files: VisionFiles
    tower: Tower
    processor_type: type[ImageProcessor]

    def processor(self, tokenizer: Tokenizer, *overrides: Mapping[str, Any]) -> ImageProcessor:
        """`overrides` are the engine's `mm_processor_kwargs`, and then perhaps a request's."""
        files = self.files
        return self.processor_type(tokenizer, files.config, self.tower.patching, files.image_settings, *overrides)


def build_vision(files: VisionFiles, text_width: int) -> Vision | str:
    """If the encoder's family is not supported, it returns a sentence that says so."""
    model_type = str(files.config.get("model_type"))
    if model_type not in VISION_FAMILIES:
        return f"the vision encoder of {model_type!r} is not supported; these are: {', '.join(VISION_FAMILIES)}"
    build_tower, processor_type = VISION_FAMILIES[model_type]
    return Vision(files, build_tower(files.config, text_width), processor_type)
