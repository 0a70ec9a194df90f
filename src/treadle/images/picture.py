"""An image that a caller has given. It is kept as it came, and decoded again when the encoder needs its pixels."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Picture:
    # A SHA-256 of its content.
    digest: bytes
    # As a person sees it, so after any rotation.
    size: Size
    # Returns it in RGB.
    decode: Callable[[], "Image"]
    # It is to take one tile, and as few tokens as that can have.
    is_low_detail: bool = False


def read_picture(given: Any) -> Picture:
    """Takes a Pillow image, or the bytes of a file."""
    from PIL import Image

    if isinstance(given, Picture):
        return given
    if isinstance(given, bytes):
        given = Image.open(io.BytesIO(given))
    if not isinstance(given, Image.Image):
        raise InvalidRequestError(f"an image cannot be read from a {type(given).__name__}", "multi_modal_data")
    pixels = given.convert("RGB")
    digest = hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest()
    return Picture(digest, Size(*pixels.size), lambda: pixels)
