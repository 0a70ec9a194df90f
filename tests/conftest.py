import functools
import signal
from dataclasses import fields

import pytest

from tests.support import GPT2, SMOL, save_tiny_model
from treadle import LLM, CompletionOutput, Logprob
from treadle.engine.speculation.economy import Wager

# The engine's behaviour is tested on both back ends, and all else on the native one.
ON_BOTH_BACKENDS = {"api", "cache", "decoding", "engine", "models"}


def pytest_configure():
    # A runner in the background inherits an ignored SIGINT, and would pass that on to its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and metafunc.definition.path.parent.name in ON_BOTH_BACKENDS:
        only = metafunc.definition.get_closest_marker("backend")
        metafunc.parametrize("backend", only.args if only else ["native", "torch"])


@pytest.fixture
def backend():
    return "native"


def nearly_equal(first, second):
    def expected(name, value):
        # Two tokens that nearly tie may swap places.
        slack = 1 if name == "rank" else 1e-4 if isinstance(value, float) else None
        return pytest.approx(value, abs=slack) if slack else value

    return all(getattr(first, each.name) == expected(each.name, getattr(second, each.name)) for each in fields(first))


@pytest.fixture
def engine_options(backend, monkeypatch):
    if backend == "native":
        return {}
    # Only the native back end promises the same bits in any batch. On torch, ids and text must still be equal.
    for output in (CompletionOutput, Logprob):
        monkeypatch.setattr(output, "__eq__", nearly_equal)
    return {"backend": "torch", "dtype": "float32", "num_threads": 1}


@pytest.fixture
def eager_drafts(monkeypatch):
    """Drafts cost nothing, so that which are made does not depend on the clock."""
    monkeypatch.setattr(Wager, "pays", lambda self, chance, *_, **__: chance > 0.005)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    save_tiny_model(folder, dtype="bfloat16")
    return folder


@pytest.fixture
def tiny(tiny_folder, engine_options):
    """Makes engines on a tiny random network."""
    return functools.partial(LLM, tiny_folder, **engine_options)


@pytest.fixture(scope="session")
def real():
    """Loads a real model in float32, once for each back end."""
    return functools.cache(lambda name, backend: LLM(name, dtype="float32", backend=backend))


@pytest.fixture
def smol(real, backend, engine_options):
    return real(SMOL, backend)


@pytest.fixture
def gpt2(real, backend, engine_options):
    return real(GPT2, backend)


@pytest.fixture(scope="session")
def reference():
    """Loads transformers' float32 model by name."""
    import torch
    import transformers

    return functools.cache(lambda name: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
