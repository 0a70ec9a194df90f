"""Each family that sees, against transformers in float32."""

import functools
import json
import re
from unittest import mock

import numpy as np
import pytest

from tests.images.tiny import FAMILIES, VOCAB_SIZE, cosines, image_vectors, picture, save_tiny_vlm
from tests.support import GEMMA4_EXPERTS, copy_model, edit_json, edit_tensors, generate_one, greedy
from treadle import LLM, InvalidRequestError

TOLERANCE = 2e-4
BACKENDS = {"native": {}, "torch": {"backend": "torch", "num_threads": 1}}
WIDE = picture(130, 50)
TALL = picture(61, 97, seed=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_tiny_vlm(folder, model_type)

    return save


def load(folder, **options):
    return LLM(folder, **{"dtype": "float32", "max_model_len": 512, "max_logprobs": VOCAB_SIZE, **options})


def assert_agrees(llm, reference, images, **settings):
    """In the prompt's ids, and in every token's log-probability at each of some generated positions."""
    text = "Compare\n" + " with ".join([reference.image_text] * len(images)) + "\n and say why"
    prompt = {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": settings}
    result = generate_one(llm, prompt, greedy(6, ignore_eos=True, logprobs=VOCAB_SIZE))
    inputs = reference.inputs(text, images, **settings)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = result.outputs[0]
    expected = reference.logprobs(inputs, answer.token_ids[:-1])[-6:]
    ours = np.array([[step[token].logprob for token in range(VOCAB_SIZE)] for step in answer.logprobs])
    np.testing.assert_allclose(ours, expected, atol=TOLERANCE, rtol=0)
    assert answer.token_ids == expected.argmax(1).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_one_image_and_two_agree_whole_and_in_chunks_that_end_inside_them(saved, model_type, backend):
    folder, reference = saved(model_type)
    # The second is less than any tile's tokens.
    for budget in (512, 7):
        llm = load(folder, max_num_batched_tokens=budget, max_num_seqs=4, **BACKENDS[backend])
        assert_agrees(llm, reference, [WIDE])
        assert_agrees(llm, reference, [TALL, WIDE])


# Real Gemma 3, the larger Gemma 4 and the larger Qwen3.5 have heads of 72, and 4,304 inner values: no whole groups.
HEADS_OF_72 = {"hidden_size": 144, "intermediate_size": 272}
VARIANTS = {
    "smolvlm with pixels beyond its last patch": (
        "idefics3",
        {"vision": {"image_size": 68}, "settings": {"max_image_size": {"longest_edge": 68}}},
    ),
    "gemma3 with heads of 72": ("gemma3", {"vision": HEADS_OF_72}),
    "gemma3 under the names in memory": ("gemma3", {"save_original_format": False}),
    "gemma4 with heads of 72 and no bounds": (
        "gemma4",
        {"vision": HEADS_OF_72 | {"head_dim": 72, "use_clipped_linears": False}, "text": GEMMA4_EXPERTS},
    ),
    "gemma4 that is causal and not standardised": (
        "gemma4",
        {"vision": {"standardize": False, "num_key_value_heads": 1}, "text": {"use_bidirectional_attention": None}},
    ),
    "gemma4 with another rope": ("gemma4", {"vision": {"rope_parameters": {"rope_type": "axial", "rope_theta": 9.0}}}),
    "unified under the names in memory": ("gemma4_unified", {"save_original_format": False}),
    "qwen with heads of 72": ("qwen3_5", {"vision": HEADS_OF_72}),
    "qwen with the usual sections": ("qwen3_5", {"text": {"rope_parameters": {"rope_theta": 20.0}}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_agree(tmp_path, variant):
    model_type, changes = VARIANTS[variant]
    reference = save_tiny_vlm(tmp_path, model_type, **changes)
    assert_agrees(load(tmp_path), reference, [TALL, WIDE])


@pytest.mark.parametrize("siglip", ["vision_tower.vision_model.", "model.vision_tower.vision_model.", "vision_tower."])
def test_gemma3_is_read_under_the_names_of_every_version_of_transformers(saved, tmp_path, siglip):
    folder, reference = saved("gemma3")
    folder = copy_model(folder, tmp_path)
    pattern = re.compile(r"^(model\.)?vision_tower\.(vision_model\.)?")
    edit_tensors(folder / "model.safetensors", lambda old: {pattern.sub(siglip, name): old[name] for name in old})
    assert_agrees(load(folder), reference, [WIDE])


def test_gemma4_takes_bounds_that_are_infinite_or_in_bfloat16(tmp_path):
    reference = save_tiny_vlm(tmp_path, "gemma4")
    for name, weight in reference.model.state_dict().items():
        weight.copy_(weight.bfloat16() * (np.inf if name.endswith(("input_max", "output_min")) else 1))
    reference.model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda old: {name: each.bfloat16() for name, each in old.items()})
    assert_agrees(load(tmp_path), reference, [WIDE])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "ranks"), [("gemma4", "pipeline_parallel_size"), ("qwen3_5", "tensor_parallel_size")]
)
def test_every_rank_is_told_of_the_images(saved, model_type, ranks):
    folder, reference = saved(model_type)
    assert_agrees(load(folder, **{ranks: 2}), reference, [TALL, WIDE])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 140}, "resample": 2}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("gemma4_unified", {"max_soft_tokens": 12, "do_normalize": True, "image_std": [0.5, 2.0, 1.0]}),
        ("qwen3_5", {"size": {"shortest_edge": 60 * 16**2, "longest_edge": 90 * 16**2}}),
    ],
)
def test_a_requests_settings_mean_what_they_do_in_transformers(saved, model_type, settings):
    folder, reference = saved(model_type)
    assert_agrees(load(folder), reference, [TALL, WIDE], **settings)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_single_pixel_agrees_and_a_single_line_is_seen(saved, model_type):
    folder, reference = saved(model_type)
    llm = load(folder)
    # transformers would take a side of 1 for the axis of colours.
    with mock.patch("transformers.image_processing_backends.infer_channel_dimension_format") as infer:
        infer.return_value = "channels_last"
        assert_agrees(llm, reference, [picture(1, 1)])
    for size in ((1, 100_000), (100_000, 1), (2, 999)):
        prompts = [
            {"prompt": f"{reference.image_text}?", "multi_modal_data": {"image": picture(*size, seed)}}
            for seed in (0, 1)
        ]
        first, second = llm.generate(prompts, greedy(1, logprobs=0), use_tqdm=False)
        assert first.outputs[0].cumulative_logprob != second.outputs[0].cumulative_logprob


