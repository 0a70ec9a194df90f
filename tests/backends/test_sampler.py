import numpy as np
import pytest
import torch

from tests.backends.harness import ISAS, TORCH_DEVICES, Harness, every_isa_and_device, normal
from tests.support import ints
from treadle import SamplingInputs


def sampling_for(count, vocab_size, biases=None, history=(), **fields):
    """The same settings for each of `count` rows, but a different noise key."""
    biases = biases or {}
    whole = {"forced_ids": -1, "top_k": 0, "num_top": 0, "num_candidates": 0, "mask_rows": -1, "prompt_lengths": 0}
    real = {
        "temperature": 1,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
    }
    return SamplingInputs(
        vocab_size=vocab_size,
        reports_logits=fields.get("reports_logits", False),
        reports_processed=fields.get("reports_processed", False),
        noise_keys=np.arange(count, dtype=np.uint64),
        masks=fields.get("masks", np.zeros((0, -(-vocab_size // 32)), np.uint32)),
        bias_offsets=ints(np.arange(count + 1) * len(biases)),
        bias_ids=ints(list(biases) * count),
        bias_values=np.float32(list(biases.values()) * count),
        history_offsets=ints(np.arange(count + 1) * len(history)),
        history_ids=ints(list(history) * count),
        **{name: np.full(count, fields.get(name, value), np.int32) for name, value in whole.items()},
        **{name: np.full(count, fields.get(name, value), np.float32) for name, value in real.items()},
    )


def sample(isa, logits, count=1, vocab_size=None, **fields):
    sampling = sampling_for(count, vocab_size or len(logits), **fields)
    return Harness(isa, logits[None], lambda _, rows: rows).run(logit_rows=ints([0] * count), sampling=sampling)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def intended_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.exp(log_softmax(logits / temperature))
    weights[weights < min_p * weights.max()] = 0
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    weights /= weights.sum()
    weights[order[np.cumsum(weights[order]) - weights[order] >= top_p]] = 0
    return weights / weights.sum()


SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 2.0, "top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 12, "top_p": 0.8},
]


@every_isa_and_device
@pytest.mark.parametrize("settings", SETTINGS)
def test_draws_follow_the_intended_distribution(isa, settings):
    logits, count = normal(45), 20_000
    observed = np.bincount(sample(isa, logits, count, **settings).chosen["id"], minlength=45)
    expected = count * intended_distribution(logits, **settings)
    possible = expected > 0
    assert not observed[~possible].any()
    freedom = possible.sum() - 1
    chi_square = (np.square(observed - expected)[possible] / expected[possible]).sum()
    assert chi_square < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_isa_draws_and_scores_the_same(settings):
    first, *others = (sample(isa, 3 * normal(1237), 100, num_top=3, **settings) for isa in ISAS)
    assert len(set(first.chosen["id"])) > 1
    for other in others:
        assert (other.chosen.tobytes(), other.top.tobytes()) == (first.chosen.tobytes(), first.top.tobytes())


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("settings", SETTINGS)
def test_torch_draws_what_the_native_sampler_draws(device, settings):
    rules = {"biases": {3: 4.0}, "history": [3, 5, 5], "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    counts = {"num_top": np.arange(150) % 4, "num_candidates": np.arange(150) % 7 // 5 * 3}
    # Rounding makes ties.
    logits = np.round(3 * normal(1237), 1)
    native, tensors = (sample(isa, logits, 150, **rules, **counts, **settings) for isa in (ISAS[-1], device))
    for expected, found in zip(native, tensors, strict=True):
        assert found[["id", "rank"]].tolist() == expected[["id", "rank"]].tolist()
        for name in ("logprob", "score"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


@every_isa_and_device
@pytest.mark.parametrize(("size", "scale"), [(1, 1), (33, 1e-6), (1001, 5), (50257, 3), (70, 1e20)])
def test_logprobs_ranks_and_top_tokens_match_numpy(isa, size, scale):
    logits, count = normal(size) * np.float32(scale), min(size, 20)
    expected, order = log_softmax(logits), np.argsort(-logits, kind="stable")
    result = sample(isa, logits, forced_ids=order[size // 2], num_top=count)
    assert result.top["id"].tolist() == order[:count].tolist()
    assert result.top["rank"].tolist() == list(range(1, count + 1))
    assert result.chosen["rank"][0] == size // 2 + 1
    np.testing.assert_allclose(result.top["logprob"], expected[order[:count]], rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(result.chosen["logprob"], expected[order[size // 2]], rtol=1e-6, atol=2e-6)


@every_isa_and_device
def test_rules_apply_in_order_and_leave_reported_logprobs_alone(isa):
    logits, biases, history = 3 * normal(70), {4: 2.5, 9: -np.inf, 66: -1.0}, [4, 7, 8, 8, 8, 66, 7]
    allowed = np.arange(96) % 5 != 0
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": 0.7}
    masks = np.packbits(allowed, bitorder="little").view(np.uint32)[None]
    rules = {"biases": biases, "history": history, "prompt_lengths": 3, "masks": masks, "mask_rows": 0, **penalties}
    candidates = sample(isa, logits, vocab_size=68, num_candidates=70, **rules).candidates

    expected = np.where(allowed[:70] & (np.arange(70) < 68), log_softmax(logits), -np.inf)
    expected[list(biases)] += list(biases.values())
    seen = np.isin(np.arange(70), history)
    expected = np.where(seen, np.where(expected > 0, expected / 1.4, expected * 1.4), expected)
    counts = np.bincount(history[3:], minlength=70)
    expected -= 0.3 * counts + 0.7 * (counts > 0)
    found = candidates[candidates["id"] >= 0]
    assert found["id"].tolist() == np.argsort(-expected)[: np.isfinite(expected).sum()].tolist()
    np.testing.assert_allclose(found["score"], expected[found["id"]], atol=1e-5)
    np.testing.assert_allclose(found["logprob"], log_softmax(logits)[found["id"]], atol=1e-5)


@every_isa_and_device
@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-45}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}]
)
def test_settings_at_their_edge_are_greedy(isa, settings):
    logits = normal(99)
    assert set(sample(isa, logits, 50, **settings).chosen["id"]) == {logits.argmax()}


@every_isa_and_device
def test_nan_and_infinity_give_a_token_or_say_that_there_is_none(isa):
    assert sample(isa, np.float32([np.nan, 1, -np.inf]), 20, top_p=0.5).chosen["id"].tolist() == [1] * 20
    assert sample(isa, np.float32([0, np.inf, 3])).chosen.tolist() == [(1, 0, 1, 0)]
    assert sample(isa, np.float32([np.nan, -np.inf]), top_p=0.5).chosen["id"].tolist() == [-1]
    assert sample(isa, np.float32([2, 5, 5]), temperature=0).chosen["id"].tolist() == [1]


def test_the_callers_float_mode_changes_nothing():
    logits = normal(99)
    torch.set_flush_denormal(True)
    try:
        assert set(sample(ISAS[-1], logits, 8, min_p=1).chosen["id"]) == {logits.argmax()}
    finally:
        torch.set_flush_denormal(False)


@every_isa_and_device
@pytest.mark.parametrize("settings", [*SETTINGS, {"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-5}])
def test_processed_logprobs_are_those_of_the_draws(isa, settings):
    logits = normal(45)
    raw = sample(isa, logits, 200, **settings)
    processed = sample(isa, logits, 200, num_top=45, reports_processed=True, **settings)
    assert processed.chosen["id"].tolist() == raw.chosen["id"].tolist()
    expected, top = intended_distribution(logits, **settings), processed.top[:45]
    listed = top[top["id"] >= 0]
    np.testing.assert_allclose(np.exp(listed["logprob"]), expected[listed["id"]], atol=1e-6)
    np.testing.assert_allclose(np.exp(processed.chosen["logprob"]), expected[raw.chosen["id"]], atol=1e-6)
    assert expected[listed["id"]].sum() == pytest.approx(1)


@every_isa_and_device
def test_the_reported_nucleus_is_the_drawn_one_when_top_p_falls_on_its_edge(isa):
    # Rounding makes ties, and at each edge the rounding of a sum decides.
    logits = np.round(normal(20) / 2, 1)
    for edge in np.cumsum(np.sort(np.exp(log_softmax(logits)))[::-1])[:-1].astype(np.float32):
        result = sample(isa, logits, 1500, num_top=20, top_p=edge, reports_processed=True)
        assert set(result.top["id"].tolist()) - {-1} == set(result.chosen["id"].tolist())


@pytest.mark.parametrize("reports_logits", [False, True])
def test_every_isa_reports_the_same_processed_values(reports_logits):
    fields = {"num_top": 30, "reports_processed": True, "reports_logits": reports_logits, **SETTINGS[-1]}
    assert len({sample(isa, 3 * normal(1237), 5, **fields).top.tobytes() for isa in ISAS}) == 1
