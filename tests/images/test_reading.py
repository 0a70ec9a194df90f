"""The limits on images, files that are damaged or hostile, and the engine's arguments for both."""

import argparse
import gc
import io
import struct
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.images.files import noise, png_chunk, png_file, quarters, read, reader, saved
from tests.images.test_appearance import FORMATS, STORED_BY_ORIENTATION, exif_with
from tests.images.tiny import save_tiny_vlm
from tests.support import generate_one, greedy
from treadle import LLM, ConfigError, EngineArgs, InvalidRequestError
from treadle.images import formats
from treadle.images import reader as reader_module
from treadle.images.picture import Picture, UnreadableImageError

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")


@pytest.fixture
def decodes(monkeypatch):
    """The sizes of the files that have been decoded."""
    sizes = []
    load = ImageFile.ImageFile.load

    def noting(image):
        if image.tile:
            sizes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", noting)
    return sizes


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.7\n", "it is PDF"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg xmlns="a"/>', "it is SVG"),
        (b"<svg/>", "it is SVG"),
        (b"<!DOCTYPE html><svg/>", "it is HTML"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "it is HEIC"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "it is video"),
        (saved(quarters(), "EPS"), "it is PostScript"),
        (Image.open(io.BytesIO(saved(quarters(), "EPS"))), "it is PostScript"),
        (saved(quarters(), "PCX"), "none of these formats: JPEG, PNG"),
        (saved(quarters()[..., 0], "BMP").replace(b"\1\0\x08\0\0", b"\1\0\x08\0\1", 1), "run-length"),
        (b"", "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(data, cause):
    with pytest.raises(InvalidRequestError, match=f"image 2 cannot be read: .*{cause}") as raised:
        reader().read([quarters(), data], "messages")
    assert raised.value.parameter == "messages"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", [*FORMATS, "GIF", "BMP"])
def test_a_damaged_file_is_refused_at_once_or_else_decodes(format):
    data = saved(noise(32, 32, 3), format)
    for length in (16, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(InvalidRequestError, match="image 1 cannot be read"):
            read(data[:length])
    random = np.random.default_rng(0)
    images = reader(max_image_pixels=100_000)
    for _ in range(200):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(0, 300, 2)] = random.integers(0, 256, 2)
        (result,) = images.read([damaged.tobytes()], "images", {0})
        assert isinstance(result, UnreadableImageError) or result.decode().size == result.size


def test_only_the_images_that_may_fail_are_replaced():
    good, cut = saved(quarters()), png_file(4, 4)
    results = reader().read([cut, good, b"%PDF", good], "images", {0, 1, 2})
    assert [type(each) for each in results] == [UnreadableImageError, Picture] * 2
    assert str(results[0]).startswith("it is damaged or cut short")
    with pytest.raises(InvalidRequestError, match="image 2 "):
        reader().read([cut, cut], "images", {0})


def test_a_pillow_image_whose_file_is_closed():
    with Image.open(io.BytesIO(saved(quarters()))) as image:
        pass
    with pytest.raises(InvalidRequestError, match="closed before"):
        read(image)


def test_each_limit_holds_at_its_edge_and_before_decoding(decodes):
    data = saved(quarters())
    edges = {"image_bytes": len(data), "image_pixels": 48 * 32}
    for name, edge in (edges | {f"total_{name}": 3 * edge for name, edge in edges.items()}).items():
        with pytest.raises(InvalidRequestError, match=f"max_{name} allows"):
            reader(**{f"max_{name}": edge - 1}).read([data] * 3, "images")
        assert not decodes
        assert len(reader(**{f"max_{name}": edge}).read([data] * 3, "images")) == 3
        decodes.clear()
    for given in (Image.open(io.BytesIO(data)), quarters()):
        with pytest.raises(InvalidRequestError, match="48 by 32 pixels"):
            read(given, max_image_pixels=48 * 32 - 1)
    assert not decodes


@pytest.mark.parametrize(
    ("size", "count"), [((8064, 6048), 20), ((7016, 9921), 14), ((2880, 27_000), 12), ((3840, 2160), 100)]
)
def test_real_sizes_pass_the_limits(size, count):
    """A phone's photograph, an A3 page at 600 dpi, a long web page and a 4K screen. These files have no rows."""
    with pytest.raises(InvalidRequestError, match=r"image 1 .* cut short"):
        reader().read([png_file(*size)] * count, "images")


def test_bombs_are_refused_from_their_headers(decodes):
    gif, tiff = saved(Image.new("P", (3, 2)), "GIF", disposal=2, comment="a, b"), saved(quarters(), "TIFF")
    # Two tags that say nothing needed become the size of a tile.
    tiled = tiff.replace(struct.pack("<2H2I", 278, 4, 1, 32), struct.pack("<2H2I", 322, 4, 1, 9008))
    tiled = tiled.replace(struct.pack("<2H2I", 284, 3, 1, 1), struct.pack("<2H2I", 323, 4, 1, 9008))
    progressive = saved(quarters(), "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for images, cause in [
        ([png_file(10_000, 10_000)], "max_image_pixels allows 80000000"),
        ([png_file(100_000, 100_000)], "max_image_pixels"),
        ([png_file(1, 131_073)], "a side may have from 1 to 131072"),
        ([png_file(8000, 9000 + index) for index in range(100)], "image 14, .* allows 1000000000"),
        ([gif.replace(b",\0\0\0\0\3\0\2\0", b"," + struct.pack("<4H", 0, 0, 10_000, 10_000))], "Pillow allows in GIF"),
        ([tiled], "9008 by 9008"),
        ([progressive[:-2] + last_scan * 100 + b"\xff\xd9"], "more than 100 scans"),
        ([png_file(1, 1, before=png_chunk(b"tIME", b"") * 200_000)], "too many parts"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            reader().read(images, "images")
    assert not decodes


def test_a_header_has_only_so_much_time(monkeypatch):
    monkeypatch.setattr(formats, "_MAX_HEADER_SECONDS", 0.001)
    with pytest.raises(InvalidRequestError, match="too many parts"):
        read(png_file(1, 1, before=png_chunk(b"tIME", b"") * 20_000))


def test_a_raised_limit_needs_no_change_to_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for format in ("JPEG", "PNG", "WEBP", "BMP"):
        assert read(saved(quarters(), format)).decode().size == (48, 32)
    for format in ("GIF", "TIFF"):
        with pytest.raises(InvalidRequestError, match=f"1000 pixels that Pillow allows in {format}"):
            read(saved(quarters(), format))
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize("format", [each for each in FORMATS if each != "TIFF"])
def test_exif_tags_that_share_a_value_take_no_memory(format, recwarn):
    """Pillow 11 would make 50 MB of these 50 kB, and Pillow 13 would warn of each tag."""
    entries = b"".join(struct.pack("<2H2I", 1000 + index, 7, 50_000, 8) for index in range(1000))
    data = saved(quarters(), format, exif=(b"Exif\0\0II*\0" + struct.pack("<IH", 8, 1000) + entries).ljust(51_000))
    read(saved(quarters(), format))
    recwarn.clear()
    tracemalloc.start()
    try:
        read(data).decode()
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert not recwarn


def test_a_file_is_decoded_once_and_its_pixels_are_not_kept(decodes, monkeypatch):
    monkeypatch.setattr(reader_module, "_NUM_CHECKED_FILES", 2)
    first, second, third = (saved(noise(77, width, 3)) for width in (1, 2, 3))
    images = reader()
    pictures = [images.read([data], "images")[0] for data in (first, second, first, third, first, second)]
    assert decodes == [(1, 77), (2, 77), (3, 77), (2, 77)]
    assert [each.size.width for each in pictures] == [1, 2, 1, 3, 1, 2]
    assert len({each.digest for each in pictures}) == 3
    assert not [each for each in gc.get_objects() if issubclass(type(each), Image.Image) and each.height == 77]
    assert np.array_equal(pictures[4].decode(), noise(77, 1, 3))


def test_two_decodes_run_at_once(monkeypatch):
    running, counts = set(), []
    load = ImageFile.ImageFile.load

    def slowly(image):
        running.add(threading.get_ident())
        time.sleep(0.02)
        counts.append(len(running))
        running.remove(threading.get_ident())
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", slowly)
    images = reader()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda width: images.read([saved(noise(4, width))], "images"), range(1, 7)))
    assert max(counts) == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *[(each, 4) for each in ({"image": 4}, {"image": {"count": 4, "width": 512}}, {"image": {"count": "4"}})],
        *[(each, 4) for each in ({"image": 4.0}, {"image": np.int64(4)}, '{"image": 4}', "video=1, image=4")],
        *[(each, 100) for each in ({}, "", {"video": 0, "audio": {"count": 1}}, {"image": {"height": 9}}, "audio=0")],
        ({"image": False}, 0),
    ],
)
def test_vllms_forms_of_the_limit(given, expected):
    assert EngineArgs("unused", limit_mm_per_prompt=given).max_images == expected


