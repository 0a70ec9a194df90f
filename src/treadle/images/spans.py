"""Where a prompt's images lie among its tokens."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.images.picture import Picture, Size
from treadle.ops import Floats

if TYPE_CHECKING:
    from treadle.images.processor import ImageLayout, ImageProcessor
    from treadle.models.vision.tower import Tower


@dataclass(frozen=True, eq=False)
class Tile:
    """What the encoder takes at once: an image, or a part of one. It holds no pixels."""

    picture: Picture
    processor: "ImageProcessor"
    layout: "ImageLayout"
    index: int
    # A hash of the encoder's weights and arithmetic, once its request has been admitted.
    encoder_identity: str = ""

    @property
    def size(self) -> Size:
        """In pixels."""
        return self.layout.tile_sizes[self.index]

    @cached_property
    def grid(self) -> Size:
        """In tokens."""
        width, height = self.size
        side = self.processor.patching.token_side
        return Size(width // side, height // side)

    @property
    def num_tokens(self) -> int:
        return self.grid.width * self.grid.height

    @cached_property
    def key(self) -> bytes:
        """A hash of all that decides its vectors."""
        parts = (self.encoder_identity, self.processor.identity, self.picture.digest, self.layout, self.index)
        return hashlib.sha256(repr(parts).encode()).digest()


def tiles_of(picture: Picture, processor: "ImageProcessor") -> list[Tile]:
    layout = processor.lay_out(picture.size, picture.is_low_detail)
    return [Tile(picture, processor, layout, index) for index in range(len(layout.tile_sizes))]


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """The positions of one tile's tokens."""

    start: int
    tile: Tile

    @property
    def end(self) -> int:
        return self.start + self.tile.num_tokens


@dataclass(frozen=True)
class PromptImages:
    """A prompt's spans, in order, and how the text model treats them."""

    spans: tuple[ImageSpan, ...]
    # The tokens of a span all see each other, so a step has to compute it to its end.
    are_seen_whole: bool
    # A span's tokens are placed by their row and column, and the text after it counts on from its longer side.
    have_axes: bool
    # The network that will encode them, once their request has been admitted.
    tower: "Tower | None" = field(default=None, repr=False, compare=False)

    @property
    def end(self) -> int:
        return self.spans[-1].end

    def overlapping(self, start: int, end: int) -> Iterator[ImageSpan]:
        if start < min(end, self.end):
            yield from (span for span in self.spans if span.start < end and span.end > start)

    @cached_property
    def keys_by_position(self) -> dict[int, bytes]:
        return {span.start: span.tile.key for span in self.spans}

    def positions_saved(self, position: int) -> int:
        """With axes: how far the rope's position lags behind this one, for the spans that have ended by then."""
        ended = (span.tile for span in self.spans if span.end <= position)
        return sum(tile.num_tokens - max(tile.grid) for tile in ended) if self.have_axes else 0


@dataclass(eq=False)
class EncodedImages:
    """A prompt's images while it is served. The sequences of a request share this object."""

    prompt: PromptImages
    # The vectors that the encoder has made for the next steps. A span is dropped once it is computed.
    vectors: dict[ImageSpan, Floats] = field(default_factory=dict)

    def fit_chunk(self, start: int, count: int) -> int:
        """How many tokens a chunk of about `count` can have: fewer, perhaps none, or else up to the end of a span."""
        end = start + count
        for span in self.prompt.overlapping(start, end):
            if span not in self.vectors:
                return max(0, span.start - start)
            if self.prompt.are_seen_whole and span.end > end:
                return span.start - start if span.start > start else span.end - start
        return count
