"""Opens an image file without decoding it. Only the common formats are opened, none of which runs a program."""

import importlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from time import thread_time
from typing import NamedTuple

from PIL import ExifTags, Image, ImageFile

from treadle.errors import TreadleError
from treadle.images.exif import with_orientation_only
from treadle.images.picture import Size, UnreadableImageError


class _Format(NamedTuple):
    """How a file format is recognised and opened."""

    # Matches the start of a file.
    signature: bytes
    # As Pillow spells it in the names of a module and its class. None if the format is only refused by name.
    plugin: str | None = None


_FORMATS = {
    "JPEG": _Format(rb"\xff\xd8\xff", "Jpeg"),
    "PNG": _Format(rb"\x89PNG", "Png"),
    "WebP": _Format(rb"RIFF....WEBP", "WebP"),
    "GIF": _Format(rb"GIF8[79]a", "Gif"),
    "BMP": _Format(rb"BM", "Bmp"),
    "TIFF": _Format(rb"II[*+]\0|MM\0[*+]", "Tiff"),
    "AVIF": _Format(rb"....ftyp(....){0,8}avi[fs]", "Avif"),
    "HEIC": _Format(rb"....ftyp(he[iv]|m[is]f1)"),
    "video": _Format(rb"....ftyp|\x1aE\xdf\xa3"),
    "JPEG XL": _Format(rb"\xff\x0a|....JXL "),
    "JPEG 2000": _Format(rb"\xffO\xffQ|....jP  "),
    "PDF": _Format(rb"\s*%PDF"),
    "PostScript": _Format(rb"%!|\xc5\xd0\xd3\xc6"),
    "HTML": _Format(rb"(\xef\xbb\xbf)?\s*<(?i:!doctype html|html)"),
    "SVG": _Format(rb"(\xef\xbb\xbf)?\s*(<.*)?<svg"),
}
_SIGNATURE_BYTES = 1024
_SUPPORTED = ", ".join(name for name, each in _FORMATS.items() if each.plugin)
# Each scan is a pass over the whole image, and may take ten bytes of the file. Encoders write about ten.
_MAX_JPEG_SCANS = 100
_JPEG_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e]")
_MAX_READS = 200_000
_BYTES_PER_READ = 2048
_MAX_HEADER_SECONDS = 2
# The type of an AVIF file's item of EXIF data. The format keeps its orientation elsewhere.
_AVIF_EXIF_ITEM = re.compile(rb"(infe(?:.{8}|.{10}))Exif", re.DOTALL)


class _BoundedFile(io.BytesIO):
    """Pillow parses in Python, so a file of countless tiny or overlapping parts would take minutes or gigabytes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads_left = _MAX_READS + 4 * len(data) // _BYTES_PER_READ
        # In this thread's CPU time.
        self.deadline: float | None = thread_time() + _MAX_HEADER_SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._reads_left -= 1 + len(data) // _BYTES_PER_READ
        if self._reads_left < 0 or (self.deadline is not None and thread_time() > self.deadline):
            raise UnreadableImageError("its file is in too many parts")
        return data


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Pillow raises errors of many kinds for a damaged file."""
    try:
        yield
    except (TreadleError, MemoryError):
        raise
    except Exception as error:
        raise UnreadableImageError(f"it is damaged or cut short ({error!s:.100})") from None


def open_file(data: bytes) -> ImageFile.ImageFile:
    """`Image.open` is not used, since it warns of large images, and a warning cannot be silenced for one thread."""
    name = _format_of(data)
    plugin = _FORMATS[name].plugin
    if plugin is None:
        raise UnreadableImageError(f"it is {name}, which is not supported; these are: {_SUPPORTED}")
    try:
        module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    except ImportError:
        module = None
    if module is None or not getattr(module, "SUPPORTED", True):
        raise UnreadableImageError(f"it is {name}, which the installed Pillow cannot read")
    if name == "JPEG" and any(islice(_JPEG_SCAN.finditer(data), _MAX_JPEG_SCANS, None)):
        raise UnreadableImageError(f"it has more than {_MAX_JPEG_SCANS} scans")
    with refusing_damage():
        if name == "GIF":
            _check_pillows_limit(_gif_size(data), name)
        file = _BoundedFile(_AVIF_EXIF_ITEM.sub(rb"\1skip", data) if name == "AVIF" else data)
        try:
            image = with_orientation_only(getattr(module, f"{plugin}ImageFile"))(file)
        except Image.DecompressionBombError:
            raise _over_pillows_limit(name) from None
        file.deadline = None
        if name == "TIFF":
            _check_pillows_limit(stored_size(image), name)
    if any(tile[0] == "bmp_rle" for tile in image.tile):
        raise UnreadableImageError("it is a run-length BMP, which is not supported")
    return image


def stored_size(image: Image.Image) -> Size:
    """What decoding has to make room for. A TIFF file's tiles may be larger than its image."""
    tags = getattr(image, "tag_v2", {})
    tile = Size(tags.get(ExifTags.Base.TileWidth, 0), tags.get(ExifTags.Base.TileLength, 0))
    return max(Size(*image.size), tile, key=lambda size: size.width * size.height)


def _format_of(data: bytes) -> str:
    for name, each in _FORMATS.items():
        if re.match(each.signature, data[:_SIGNATURE_BYTES], re.DOTALL):
            return name
    raise UnreadableImageError(f"it is in none of these formats: {_SUPPORTED}" if data else "it is empty")


def _gif_size(data: bytes) -> Size:
    """The first frame may reach beyond the size in the header, and Pillow makes room for it on opening the file."""
    file = _BoundedFile(data)
    width, height, flags = struct.unpack("<6x2HB2x", file.read(13))
    if flags & 0x80:
        file.read(6 << (flags & 7))
    while (introducer := file.read(1)[0]) != ord(","):
        if introducer == ord("!"):
            file.read(1)
            while length := file.read(1)[0]:
                file.read(length)
    left, top, frame_width, frame_height = struct.unpack("<4H", file.read(8))
    return Size(max(width, left + frame_width), max(height, top + frame_height))


def _check_pillows_limit(size: Size, name: str) -> None:
    """For the formats whose plugins would warn by themselves."""
    if Image.MAX_IMAGE_PIXELS is not None and size.width * size.height > Image.MAX_IMAGE_PIXELS:
        raise _over_pillows_limit(name)


def _over_pillows_limit(name: str) -> UnreadableImageError:
    return UnreadableImageError(f"it has more than the {Image.MAX_IMAGE_PIXELS} pixels that Pillow allows in {name}")
