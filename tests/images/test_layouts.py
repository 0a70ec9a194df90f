"""How each family sizes an image, with the settings that its published checkpoints have."""

import numpy as np
import pytest
from transformers import Gemma3ImageProcessorPil, Idefics3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.images.tiny import picture
from treadle import CheckpointError, ConfigError, InvalidRequestError
from treadle.images.families import VISION_FAMILIES
from treadle.images.picture import Size

SMALL_SIGLIP = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
NOT_PANNED = dict.fromkeys(("do_pan_and_scan", "pan_and_scan_max_num_crops", "pan_and_scan_min_crop_size"))
# As config.json and the image processor's settings. What is left out has transformers' default.
PUBLISHED = {
    "idefics3": (
        {"scale_factor": 4, "vision_config": SMALL_SIGLIP | {"num_channels": 3}},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "resample": 1},
    ),
    "smolvlm": (
        {"scale_factor": 3, "vision_config": {"image_size": 384, "patch_size": 14}},
        {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}},
    ),
    "gemma3": (
        {"vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 896, "patch_size": 14}},
        {"size": {"height": 896, "width": 896}, "do_convert_rgb": None, **NOT_PANNED},
    ),
    "gemma4": (
        {"vision_config": {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}, "attention_bias": False}},
        {"max_soft_tokens": 280, "patch_size": 16, "do_normalize": False},
    ),
    "gemma4_unified": ({"vision_config": {"model_patch_size": 48, "num_soft_tokens": 280}}, {"size": None}),
    "qwen3_5": (
        {"vision_config": {"deepstack_visual_indexes": [], "in_channels": 3}},
        {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "merge_size": 2},
    ),
}
EXTREMES = [Size(1, 1), Size(1, 50_000_000), Size(50_000_000, 1), Size(3, 4000), Size(20_000, 20_000), Size(9999, 40)]


def processor_for(model_type, engine=None, **request):
    config, stored = PUBLISHED[model_type]
    build_tower, processor_type = VISION_FAMILIES[model_type]
    return processor_type(None, config, build_tower(config, 64).patching, stored, engine or {}, request)


def sizes(count=2000):
    """Sides from 40 to 8,000 pixels, with as many small as large."""
    sides = np.exp(np.random.default_rng(0).uniform(np.log(40), np.log(8000), (count, 2))).astype(int)
    return [Size(*each) for each in [*sides.tolist(), (1920, 1080), (512, 512), (2048, 2048), (1, 1)]]


def num_tokens(processor, size, is_low_detail=False):
    tiles = processor.lay_out(size, is_low_detail).tile_sizes
    side = processor.patching.token_side
    assert all(length > 0 and length % side == 0 for tile in tiles for length in tile)
    return sum(tile.width * tile.height for tile in tiles) // side**2


