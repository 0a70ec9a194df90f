"""Turns a decoded image into what a person sees of it: upright, in 8-bit RGB, and on a white page."""

import io
import itertools
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from treadle.images.picture import Size

# By EXIF orientation. From 5 on, the sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5
_PREMULTIPLIED_MODES = {"La": "LA", "RGBa": "RGBA"}
# Models are trained on images whose profiles were ignored, so a profile is applied only if it moves middling colours
# by more levels than this, on average. Display P3 and Adobe RGB do not; ProPhoto RGB and linear light do.
_PLAIN_SHIFT = 16
_MIDDLING_COLOURS = np.array([list(itertools.product((64, 128, 192), repeat=3))], np.uint8)


def as_seen(image: Image.Image) -> Image.Image:
    """The image is loaded, and is not changed. A plain one is returned itself."""
    turn = _TURNS.get(_orientation(image))
    coloured = in_rgb(image)
    return coloured if turn is None else coloured.transpose(turn)


def size_as_seen(image: Image.Image) -> Size:
    return Size(image.height, image.width) if _orientation(image) >= _FIRST_SIDEWAYS else Size(*image.size)


def in_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.mode in _PREMULTIPLIED_MODES:
        image = image.convert(_PREMULTIPLIED_MODES[image.mode])
    colour_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    opacity = None
    if image.has_transparency_data:
        image = _in_mode(image, "RGBA")
        opacity = image.getchannel("A")
    colours = _in_mode(image, colour_mode)
    colours = _in_mode(_in_srgb(colours, profile) if profile else colours, "RGB")
    if opacity is None:
        return colours
    page = Image.new("RGB", image.size, "white")
    page.paste(colours, mask=opacity)
    return page


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _orientation(image: Image.Image) -> int:
    # Viewers pass over damaged EXIF data, for which Pillow raises errors of many kinds.
    with suppress(Exception):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TURNS:
            return int(orientation)
    return 1


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit image nearly all white."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F":
        values = np.nan_to_num(values)
        levels = np.rint(values.clip(0, 1) * 255 if values.max() <= 1 else values.clip(0, 255))
    elif image.mode == "I":
        # The mode does not say how many of its 32 bits are used.
        levels = values.clip(0) >> next(shift for shift in (0, 8, 23) if values.max() >> shift < 256)
    else:
        levels = values >> (4 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 8)
    levels = levels.astype(np.uint8)
    is_zero_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    grey = Image.fromarray(255 - levels if is_zero_white else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """As in a viewer, a profile that is damaged, or is for another kind of image, is passed over."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), image.mode, "RGB")
    except (ImageCms.PyCMSError, ImportError):
        return image
    if image.mode != "CMYK":
        sample = Image.fromarray(_MIDDLING_COLOURS).convert(image.mode)
        shifts = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
        if np.abs(shifts).mean() <= _PLAIN_SHIFT:
            return image
    return transform.apply(image)
