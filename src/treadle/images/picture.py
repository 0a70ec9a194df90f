"""An image that a caller has given. It is kept as it came, and decoded again when the encoder needs its pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from treadle.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image


class Size(NamedTuple):
    """The extent of an image or a tile, in pixels or in tokens."""

    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that has been checked, and the means to get its pixels."""

    # A SHA-256 of its content.
    digest: bytes
    # As a person sees it, so after any rotation.
    size: Size
    # Returns it in RGB.
    decode: Callable[[], "Image"]
    # It is to take one tile, and as few tokens as that can have.
    is_low_detail: bool = False


class UnreadableImageError(InvalidRequestError):
    """One image is at fault. The message is a clause about "it", since only the caller knows which image that is."""
