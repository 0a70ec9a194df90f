import functools

import pytest

from tests.support import GPT2, SMOL, save_tiny_model
from treadle import LLM


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    save_tiny_model(folder, dtype="bfloat16")
    return folder


@pytest.fixture
def tiny(tiny_folder):
    """Makes engines on a tiny random network."""
    return functools.partial(LLM, tiny_folder)


@pytest.fixture(scope="session")
def smol():
    return LLM(SMOL, dtype="float32")


@pytest.fixture(scope="session")
def gpt2():
    return LLM(GPT2, dtype="float32")


@pytest.fixture(scope="session")
def reference():
    """Loads transformers' float32 model by name."""
    import torch
    import transformers

    return functools.cache(lambda name: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
