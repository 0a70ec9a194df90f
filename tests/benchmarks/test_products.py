"""The multiply-adds that `treadle bench --profile` holds against the machine's peak."""

import numpy as np
import pytest

from tests.checkpoint.gguf_files import write_llama
from tests.support import TINY_VOCAB, all_logits, ints, random_ids, save_tiny_model, step_inputs
from treadle import EngineArgs, InferEngine
from treadle.bench import local
from treadle.bench.workloads import Workload

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2}
PROJECTIONS = 64 * (4 + 2 + 2 + 4) * 32
HEAD = 64 * TINY_VOCAB


@pytest.mark.parametrize("num_rows", [1, 150])
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_row_counts_once_for_each_weight(tmp_path, num_rows, ranks):
    save_tiny_model(tmp_path, "qwen3", **SIZES, intermediate_size=96)
    engine = InferEngine.from_pretrained(tmp_path, tensor_parallel_size=ranks)
    all_logits(engine, random_ids(num_rows))
    assert engine.multiply_adds() == {"f32": num_rows * (2 * (PROJECTIONS + 3 * 64 * 96) + HEAD)}


@pytest.mark.parametrize("num_rows", [1, 150])
def test_only_the_chosen_experts_count(tmp_path, num_rows):
    save_tiny_model(
        tmp_path,
        "qwen3_moe",
        **SIZES,
        moe_intermediate_size=96,
        num_experts=5,
        num_experts_per_tok=2,
        mlp_only_layers=[],
    )
    engine = InferEngine.from_pretrained(tmp_path, quantization="q8")
    all_logits(engine, random_ids(num_rows))
    assert engine.multiply_adds() == {
        "q8": num_rows * (2 * (PROJECTIONS + 2 * 3 * 64 * 96) + HEAD),
        "f32": num_rows * 2 * 5 * 64,
    }


def test_a_file_of_mixed_types_is_held_against_the_peak_of_the_commonest(tiny_folder, tmp_path, monkeypatch):
    types = dict.fromkeys(["attn_q", "attn_k", "attn_output", "ffn_gate", "ffn_up"], "Q4_K") | {"ffn_down": "Q6_K"}
    write_llama(tmp_path / "model.gguf", tiny_folder, types)
    monkeypatch.setattr(local, "measure_peaks", lambda weight_format, _: (1e9, {"q4k": 4e9}[weight_format]))
    engine = local.LocalEngine(EngineArgs(tmp_path / "model.gguf"), with_peaks=True)
    engine.run(Workload([(random_ids(40, seed=1), 1)]))
    before = engine.engine.infer_engine.multiply_adds().total()
    result = engine.run(Workload([(random_ids(40, seed=2), 1)]))
    reached, peak = result.peaks["G multiply-adds/s in matmul"]
    assert (reached * 1e9 * result.profile["matmul"], peak) == (pytest.approx(before), 4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("logit_rows", [[], [39], [0, 7, 8, 30, 31, 39], [9, 3], [5, 5]], ids=str)
def test_only_logit_rows_go_through_the_end_of_the_last_layer(tmp_path, ranks, logit_rows):
    save_tiny_model(tmp_path, "qwen3", **SIZES, intermediate_size=96)
    engine = InferEngine.from_pretrained(tmp_path, tensor_parallel_size=ranks)
    expected = all_logits(engine, random_ids(40))[logit_rows]
    whole = engine.multiply_adds().total()
    inputs = step_inputs([(random_ids(40), 0, range(3))])
    inputs.logit_rows = ints(logit_rows)
    np.testing.assert_array_equal(engine.forward(inputs), expected)
    # Rows that are out of order stay where they are.
    dropped = 40 - len(logit_rows) if logit_rows == sorted(set(logit_rows)) else 0
    spared = dropped * (64 * 4 * 32 + 3 * 64 * 96) + (40 - len(logit_rows)) * HEAD
    assert engine.multiply_adds().total() - whole == whole - spared