@pytest.mark.parametrize(
    ("model_type", "vision"),
    [
        *((each, {}) for each in ("idefics3", "gemma4", "gemma4_unified")),
        *((each, HEADS_OF_72) for each in ("gemma3", "qwen3_5")),
        ("gemma4", HEADS_OF_72 | {"head_dim": 72, "use_clipped_linears": False}),
    ],
)
def test_a_tower_at_q8_is_close_to_float32(tmp_path, model_type, vision):
    save_tiny_vlm(tmp_path, model_type, vision=vision)
    exact, quantised = (image_vectors(llm, TALL) for llm in (load(tmp_path), LLM(tmp_path, quantization="q8")))
    assert not np.array_equal(exact, quantised)
    assert cosines(exact, quantised).min() > 0.998


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("qwen3_5", "deepstack_visual_indexes", [1]),
        ("qwen3_5", "in_channels", 4),
        ("qwen3_5", "window_size", 112),
        ("gemma4", "attention_bias", True),
        ("gemma4", "rope_scaling", {"factor": 2.0}),
        ("gemma3", "num_channels", 1),
    ],
)
def test_a_vision_setting_that_cannot_be_applied_refuses_images_by_name_and_not_text(
    saved, tmp_path, model_type, name, value
):
    folder, reference = saved(model_type)
    folder = copy_model(folder, tmp_path)
    path = folder / "config.json"
    edit_json(path, vision_config=json.loads(path.read_text())["vision_config"] | {name: value})
    llm = load(folder)
    with pytest.raises(InvalidRequestError, match=name):
        assert_agrees(llm, reference, [WIDE])
    assert generate_one(llm, "Only text", greedy(1)).outputs[0].token_ids
    assert_agrees(load(folder, hf_overrides={"vision_config": {name: None}}), reference, [WIDE])
