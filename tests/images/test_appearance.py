"""Each kind of image gives what a person sees of it."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin, features

from tests.images.files import RED, WHITE, noise, png_chunk, png_file, quarters, read, saved, seen
from treadle import InvalidRequestError

pytestmark = pytest.mark.filterwarnings("error")
ORIENTATION = 0x0112
# How a camera stores an upright scene, from where the EXIF standard puts the first row and the first column.
STORED_BY_ORIENTATION = {
    1: lambda scene: scene,
    2: lambda scene: scene[:, ::-1],
    3: lambda scene: scene[::-1, ::-1],
    4: lambda scene: scene[::-1],
    5: lambda scene: scene.swapaxes(0, 1),
    6: lambda scene: scene[:, ::-1].swapaxes(0, 1),
    7: lambda scene: scene[::-1, ::-1].swapaxes(0, 1),
    8: lambda scene: scene[::-1].swapaxes(0, 1),
}
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * ("avif" in features.get_supported_modules())]


@pytest.fixture(params=["file", "pillow"])
def shown(request):
    """A file, and a Pillow image that the caller opened from it, get the same treatment."""
    return seen if request.param == "file" else lambda data: seen(Image.open(io.BytesIO(data)))


def assert_like(pixels, expected):
    """For lossy formats. Any two of the quarters differ by over 100 on average."""
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 6


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x010F] = "A maker of cameras"
    exif[ORIENTATION] = orientation
    return exif


@pytest.mark.parametrize("format", FORMATS)
def test_all_eight_orientations_come_upright(shown, format):
    for orientation, store in STORED_BY_ORIENTATION.items():
        data = saved(store(quarters()), format, exif=exif_with(orientation), quality=95, compression="jpeg")
        assert_like(shown(data), quarters())


def test_an_orientation_is_found_wherever_it_is_kept(shown):
    stored = STORED_BY_ORIENTATION[6](quarters())
    exif = exif_with(6).tobytes()
    little_endian_long = b"Exif\0\0II*\0" + struct.pack("<IH2H3I", 8, 1, ORIENTATION, 4, 1, 6, 0)
    text = PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif)}\n{exif[:9].hex()}\n{exif[9:].hex()}\n")
    rows = b"".join(b"\0" + row.tobytes() for row in stored)
    for data in (
        saved(stored, "JPEG", exif=little_endian_long, quality=95),
        saved(stored, "JPEG", xmp=b'<x tiff:Orientation="6"/>', quality=95),
        saved(stored, "MPO", exif=exif, quality=95, save_all=True, append_images=[Image.new("RGB", (8, 8))]),
        saved(stored, "TIFF", exif=exif),
        saved(stored, pnginfo=text),
        png_file(32, 48, colour_type=2, rows=rows, after=png_chunk(b"eXIf", exif[6:])),
    ):
        assert_like(shown(data), quarters())


def test_damaged_exif_data_and_profiles_are_passed_over():
    for options in (
        {"exif": b"Exif\0\0rubbish"},
        {"exif": exif_with(6).tobytes()[:20]},
        {"exif": exif_with(9)},
        {"icc_profile": b"rubbish"},
        {"icc_profile": cmyk_profile()},
    ):
        assert_like(seen(saved(quarters(), "JPEG", quality=95, **options)), quarters())


@pytest.mark.parametrize("format", [*FORMATS, "BMP", "GIF"])
def test_a_plain_image_has_the_pixels_that_transformers_gets(shown, format):
    from transformers.image_utils import load_image

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for options in ({}, {"icc_profile": srgb}, {"icc_profile": rgb_profile(DISPLAY_P3, 2.2)}):
        data = saved(noise(20, 30, 3), format, **options)
        assert np.array_equal(shown(data), load_image(Image.open(io.BytesIO(data))))


def test_what_is_transparent_lies_on_white(shown):
    rgba = np.array([[(*RED, 255), (0, 0, 0, 0), (0, 0, 0, 128)]], np.uint8)
    for data in (saved(rgba), saved(rgba, "WEBP", lossless=True), saved(rgba, "TIFF")):
        assert np.array_equal(shown(data), [[RED, WHITE, (127,) * 3]])
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([*RED, 1, 1, 1, 0, 0, 0])
    assert np.array_equal(shown(saved(palette, transparency=bytes([255, 0, 128]))), [[RED, WHITE, (127,) * 3]])
    for format in ("PNG", "GIF"):
        assert np.array_equal(shown(saved(palette, format, transparency=1)), [[RED, WHITE, (0, 0, 0)]])
    assert np.array_equal(shown(saved(rgba[:, :2, :3], transparency=(0, 0, 0))), [[RED, WHITE]])
    for grey in (
        saved(np.array([[(90, 255), (0, 0)]], np.uint8)),
        saved(np.array([[90, 7]], np.uint8), transparency=7),
        saved(np.array([[90 * 257, 90 * 257 + 1]], np.uint16), transparency=90 * 257 + 1),
    ):
        assert np.array_equal(shown(grey), [[(90,) * 3, WHITE]])


def test_grey_of_any_depth(shown):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    wide = levels.astype(np.uint16) * 257
    white_is_zero = struct.pack("<2H2I", 262, 3, 1, 0)
    for data in (
        saved(levels),
        saved(wide),
        saved(wide, "TIFF"),
        saved(wide.astype(">u2"), "TIFF"),
        saved(~wide, "TIFF").replace(struct.pack("<2H2I", 262, 3, 1, 1), white_is_zero),
        saved(wide.astype(np.int32), "TIFF"),
        saved(levels.astype(np.int32), "TIFF"),
        saved(levels.astype(np.float32) / 255, "TIFF"),
    ):
        assert np.array_equal(shown(data), np.dstack([levels] * 3))
    for data in (saved(levels > 99), saved(levels > 99, "TIFF", compression="group4")):
        assert np.array_equal(shown(data), np.dstack([(levels > 99) * 255] * 3))


def test_sixteen_bit_colour(shown):
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 256 + 99).astype(">u2").tobytes() for row in quarters())
    assert np.array_equal(shown(png_file(48, 32, 16, 2, rows)), quarters())


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_of_several_frames_the_first_is_taken(shown, format):
    data = saved(quarters(), format, save_all=True, append_images=[Image.new("RGB", (48, 32))], lossless=True)
    assert np.array_equal(shown(data), quarters())


def test_any_mode_of_a_pillow_image():
    for mode in ("RGBX", "YCbCr", "HSV", "LAB", "CMYK"):
        assert_like(seen(Image.fromarray(quarters()).convert(mode)), quarters())
    for mode in ("RGBa", "La"):
        assert (seen(Image.new(mode, (2, 2))) == 255).all()


def fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def icc_profile(kinds, tags):
    header = bytes(4) + b"\2\x10\0\0" + kinds + bytes(12) + b"acsp" + bytes(28) + fixed(0.9642, 1, 0.8249) + bytes(48)
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">2I", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    return struct.pack(">I", 4 + len(header + table + body)) + header + table + body


# The primaries in XYZ.
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
DISPLAY_P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
ADOBE_RGB = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
PROPHOTO = [(0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)]


def rgb_profile(primaries, gamma):
    tags = {}
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[letter + b"XYZ"] = b"XYZ " + bytes(4) + fixed(*primary)
        tags[letter + b"TRC"] = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))
    return icc_profile(b"mntrRGB XYZ ", tags)


def cmyk_profile():
    """A press whose cyan ink is a grey of lightness 50, and whose others are black."""
    corners = b"".join(bytes([{0: 255, 0b1000: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    identity = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + fixed(*np.eye(3).flat) + identity * 4 + corners + identity * 3
    return icc_profile(b"prtrCMYKLab ", {b"A2B0": table})


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_with_and_without_a_profile(shown, format):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    data = saved(cyan, format)
    # Pillow writes JPEG as Adobe does, with the inks inverted.
    assert (b"Adobe" in data) == (format == "JPEG")
    assert np.abs(shown(data) - (0, 255, 255)).max() <= 1
    assert np.abs(shown(saved(cyan, format, icc_profile=cmyk_profile())) - 119).max() <= 2


def test_an_rgb_profile_is_applied_only_if_it_is_far_from_srgb(shown):
    def middle_grey(primaries, gamma):
        pixels = np.array([[(128, 128, 128, 255), (*RED, 255), (0, 0, 0, 0)]], np.uint8)
        grey, red, clear = shown(saved(pixels, icc_profile=rgb_profile(primaries, gamma)))[0]
        assert tuple(clear) == WHITE
        return grey[1], tuple(red) == RED

    assert middle_grey(DISPLAY_P3, 2.2) == middle_grey(ADOBE_RGB, 2.2) == (128, True)
    # By sRGB's curve, these are 0.5 ** 1.8 and 0.5 of the light.
    assert middle_grey(PROPHOTO, 1.8) == (146, False)
    assert middle_grey(SRGB, 1) == (188, False)


def test_arrays_and_tensors():
    import torch

    pixels = noise(5, 7, 3)
    first = pixels.transpose(2, 0, 1)
    opaque = np.dstack([pixels, np.full((5, 7), 255, np.uint8)])
    for given in (
        *(pixels, first, opaque, pixels[::-1].copy()[::-1]),
        *(pixels / 255, pixels.astype(np.float16), pixels.astype(int), pixels.astype(np.uint16) * 257),
        *(torch.tensor(first), torch.tensor(first / 255, requires_grad=True), torch.tensor(pixels).bfloat16()),
    ):
        assert np.array_equal(seen(given), pixels)
    for grey in (pixels[..., 0], pixels[..., :1], first[:1]):
        assert np.array_equal(seen(grey), pixels[..., [0, 0, 0]])
    for given, cause in [
        (np.zeros((2, 64, 576)), "embeddings"),
        (np.zeros(9), "shape"),
        (np.zeros((0, 5)), "5 by 0"),
        (pixels - 128.0, "from 0 to 255"),
        (pixels * np.nan, "from 0 to 255"),
        ({"url": ""}, "type dict"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(given)


def test_later_changes_do_no_harm():
    array, data = noise(8, 8, 3), bytearray(saved(noise(8, 8, 3)))
    image = Image.fromarray(array)
    pictures = [read(each) for each in (array, data, image)]
    array[:] = 0
    data.clear()
    image.paste(RED, (0, 0, 8, 8))
    assert read(image).digest != pictures[2].digest
    image.close()
    assert all(np.array_equal(picture.decode(), noise(8, 8, 3)) for picture in pictures)


def test_the_callers_image_is_not_turned():
    image = Image.open(io.BytesIO(saved(quarters(), "JPEG", exif=exif_with(6))))
    assert read(image).size == read(image).size == (32, 48)
    assert (image.size, image.getexif()[ORIENTATION]) == ((48, 32), 6)
