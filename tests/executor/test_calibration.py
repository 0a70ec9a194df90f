"""The formats that are fitted to a model's inputs."""

import os
import pty
import subprocess

import numpy as np
import pytest

from tests.backends.harness import ISAS
from tests.support import TINY_CONFIGS, TREADLE, all_logits, edit_tensors, random_ids, save_tiny_model
from treadle import ConfigError, EngineArgs, InferEngine
from treadle.executor import calibration
from treadle.executor.cache_sizes import STATES_PER_SEQUENCE
from treadle.executor.rank_worker import RankWorker
from treadle.quant.input_factors import input_factors

IDS = random_ids(100)
TEXT = "".join(f"Line {number} has the square {number**2}.\n" for number in range(200))


def load(model, quantization="q4", **options):
    return InferEngine.from_pretrained(model, quantization=quantization, weight_cache_bytes=0, **options)


def logits(model, quantization="q4", **options):
    return all_logits(load(model, quantization, **options), IDS)


def error(model, quantization="q4", **options):
    exact = logits(model, None, dtype="float32")
    return np.linalg.norm(logits(model, quantization, **options) - exact) / np.linalg.norm(exact)


def make_some_inputs_large(folder, norm, matrices):
    """As in trained models. The columns that they meet shrink, so the model computes what it did."""

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith(norm):
                tensor[::16] *= 16
            elif name.endswith(matrices):
                tensor[..., ::16] /= 16
        return tensors

    edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize("quantization", ["q6", "q5", "q4"])
def test_calibration_wins_back_much_of_what_large_inputs_cost(tmp_path, quantization):
    save_tiny_model(tmp_path)
    make_some_inputs_large(tmp_path, "input_layernorm.weight", ("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    assert error(tmp_path, quantization) < 0.6 * error(tmp_path, quantization, calibration="none")


def test_experts_are_calibrated_too(tmp_path):
    # With every expert chosen, no rounding changes the choice.
    save_tiny_model(tmp_path, "qwen3_moe", num_experts=3, mlp_only_layers=[])
    readers = ("gate_proj.weight", "up_proj.weight", "mlp.gate.weight")
    make_some_inputs_large(tmp_path, "post_attention_layernorm.weight", readers)
    assert error(tmp_path, "q6") < 0.6 * error(tmp_path, "q6", calibration="none")


def test_each_expert_has_its_own_factors_for_its_inner_values(tmp_path):
    save_tiny_model(tmp_path, "qwen3_moe", num_experts=3, mlp_only_layers=[])

    def change(tensors):
        for layer in range(3):
            for expert in range(3):
                name = f"model.layers.{layer}.mlp.experts.{expert}"
                tensors[f"{name}.up_proj.weight"][expert::16] *= 32
                tensors[f"{name}.down_proj.weight"][:, expert::16] /= 32
        return tensors

    edit_tensors(tmp_path / "model.safetensors", change)
    assert error(tmp_path, "q6") < 0.6 * error(tmp_path, "q6", calibration="none")


@pytest.mark.parametrize("model_type", TINY_CONFIGS)
def test_every_family_calibrates_and_still_has_its_own_weights(tmp_path, model_type):
    save_tiny_model(tmp_path, model_type)
    engines = load(tmp_path, None, dtype="float32"), load(tmp_path, "q6"), load(tmp_path, "q6", calibration="none")
    (exact,), (calibrated,), (plain,) = (engine.state_dict() for engine in engines)
    for name, values in exact.items():
        # The weights of quiet inputs are rounded more coarsely than q6's usual 3%.
        assert np.linalg.norm(calibrated[name] - values) < 0.1 * np.linalg.norm(values), name
    assert any((calibrated[name] != plain[name]).any() for name in exact)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gemma3_text"])
def test_the_weights_are_the_same_on_any_isa_and_whatever_the_threads_and_the_cache(tmp_path, monkeypatch, model_type):
    save_tiny_model(tmp_path, model_type)
    engines = [
        load(tmp_path, num_threads=1, kv_cache_dtype="float32", cache_type="static", max_model_len=16),
        load(tmp_path, num_threads=5, block_size=64, max_num_seqs=1, max_num_batched_tokens=4, seed=7),
    ]
    for isa in ISAS:
        monkeypatch.setenv("TREADLE_ISA", isa)
        engines.append(load(tmp_path))
    for engine in engines:
        np.testing.assert_equal(dict(engine.state_dict()[0]), dict(engines[0].state_dict()[0]))


@pytest.mark.slow
def test_pipeline_stages_calibrate_as_one_does(tiny_folder):
    np.testing.assert_array_equal(logits(tiny_folder, pipeline_parallel_size=2), logits(tiny_folder))


def test_tensor_parallel_ranks_calibrate_their_own_shares(tmp_path):
    save_tiny_model(tmp_path)
    make_some_inputs_large(tmp_path, "input_layernorm.weight", ("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    assert error(tmp_path, tensor_parallel_size=2) < 0.6 * error(tmp_path, tensor_parallel_size=2, calibration="none")


def test_a_hybrid_calibrates_within_the_states_that_the_smallest_load_has(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "qwen3_5_text")
    slots, allocate = [], RankWorker.allocate_cache

    def spy(rank, config):
        slots.append(config.num_state_slots)
        allocate(rank, config)

    monkeypatch.setattr(RankWorker, "allocate_cache", spy)
    load(tmp_path, num_state_slots=STATES_PER_SEQUENCE)
    assert slots == [STATES_PER_SEQUENCE] * 2


def test_a_model_with_a_tiny_context_calibrates(tmp_path):
    save_tiny_model(tmp_path, "gpt2", n_positions=8)
    assert np.isfinite(all_logits(load(tmp_path), IDS[:8])).all()


def test_damaged_weights_do_not_fail_the_load(tmp_path):
    save_tiny_model(tmp_path)
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {name: tensors[name] * np.nan})
    assert np.isnan(logits(tmp_path)).all()


def test_what_calibrated_is_part_of_the_fingerprint(tiny_folder, tmp_path):
    (tmp_path / "one").write_text(TEXT)
    (tmp_path / "two").write_text(TEXT.upper())
    engines = [load(tiny_folder, calibration=each) for each in ("self", "none", tmp_path / "one", tmp_path / "two")]
    assert len({engine.fingerprint() for engine in engines}) == 4
    assert len({all_logits(engine, IDS).tobytes() for engine in engines}) == 4
    assert load(tiny_folder, "q8").fingerprint() == load(tiny_folder, "q8", calibration="none").fingerprint()


def test_a_text_reads_the_same_however_it_was_saved(tiny_folder, tmp_path):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_text(f"\n{TEXT}\n\n", encoding="utf-8-sig", newline="\r\n")
    clean, saved = (load(tiny_folder, calibration=str(tmp_path / name)) for name in ("clean", "saved"))
    assert clean.fingerprint() == saved.fingerprint()


def test_the_model_reads_passages_from_all_over_a_text_and_continues_short_ones(tiny_folder, tmp_path, monkeypatch):
    steps, make_step = [], calibration._step
    monkeypatch.setattr(calibration, "_step", lambda ids, *rest: steps.append(ids) or make_step(ids, *rest))
    (tmp_path / "text").write_text("a" * 50_000 + "b" * 50_000)
    load(tiny_folder, calibration=tmp_path / "text")
    counts = np.bincount(np.ravel(steps))
    # Each text also has a BOS.
    assert sorted(counts[counts > 0]) == [64, 992, 992]

    steps.clear()
    (tmp_path / "text").write_text("a")
    load(tiny_folder, calibration=tmp_path / "text")
    assert len(np.unique(steps)) > 100


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b" \r\n", "has no text"), (b"\xff\xfea\0", "UTF-8")]
)
def test_a_bad_text_is_refused_by_name(tiny_folder, tmp_path, content, message):
    if content:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message) as refusal:
        load(tiny_folder, calibration=tmp_path / "mine.txt")
    assert "mine.txt" in str(refusal.value)


