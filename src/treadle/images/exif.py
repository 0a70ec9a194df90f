"""Keeps all of a file's EXIF data from Pillow, but its orientation.

Pillow copies the value of every tag. Thousands of tags may share one long value, so a small file could take gigabytes.
"""

import functools
import struct
from contextlib import suppress

from PIL import ExifTags, Image, ImageFile, TiffTags

_PREFIX = b"Exif\0\0"
# Where ImageMagick keeps it in a PNG file: in hexadecimal, after three lines.
_PNG_TEXT_KEY = "Raw profile type exif"
_ENTRY_BYTES = 12


@functools.cache
def with_orientation_only(file_type: type[ImageFile.ImageFile]) -> type[ImageFile.ImageFile]:
    class OrientedFile(file_type):  # type: ignore[misc, valid-type]
        def getexif(self) -> Image.Exif:
            with suppress(ValueError):
                if text := self.info.pop(_PNG_TEXT_KEY, None):
                    self.info.setdefault("exif", bytes.fromhex(text.split("\n", 3)[-1]))
            if "exif" in self.info:
                self.info["exif"] = _orientation_only(self.info["exif"])
            exif: Image.Exif = super().getexif()
            return exif

    return OrientedFile


def _orientation_only(data: bytes) -> bytes:
    exif = Image.Exif()
    with suppress(struct.error):
        # A PNG file may have the prefix twice.
        data = data.removeprefix(_PREFIX).removeprefix(_PREFIX)
        order = "<" if data.startswith(b"II") else ">"
        (start,) = struct.unpack_from(f"{order}I", data, 4)
        (num_entries,) = struct.unpack_from(f"{order}H", data, start)
        for offset in range(start + 2, start + 2 + num_entries * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}2H", data, offset)
            if tag == ExifTags.Base.Orientation:
                (value,) = struct.unpack_from(order + ("I" if kind == TiffTags.LONG else "H"), data, offset + 8)
                exif[tag] = value & 0xFFFF
                break
    return exif.tobytes()