@pytest.mark.parametrize(
    "options",
    [
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": "many"},
        {"max_image_bytes": 0},
        {"max_total_image_pixels": "lots"},
        {"max_image_fetch_seconds": 0},
        {"allowed_media_domains": ["https://example.com/"]},
        {"allowed_media_domains": ["*"]},
        {"allowed_media_domains": [5]},
        {"allowed_local_media_path": __file__},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
        {"mm_encoder_only": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        EngineArgs("unused", **options)


def test_a_programs_parser_takes_vllms_flags():
    words = """--allowed-media-domains a.test b.test --mm-processor-cache-gb 0 --disable-mm-preprocessor-cache
        --skip-mm-profiling --mm-encoder-tp-mode data --media-io-kwargs {"video":{"num_frames":8}}
        --language-model-only"""
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(words.split()))
    assert (args.allowed_media_domains, args.max_images) == (["a.test", "b.test"], 0)
    assert EngineArgs("unused", allowed_local_media_path="").image_config().folder is None


def test_an_engine_reads_a_prompts_images(tmp_path):
    save_tiny_vlm(folder := tmp_path / "model")
    path = tmp_path / "a b.png"
    path.write_bytes(saved(quarters()))
    llm = LLM(folder, max_model_len=512, limit_mm_per_prompt={"image": 2})

    def answer(image):
        return generate_one(llm, {"prompt": "<image>a", "multi_modal_data": {"image": image}}, greedy(2, logprobs=3))

    sideways = STORED_BY_ORIENTATION[6](quarters())
    forms = (path, quarters(), saved(sideways, exif=exif_with(6)), sideways)
    first, *same, other = (answer(each).outputs[0].logprobs for each in forms)
    assert same == [first] * 2
    assert other != first

    images = llm.llm_engine.front_end.images
    assert [each.size for each in images.read_data({"image": noise(2, 3, 5, 7)})] == [(7, 5)] * 2
    assert images.read_typed(str(path)).digest == images.read_typed(path.as_uri()).digest == read(path).digest
    assert images.read([replace(read(path), is_low_detail=True)])[0].is_low_detail
    with pytest.raises(InvalidRequestError, match=r"missing\.png.* No such file"):
        images.read_typed(str(tmp_path / "missing.png"))
    for given, cause in [([path] * 3, "allows 2"), (path.as_uri(), "--allowed-local-media-path")]:
        with pytest.raises(InvalidRequestError, match=cause):
            answer(given)
    with pytest.raises(InvalidRequestError, match="language_model_only"):
        LLM(folder, max_model_len=512, language_model_only=True).generate(
            {"prompt": "<image>a", "multi_modal_data": {"image": path}}
        )
