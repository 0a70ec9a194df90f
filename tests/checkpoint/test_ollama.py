"""Blobs as Ollama's converter writes them give the logits of the original in transformers."""

import numpy as np
import pytest
import torch

from tests.checkpoint.ollama_files import write_blob
from tests.models.test_against_transformers import LLAMA3_ROPE
from tests.support import (
    GEMMA4_EXPERTS,
    TINY_CONFIGS,
    all_logits,
    edit_tensors,
    random_ids,
    reference_logits,
    save_mxfp4_gpt_oss,
    save_tiny_model,
)
from treadle import CheckpointError, InferEngine

PLAIN_ROPE = {"rope_type": "default", "rope_theta": 900.0}
MINISTRAL_ROPE = TINY_CONFIGS["ministral3"]["rope_parameters"] | {"beta_fast": 4.0, "beta_slow": 0.5}
GEMMA_YARN = PLAIN_ROPE | {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
}
PHI_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + each for each in range(8)]}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
LENGTH = 100


def gemma_ropes(full, local_theta=100.0):
    local = {"rope_type": "default", "rope_theta": local_theta}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def assert_matches(blob, model, **options):
    token_ids = random_ids(LENGTH)
    engine = InferEngine.from_pretrained(blob, dtype="float32", max_model_len=LENGTH, **options)
    # Only the eager experts run in float64.
    model.set_experts_implementation("eager")
    expected = reference_logits(model.double(), token_ids)
    np.testing.assert_allclose(all_logits(engine, token_ids), expected, atol=2e-4, rtol=0)


CASES = {
    "Llama 3": ("llama", "llama", False, {"rope_parameters": LLAMA3_ROPE}),
    "wide heads": ("llama", "mistral", False, {"sliding_window": None}),
    "Ministral 3": ("mistral3", "ministral3", False, {"rope_parameters": MINISTRAL_ROPE}),
    "Devstral 2": ("mistral3", "ministral3", False, {"rope_parameters": MINISTRAL_ROPE | {"mscale_all_dim": 0.0}}),
    "Mistral Small": ("mistral3", "mistral", False, {"sliding_window": None, "rope_parameters": PLAIN_ROPE}),
    "Phi-3": ("phi3", "phi3", False, {"rope_parameters": PHI_ROPE, "sliding_window": 70}),
    "Qwen2": ("qwen2", "qwen2", False, {"use_sliding_window": False, "rope_parameters": PLAIN_ROPE}),
    "Qwen3": ("qwen3", "qwen3", False, {}),
    "Qwen3 experts": ("qwen3moe", "qwen3_moe", False, {"mlp_only_layers": [], "norm_topk_prob": False, "head_dim": 16}),
    "Qwen3.5 early": ("qwen35", "qwen3_5_text", True, {}),
    "Qwen3.5": ("qwen35", "qwen3_5_text", False, ALTERNATING),
    "Qwen3.5 experts early": ("qwen35moe", "qwen3_5_moe_text", True, {}),
    "Qwen3.5 experts": ("qwen35moe", "qwen3_5_moe_text", False, ALTERNATING),
    "LFM2": ("lfm2", "lfm2", False, {"conv_bias": False, "intermediate_size": 200}),
    "Gemma 3 1B early": ("gemma3", "gemma3_text", True, gemma_ropes(PLAIN_ROPE)),
    "Gemma 3 with YaRN and a cap": (
        "gemma3",
        "gemma3_text",
        False,
        gemma_ropes(GEMMA_YARN)
        | {"final_logit_softcapping": 5.0, "layer_types": ["sliding_attention", "full_attention"] * 3},
    ),
    "Gemma 4": ("gemma4", "gemma4_text", False, {}),
    "Gemma 4 experts early": ("gemma4", "gemma4_text", True, GEMMA4_EXPERTS),
    "Gemma 4 experts": ("gemma4", "gemma4_text", False, GEMMA4_EXPERTS),
}


@pytest.mark.parametrize("case", CASES)
def test_a_blob_gives_the_originals_logits(tmp_path, case):
    architecture, model_type, early, settings = CASES[case]
    model = save_tiny_model(tmp_path, model_type, "bfloat16", **settings)
    assert_matches(write_blob(tmp_path, architecture, early), model)


@pytest.mark.parametrize(("num_layers", "query_scalar"), [(34, 32), (62, 16)], ids=["4B", "27B"])
def test_the_larger_gemmas_get_what_their_blobs_leave_out(tmp_path, num_layers, query_scalar):
    ropes = gemma_ropes({"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}, local_theta=1e4)
    sizes = {"num_hidden_layers": num_layers, "query_pre_attn_scalar": query_scalar}
    model = save_tiny_model(tmp_path, "gemma3_text", "bfloat16", **sizes, **ropes)
    # These norms add 1 themselves. With more gain, so many layers would multiply the rounding errors.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.copy_((weight - 1).bfloat16())
    edit_tensors(
        tmp_path / "model.safetensors", lambda old: {name: model.state_dict()[name].bfloat16() for name in old}
    )
    assert_matches(write_blob(tmp_path, "gemma3"), model)


@pytest.mark.parametrize("early", [True, False], ids=["joined", "split"])
def test_gptoss_gives_the_originals_logits_and_keeps_its_experts_codes(tmp_path, early):
    model = save_mxfp4_gpt_oss(tmp_path, dtype="bfloat16")
    blob = write_blob(tmp_path, "gptoss", early)
    assert_matches(blob, model)
    assert_matches(blob, model, tensor_parallel_size=2)
    engines = [InferEngine.from_pretrained(each, max_model_len=LENGTH) for each in (blob, tmp_path)]
    assert "mxfp4" in engines[0].describe()
    np.testing.assert_array_equal(*(all_logits(engine, random_ids(LENGTH)) for engine in engines))


@pytest.mark.parametrize(
    ("architecture", "model_type", "keys", "cause"),
    [
        ("gemma3", "gemma3_text", {"attention.causal": False}, "'gemma3.attention.causal' = False"),
        ("mistral3", "ministral3", {"rope.scaling.mscale": 0.5}, "'mistral3.rope.scaling.mscale' = 0.5"),
        ("qwen35moe", "qwen3_5_moe_text", {"norm_top_k_prob": False}, "'norm_topk_prob' = False"),
        ("gemma4", "gemma4_text", {"rope.dimension_count_swa": 8}, "'gemma4.rope.dimension_count_swa' = 8"),
    ],
)
def test_what_cannot_be_applied_is_named(tmp_path, architecture, model_type, keys, cause):
    save_tiny_model(tmp_path, model_type, "bfloat16")
    with pytest.raises(CheckpointError, match=cause):
        InferEngine.from_pretrained(write_blob(tmp_path, architecture, early=True, keys=keys))
