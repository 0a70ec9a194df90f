from unittest import mock

import numpy as np
import pytest

from tests.support import all_logits, random_ids, save_tiny_model
from treadle import ConfigError, EngineArgs, InferEngine
from treadle.bench import divergence
from treadle.bench.divergence import cut_windows, kl_divergence, perplexity

# A window of several steps, whose second half starts within one.
SIZE = 700
WINDOWS = [random_ids(SIZE, seed) for seed in range(2)]


def logprobs(folder, **options):
    """Of the second halves of the windows, each from a single step."""
    engine = InferEngine.from_pretrained(folder, **options)
    logits = np.float64([all_logits(engine, window)[SIZE // 2 : -1] for window in WINDOWS])
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_only_whole_windows_are_taken():
    assert cut_windows(list(range(11)), 4, 8) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert cut_windows(list(range(11)), 4, 1) == [[0, 1, 2, 3]]
    with pytest.raises(ConfigError, match="at least 12"):
        cut_windows(list(range(11)), 12)


def test_the_measures_follow_their_definitions(tiny_folder):
    exact, tested = logprobs(tiny_folder, dtype="float32"), logprobs(tiny_folder, quantization="q4")
    args = EngineArgs(tiny_folder, quantization="q4")
    assert kl_divergence(args, WINDOWS) == pytest.approx((np.exp(exact) * (exact - tested)).sum(axis=-1).mean())
    scores = np.take_along_axis(tested, np.array(WINDOWS)[:, SIZE // 2 + 1 :, None], axis=-1)
    assert perplexity(args, WINDOWS) == pytest.approx(np.exp(-scores.mean()))


def test_a_stored_reference_serves_every_format_but_no_other_model_or_text(tiny_folder, tmp_path):
    folder = tmp_path / "references"
    kl_divergence(EngineArgs(tiny_folder, quantization="q8"), WINDOWS[:1], folder)
    save_tiny_model(tmp_path / "other", dtype="float16")
    for model, windows, num_computed in [
        (tiny_folder, WINDOWS[:1], 1),
        (tiny_folder, WINDOWS[1:], 2),
        (tmp_path / "other", WINDOWS[:1], 2),
    ]:
        args = EngineArgs(model, quantization="q4")
        expected = kl_divergence(args, windows)
        with mock.patch.object(divergence, "_logits", wraps=divergence._logits) as computing:
            assert kl_divergence(args, windows, folder) == expected
        assert computing.call_count == num_computed