def test_a_text_in_the_home_of_nobody_is_refused_by_name(tiny_folder):
    with pytest.raises(ConfigError, match="~no-such-user"):
        load(tiny_folder, calibration="~no-such-user/mine.txt")


@pytest.mark.parametrize("options", [{"calibration": True}, {"calibration": "a.txt", "quantization": "q8"}], ids=str)
def test_a_calibration_that_cannot_apply_is_refused(options):
    with pytest.raises(ConfigError, match="calibration"):
        EngineArgs("any", **options)


@pytest.mark.slow
def test_a_terminal_shows_the_progress(tiny_folder):
    screen, terminal = pty.openpty()
    command = [TREADLE, "generate", tiny_folder, "Hi", "-q", "q5", "--weight-cache-bytes", "0", "--max-tokens", "1"]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True, timeout=120)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"Calibrating" in shown.read(4096)


def test_a_factor_falls_with_the_root_of_its_input():
    factors = input_factors(np.array([1, 1, 1, 1e4, 1e8]), 10**6)
    np.testing.assert_allclose(factors, [1, 1, 1, 0.1, 0.01], rtol=0.01)


@pytest.mark.parametrize("squares", [[0, 0, 0], [1, np.nan, 4], [1, np.inf, 4]], ids=str)
def test_inputs_that_say_nothing_are_left_alone(squares):
    np.testing.assert_array_equal(input_factors(np.array(squares, float), 0), [1, 1, 1])


def test_factors_stay_moderate_for_silent_and_for_enormous_inputs_and_after_few_rows():
    factors = input_factors(np.array([0, 0, 0, 0, 1e-80, 1e-80, 1e70]), 1024)
    assert 1e-4 < factors.min() < factors.max() < 4
    assert input_factors(np.array([0, 1.0, 1.0]), 2).max() < 1.1 * input_factors(np.array([0, 1.0, 1.0]), 2).min()
