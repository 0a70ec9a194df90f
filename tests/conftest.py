import functools
import gc
import itertools
import os
import signal

import pytest

from tests.support import GPT2, SMOL, Nearly, save_tiny_model
from treadle import LLM
from treadle.engine import core
from treadle.engine.speculation import draft_model, predictor
from treadle.system import host

# The engine's behaviour is tested on both back ends, and all else on the native one.
ON_BOTH_BACKENDS = {"api", "cache", "decoding", "engine", "models"}


def pytest_configure():
    # A runner in the background inherits an ignored SIGINT, and would pass that on to its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The threads of torch and of NumPy spin while they wait, on the core that another process of the tests needs.
    # The second setting is for the engines that ask torch for more than one thread.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    # Ray reads these when it is first imported, by whichever test that is.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise it swaps 127.0.0.1 for the address that faces the internet.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def pytest_collection_finish():
    # Every later collection would otherwise walk through all of torch, transformers and the tests themselves.
    gc.freeze()


def pytest_unconfigure():
    # Triton's bindings would report its frozen objects as leaks.
    gc.unfreeze()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and metafunc.definition.path.parent.name in ON_BOTH_BACKENDS:
        only = metafunc.definition.get_closest_marker("backend")
        metafunc.parametrize("backend", only.args if only else ["native", "torch"])


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Tests, and the processes that they start, leave the user's cache folder alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def backend():
    return "native"


@pytest.fixture
def engine_options(backend):
    return {} if backend == "native" else {"backend": "torch", "dtype": "float32", "num_threads": 1}


@pytest.fixture
def like(backend):
    """Wraps an expected result. The native back end has to give its very bits, and torch nearly the same numbers."""
    return (lambda expected: expected) if backend == "native" else Nearly


@pytest.fixture
def eager_drafts(monkeypatch):
    """Clocks by which a step takes a second whatever its rows, and a drafter's a thousandth of that.

    So nearly every draft is worthwhile, and which are made does not depend on this machine.
    """
    monkeypatch.setattr(core, "perf_counter", itertools.count().__next__)
    for module in (draft_model, predictor):
        monkeypatch.setattr(module, "perf_counter", itertools.count(step=0.001).__next__)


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
def real_engines():
    return {}


@pytest.fixture(scope="session")
def real(real_engines):
    """Loads a real model in float32, once for each back end. A default cache would crowd out later engines."""

    def load(name, backend):
        if (name, backend) not in real_engines:
            threads = {"num_threads": 1} if backend == "torch" else {}
            real_engines[name, backend] = LLM(
                name, dtype="float32", backend=backend, kv_cache_memory_bytes="1G", **threads
            )
        return real_engines[name, backend]

    return load


@pytest.fixture(scope="module", autouse=True)
def _free_memory(real_engines):
    """Only the engine that most files use outlives a file. The others would add up to many gigabytes."""
    yield
    for key in real_engines.keys() - {(SMOL, "native")}:
        del real_engines[key]
    gc.collect()
    # What is left, such as the modules that this file imported, need not be walked through after every later file.
    gc.freeze()
    host.release_free_memory()


@pytest.fixture
def smol(real, backend, engine_options):
    return real(SMOL, backend)


@pytest.fixture
def gpt2(real, backend, engine_options):
    return real(GPT2, backend)


@pytest.fixture(scope="module")
def reference():
    """Loads transformers' float32 model by name."""
    import torch
    import transformers

    return functools.cache(lambda name: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


@pytest.fixture(autouse=True)
def _restore_sigterm():
    """A command that ran in this process leaves it ignored, and every later child would inherit that."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
