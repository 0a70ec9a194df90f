"""Each family that sees, against transformers in float32."""

import functools

import numpy as np
import pytest

from tests.images.tiny import FAMILIES, VOCAB_SIZE, picture, save_tiny_vlm
from tests.support import generate_one, greedy
from treadle import LLM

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
