"""Adapters that also update a vision encoder, as PEFT's "all-linear" does."""

import numpy as np
import pytest

from tests.images.asking import PARAMS, prompt_with
from tests.images.tiny import FAMILIES, picture, save_tiny_vlm
from tests.lora.adapter_files import PREFIX, edit_adapter, lora_request, save_peft_adapter, write_adapter
from tests.lora.comparing import IDS, TOLERANCE
from tests.support import greedy, ids_prompt, reference_logits
from treadle import LLM, InvalidRequestError

OF_THE_ENCODER = ("fc1", "out_proj", "modality_projection.proj")


def assert_scores(llm, prompt, adapter, expected):
    params = greedy(1, prompt_logprobs=0)
    (result,) = llm.generate(prompt, params, lora_request=lora_request(adapter), use_tqdm=False)
    token_ids = result.prompt_token_ids[1:]
    found = [each[token_id].logprob for each, token_id in zip(result.prompt_logprobs[1:], token_ids, strict=True)]
    np.testing.assert_allclose(found, expected[np.arange(len(token_ids)), token_ids], atol=TOLERANCE, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "backend"),
    [*((each, "native") for each in FAMILIES if each != "qwen3_5_moe"), ("gemma4", "torch")],
)
def test_it_gives_the_answers_of_peft_with_an_image_and_without(tmp_path, model_type, backend):
    import torch

    original, adapter = save_tiny_vlm(tmp_path, model_type), tmp_path / "adapter"
    prompt = prompt_with(0, model_type=model_type)
    inputs = original.inputs(prompt["prompt"], [picture()])
    save_peft_adapter(adapter, original.model, target_modules="all-linear", spread=0.05)
    llm = LLM(tmp_path, dtype="float32", max_model_len=256, enable_lora=True, backend=backend)
    assert_scores(llm, prompt, adapter, original.logprobs(inputs))
    of_text = torch.tensor(reference_logits(original.model, IDS)).log_softmax(-1).numpy()
    assert_scores(llm, ids_prompt(IDS), adapter, of_text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_vlm(folder)
    return folder


def answers(llm, adapters):
    requests = [each and lora_request(each) for each in adapters]
    results = llm.generate([prompt_with(0)] * len(adapters), PARAMS, lora_request=requests, use_tqdm=False)
    return [each.outputs for each in results]


@pytest.mark.parametrize("quantization", [None, "q8"])
def test_vectors_are_shared_only_by_requests_whose_adapters_leave_them_alike(folder, tmp_path, quantization):
    first, second = (write_adapter(tmp_path / str(seed), folder, OF_THE_ENCODER, seed=seed) for seed in range(2))
    # Training on text alone leaves the encoder's updates at zero.
    of_text = write_adapter(tmp_path / "text", folder, (*OF_THE_ENCODER, "up_proj"))
    is_kept = lambda name: "lora_A" in name or "text_model" in name  # noqa: E731
    edit_adapter(of_text, lambda tensors: {name: each * is_kept(name) for name, each in tensors.items()})
    adapters = [first, None, second, of_text]
    llm = LLM(folder, enable_lora=True, max_loras=3, quantization=quantization)
    together = answers(llm, adapters)
    assert llm.llm_engine.stats.num_encoded_tiles == 3 * 5
    assert len({each[0].cumulative_logprob for each in together}) == 4
    for adapter, expected in zip(adapters, together, strict=True):
        assert answers(LLM(folder, enable_lora=True, quantization=quantization), [adapter]) == [expected]

    # New weights of the encoder get the adapter that it had in hand.
    weights = {"model.vision_model.encoder.layers.0.mlp.fc1.weight": np.eye(96, 64, dtype=np.float32)}
    fresh = LLM(folder, enable_lora=True, quantization=quantization)
    llm.reset_prefix_cache()
    answers(llm, [first])
    for each in (llm, fresh):
        each.load_weights(weights)
    assert answers(llm, [first]) == answers(fresh, [first]) != together[:1]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("encoder.layers.2.mlp.fc1", "vision encoder does not have"),
        ("encoder.layers.0.mlp.fc1", "has 64 inputs and 96 outputs"),
        ("embeddings.position_embedding", "no adapter can be applied"),
    ],
)
def test_an_update_that_does_not_fit_the_encoder_refuses_only_images(folder, tmp_path, module, message):
    ones = {f"{PREFIX}model.vision_model.{module}.lora_{half}.weight": np.ones((4, 4), np.float32) for half in "AB"}
    edit_adapter(write_adapter(tmp_path, folder, ["up_proj"]), lambda tensors: tensors | ones)
    llm = LLM(folder, enable_lora=True)
    with pytest.raises(InvalidRequestError, match=message):
        answers(llm, [None, tmp_path])
    assert not llm.llm_engine.has_unfinished_requests()
    # A server makes its requests before it begins a stream, and submits them only afterwards.
    front_end = llm.llm_engine.front_end
    request = front_end.make_request("streamed", prompt_with(0), PARAMS)
    with pytest.raises(InvalidRequestError, match=message):
        request.with_adapter(front_end.adapters.resolve(lora_request(tmp_path)))
    assert llm.generate("Text", PARAMS, lora_request=lora_request(tmp_path), use_tqdm=False)[0].outputs[0].token_ids
