"""SmolVLM's published weights, against transformers in float32."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.images.tiny import SMOLVLM, Reference, cosines, image_vectors, picture
from tests.support import generate_one, greedy
from treadle import LLM

pytestmark = pytest.mark.slow
NUM_TOKENS = 8


def sign(word, width, height):
    image = Image.new("RGB", (width, height), "ivory")
    ImageDraw.Draw(image).text((width / 2, height / 2), word, "navy", ImageFont.load_default(120), anchor="mm")
    return image


@pytest.fixture(scope="module")
def llm():
    return LLM(SMOLVLM, dtype="float32", max_model_len=512, kv_cache_memory_bytes="100M")


@pytest.fixture(scope="module")
def original():
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return Reference(model, transformers.AutoProcessor.from_pretrained(SMOLVLM), "<image>")


@pytest.mark.parametrize(
    ("images", "settings", "num_tiles"),
    [
        ([sign("RIVER", 640, 480), picture(301, 455)], {"do_image_splitting": False}, 2),
        ([sign("LOOM", 901, 333)], {"size": {"longest_edge": 1024}}, 3),
    ],
    ids=["two whole images", "tiles"],
)
def test_ids_and_log_probabilities_agree(llm, original, images, settings, num_tiles):
    text = f"<|im_start|>User:{'<image>' * len(images)}Describe what you see.<end_of_utterance>\nAssistant:"
    prompt = {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": settings}
    result = generate_one(llm, prompt, greedy(NUM_TOKENS, ignore_eos=True, logprobs=20))
    inputs = original.inputs(text, images, **settings)
    assert inputs["pixel_values"].shape[1] == num_tiles
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = result.outputs[0]
    expected = original.logprobs(inputs, answer.token_ids[:-1])[-NUM_TOKENS:]
    assert answer.token_ids == expected.argmax(1).tolist()
    for ours, theirs in zip(answer.logprobs, expected, strict=True):
        np.testing.assert_allclose([each.logprob for each in ours.values()], theirs[list(ours)], atol=1e-3, rtol=0)


def test_the_vectors_at_q8_are_close_to_float32s(llm):
    quantised = LLM(SMOLVLM, quantization="q8", max_model_len=512, kv_cache_memory_bytes="100M")
    vectors = (image_vectors(each, sign("RIVER", 640, 480), do_image_splitting=False) for each in (llm, quantised))
    similarity = cosines(*vectors)
    assert similarity.min() > 0.998
