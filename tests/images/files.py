"""Makes image files, and reads them as an engine would."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from treadle import EngineArgs
from treadle.images.reader import ImageReader

RED, GREEN, BLUE, WHITE = (200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)


def reader(**options):
    return ImageReader(EngineArgs("unused", **options).image_config())


def read(given, **options):
    return reader(**options).read([given], "images")[0]


def seen(given, **options):
    picture = read(given, **options)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image).astype(int)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def quarters():
    """48 by 32, and unlike itself under any turn or mirroring."""
    return np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(16, axis=0).repeat(24, axis=1)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(width, height, depth=8, colour_type=0, rows=b"", before=b"", after=b""):
    """Without rows it has only a header, so any attempt to decode it fails as one cut short."""
    header = png_chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(rows) if rows else b"")
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + png_chunk(b"IEND", b"")