def blank(size):
    """Takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, size.height, size.width))


@pytest.mark.parametrize(("model_type", "edge"), [("idefics3", 512), ("smolvlm", 384)])
def test_smolvlm_has_the_tiles_that_transformers_has(model_type, edge):
    ours, theirs = processor_for(model_type), Idefics3ImageProcessorPil()
    theirs.resize = lambda _, size, **__: size
    for size in sizes():
        height, width = get_resize_output_image_size(blank(size), 4 * edge)
        assert ours._scaled(size) == (width, height)
        cut = theirs.resize_for_vision_encoder(blank(Size(width, height)), edge)
        *texts, _, _ = ours.lay_out(size, False).texts
        assert texts[-1].endswith(f"<row_{cut.height // edge}_col_{cut.width // edge}>")


def test_gemma3_pans_and_scans_as_transformers_does():
    ours, theirs = processor_for("gemma3", do_pan_and_scan=True), Gemma3ImageProcessorPil()
    counts = [len(theirs.pan_and_scan(blank(size), 256, 4, 1.2)) for size in sizes()]
    assert [len(ours.lay_out(size, False).tile_sizes) - 1 for size in sizes()] == counts
    assert set(counts) == {0, 2, 3, 4}


@pytest.mark.parametrize("budget", [70, 280, 1120])
@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma4_has_the_size_that_transformers_has(model_type, budget):
    ours = processor_for(model_type, max_soft_tokens=budget)
    for size in [*sizes(), *EXTREMES]:
        height, width = get_aspect_ratio_preserving_size(size.height, size.width, 16, 9 * budget, 3)
        assert ours.lay_out(size, False).tile_sizes == ((width, height),)


@pytest.mark.parametrize(
    ("engine", "request_settings", "bounds"),
    [
        ({}, {}, (65536, 4096 * 32**2)),
        ({"max_pixels": 16777216}, {"max_pixels": None}, (65536, 16777216)),
        ({"max_pixels": 500_000}, {"size": {"longest_edge": 50176}}, (65536, 50176)),
        ({"size": {"shortest_edge": 3136, "longest_edge": 9_000_000}}, {}, (3136, 9_000_000)),
        ({}, {"images_kwargs": {"min_pixels": 10**6, "max_pixels": 10**6}}, (10**6, 10**6)),
    ],
)
def test_qwen_has_the_size_that_transformers_has(engine, request_settings, bounds):
    ours = processor_for("qwen3_5", engine, **request_settings)
    for size in sizes():
        height, width = smart_resize(size.height, size.width, 32, *bounds)
        assert ours.lay_out(size, False).tile_sizes == ((width, height),)


@pytest.mark.parametrize(
    ("model_type", "most", "most_in_low_detail"),
    [
        *(("idefics3", 17 * 64, 64), ("smolvlm", 17 * 81, 81), ("gemma3", 256, 256)),
        *(("gemma4", 280, 70), ("gemma4_unified", 280, 70), ("qwen3_5", 4096, 256)),
    ],
)
def test_no_shape_has_more_tokens_than_the_manual_says(model_type, most, most_in_low_detail):
    processor = processor_for(model_type)
    assert max(num_tokens(processor, size) for size in [*sizes(), *EXTREMES]) == most
    assert max(num_tokens(processor, size, True) for size in [*sizes(), *EXTREMES]) == most_in_low_detail


@pytest.mark.parametrize(("model_type", "side"), [("gemma4", 48), ("qwen3_5", 32)])
def test_an_image_that_is_not_to_be_resized_keeps_its_size(model_type, side):
    size = Size(3 * side, 2 * side)
    assert processor_for(model_type, do_resize=False).lay_out(size, False).tile_sizes == (size,)


def test_a_side_is_no_longer_than_the_table_of_positions():
    processor = processor_for("gemma4_unified", do_resize=False)
    assert processor.lay_out(Size(48 * 2000, 48), False).tile_sizes == ((48 * 1120, 48),)


def test_more_crops_than_fit_a_tiny_image_still_have_pixels():
    processor = processor_for("gemma3", do_pan_and_scan=True, pan_and_scan_min_crop_size=1)
    assert len(processor.cut(picture(5, 1), processor.lay_out(Size(5, 1), False))) == 5


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("idefics3", {"max_image_size": {"longest_edge": 4096}}, "patches in a tile"),
        ("idefics3", {"max_image_size": {"longest_edge": 64}}, "tiles; the limit is 256"),
        ("idefics3", {"max_image_size": {"longest_edge": 100}}, "max_image_size"),
        ("idefics3", {"size": {"longest_edge": -1}}, "longest_edge"),
        ("gemma3", {"size": {"height": 8960, "width": 8960}}, "896 by 896"),
        (
            "gemma3",
            {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 1, "pan_and_scan_max_num_crops": 99},
            "pixels",
        ),
        ("gemma4", {"max_soft_tokens": 1121}, "max_soft_tokens"),
        ("gemma4", {"do_resize": False}, "patches in a tile"),
        ("gemma4", {"patch_size": 1}, "patch_size"),
        ("qwen3_5", {"max_pixels": 16777216}, "patches in a tile"),
        ("qwen3_5", {"min_pixels": 16777216, "max_pixels": 16777216}, "patches in a tile"),
        ("qwen3_5", {"max_pixels": 10**400}, "max_pixels"),
        ("qwen3_5", {"size": 5}, "size"),
        ("qwen3_5", {"image_std": 0}, "image_std"),
        ("qwen3_5", {"image_mean": [1, 2]}, "image_mean"),
        ("qwen3_5", {"rescale_factor": 1e29}, "rescale_factor"),
        ("qwen3_5", {"resample": 6}, "resample"),
        ("qwen3_5", {"crop_to_patches": True}, "crop_to_patches"),
    ],
)
def test_a_request_cannot_ask_for_what_is_unusable_or_would_exhaust_memory(model_type, settings, cause):
    size = Size(9000, 90) if model_type == "gemma3" else Size(5000, 4000)
    with pytest.raises((CheckpointError, ConfigError, InvalidRequestError), match=cause):
        processor_for(model_type, **settings).lay_out(size, False)


def test_settings_that_change_nothing_are_accepted():
    plain = processor_for("qwen3_5")
    assert processor_for("qwen3_5", fps=2, merge_size=2, unheard_of=None).identity == plain.identity
    assert processor_for("qwen3_5", image_mean=0.4).identity != plain.identity
    assert num_tokens(processor_for("qwen3_5", max_pixels=16777216), Size(640, 320)) == 200
