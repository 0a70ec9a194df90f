"""When the encoder is in memory, and that it then has the weights that go with the text model."""

import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.images.asking import PARAMS, ask, prompt_with
from tests.images.tiny import picture
from tests.support import copy_model, edit_tensors, run_to_end
from treadle import LLM, InvalidRequestError
from treadle.errors import ContextOverflowError, EngineStateError

WEIGHTS = {"model.vision_model.post_layernorm.bias": np.ones(64, np.float32)}


def encoder_of(llm):
    return llm.llm_engine.front_end.images.sight._encoder


def test_counting_tokens_and_a_prompt_that_is_too_long_do_not_load_it(vlm_folder):
    llm = LLM(vlm_folder(), max_model_len=128)
    chat = llm.llm_engine.front_end.chat
    messages = [{"role": "user", "content": [{"type": "image", "image": picture()}]}]
    token_ids = chat.tokenise(chat.render(messages))
    with pytest.raises(ContextOverflowError):
        ask(llm, prompt_with(0, 1, 2))
    assert encoder_of(llm) is None
    assert llm.chat(messages, PARAMS, use_tqdm=False)[0].prompt_token_ids == token_ids


def test_a_deep_sleep_frees_it_and_a_kept_request_goes_on(vlm_folder):
    llm = LLM(vlm_folder(), max_num_batched_tokens=8)
    engine = llm.llm_engine
    engine.add_request("kept", prompt_with(0, 1), PARAMS)
    while not engine.stats.num_encoded_tiles:
        engine.core.step()
    backend_weights = weakref.ref(encoder_of(llm)._backend.weights)
    engine.sleep(2, "keep")
    assert (encoder_of(llm), backend_weights()) == (None, None)
    engine.wake_up()
    assert run_to_end(engine)["kept"].outputs == ask(LLM(vlm_folder()), prompt_with(0, 1)).outputs


def test_what_load_weights_gave_it_has_to_be_given_again_after_a_deep_sleep(vlm_folder):
    llm = LLM(vlm_folder())
    llm.load_weights(WEIGHTS)
    expected = ask(llm, prompt_with(0))
    llm.sleep(2)
    with pytest.raises(EngineStateError, match="post_layernorm"):
        llm.wake_up()
    llm.load_weights(WEIGHTS)
    llm.wake_up()
    assert ask(llm, prompt_with(0)) == expected


def test_it_is_not_taken_from_a_checkpoint_that_was_saved_over_the_text_model(vlm_folder, tmp_path):
    path = copy_model(vlm_folder(), tmp_path) / "model.safetensors"
    llm, other = LLM(path.parent), LLM(path.parent)
    path.chmod(0o600)
    assert ask(other, prompt_with(0)).outputs
    edit_tensors(path, lambda tensors: {name: each / 2 for name, each in tensors.items()})
    with pytest.raises(InvalidRequestError, match="files have changed since the model was loaded"):
        ask(llm, prompt_with(0))
    llm.load_weights(load_file(path))
    assert ask(llm, prompt_with(0)) == ask(LLM(path.parent), prompt_with(0))
