"""One model with all three kinds of cache: recurrent layers, a sliding window and full attention."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.engine.mixes import check_mixes
from tests.support import generate_one, greedy, ids_prompt, random_ids, reference_logits, save_tiny_model
from treadle import LLM, models

WINDOW, WINDOWED_LAYER = 21, 1


def lfm2_with_a_window(hf_config):
    model = models.lfm2.build(hf_config)
    layers = list(model.layers)
    attention = layers[WINDOWED_LAYER].attention
    attention = replace(attention, spec=replace(attention.spec, window=WINDOW))
    layers[WINDOWED_LAYER] = replace(layers[WINDOWED_LAYER], attention=attention)
    return replace(model, layers=tuple(layers))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combined")
    return folder, save_tiny_model(folder, "lfm2", num_hidden_layers=4, full_attn_idxs=[WINDOWED_LAYER, 3])


@pytest.fixture
def make(saved, monkeypatch):
    monkeypatch.setitem(models._FAMILIES, "lfm2", lfm2_with_a_window)
    return functools.partial(LLM, saved[0])


def test_it_equals_transformers_with_that_layer_masked(saved, make, backend):
    model, token_ids = saved[1], random_ids(150)
    visible = np.tri(150, dtype=bool) & ~np.tri(150, k=-WINDOW, dtype=bool)
    mask = torch.tensor(np.where(visible, 0, -1e30), dtype=torch.float32)[None, None]
    attention = model.model.layers[WINDOWED_LAYER].self_attn
    with attention.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": mask}), with_kwargs=True):
        expected = torch.tensor(reference_logits(model, token_ids)).log_softmax(1)[range(149), token_ids[1:]]
    llm = make(dtype="float32", backend=backend, max_num_batched_tokens=23)
    scored = generate_one(llm, ids_prompt(token_ids), greedy(0)).prompt_logprobs
    np.testing.assert_allclose([scored[at][token_ids[at]].logprob for at in range(1, 150)], expected, atol=2e-4)


def test_a_later_turn_goes_on_from_the_end_of_an_answer_within_a_block(make, engine_options, like):
    llm, prompt = make(**engine_options), random_ids(70)
    answer = generate_one(llm, ids_prompt(prompt), greedy(6, ignore_eos=True)).outputs[0].token_ids
    longer = ids_prompt(prompt + answer + random_ids(9, seed=1))
    result = generate_one(llm, longer, greedy(logprobs=0))
    assert result.num_cached_tokens == 70 + 5
    assert result.outputs == like(generate_one(make(**engine_options), longer, greedy(logprobs=0)).outputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a structured output was cut off")
@pytest.mark.usefixtures("eager_drafts")
def test_any_mix_of_requests_gives_what_each_gives_alone(make):
    check_mixes(functools.partial(make, quantization="q8"), "combined", 10, speculative_config={"method": "ngram"})
