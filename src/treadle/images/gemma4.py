"""Gemma 4's preprocessing: one tile, scaled up or down to fill a budget of tokens in the image's own shape."""

from dataclasses import dataclass
from math import floor, sqrt
from typing import TYPE_CHECKING, Any

from treadle.errors import CheckpointError
from treadle.images.picture import Size
from treadle.images.processor import ImageLayout, ImageProcessor, ImageSettings
from treadle.models.config import Index, read_config
from treadle.ops import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

# The least and the greatest of the budgets that the models were trained with.
_LOW_DETAIL_TOKENS = 70
_MAX_TOKENS = 1120


@dataclass(frozen=True, kw_only=True)
class Gemma4Settings(ImageSettings):
    """Gemma 4's fields of preprocessor_config.json."""

    do_normalize: bool = False
    max_soft_tokens: int = 280


@dataclass(frozen=True)
class _TextIds:
    """The fields of text_config that decide `filler_id`."""

    pad_token_id: Index = 0
    vocab_size: int = 262144


class Gemma4UnifiedProcessor(ImageProcessor):
    """The `ImageProcessor` of Gemma 4's unified models, whose tower has no layers."""

    placeholder = image_token = "<|image|>"
    settings_type = Gemma4Settings
    usual_mean = 0.0
    usual_deviation = 1.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.settings.max_soft_tokens > _MAX_TOKENS:
            raise CheckpointError(f"max_soft_tokens is {self.settings.max_soft_tokens}; the limit is {_MAX_TOKENS}")

    def lay_out(self, size: Size, is_low_detail: bool) -> ImageLayout:
        budget = self.settings.max_soft_tokens
        if is_low_detail:
            grid = self._grid(size, min(budget, _LOW_DETAIL_TOKENS))
        else:
            grid = self._grid(size, budget) if self.settings.do_resize else self.nearest_grid(size)
        return self.one_tile(grid, "<|image>", "<image|>")

    def _grid(self, size: Size, budget: int) -> Size:
        side = self.patching.token_side
        factor = sqrt(budget * side**2 / (size.width * size.height))
        num_columns, num_rows = (floor(factor * length / side) for length in size)
        if num_rows and num_columns:
            return Size(num_columns, num_rows)
        length = min(max(size) // min(size), budget)
        return Size(length, 1) if size.width >= size.height else Size(1, length)


class Gemma4Processor(Gemma4UnifiedProcessor):
    """The `ImageProcessor` of Gemma 4's other models, which take pixels in another range."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ids = read_config(_TextIds, self.config.get("text_config") or {})
        if self._ids.pad_token_id >= self._ids.vocab_size:
            raise CheckpointError("the model's pad_token_id is outside its vocabulary")

    @property
    def filler_id(self) -> int:
        """Its row of the per-layer embeddings is not replaced."""
        return self._ids.pad_token_id

    def normalised(self, tile: "Image") -> Floats:
        """The tower takes values from -1 to 1."""
        return 2 * (super().normalised(tile) - 0.5)
