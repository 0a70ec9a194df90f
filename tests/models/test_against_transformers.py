import functools
import json
import mmap

import numpy as np
import pytest
import torch
import transformers

from tests.support import (
    GEMMA4_EXPERTS,
    GPT2,
    SMOL,
    TINY_CONFIGS,
    all_logits,
    edit_json,
    generate_one,
    greedy,
    random_ids,
    reference_logits,
    save_mxfp4_gpt_oss,
    save_tiny_model,
)
from treadle import CheckpointError, InferEngine

TEXT = "The treadle of a loom is worked by the foot, which leaves both hands free for the shuttle. In 1733, 天気 😀 "
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(params=[SMOL, GPT2], ids=["smol", "gpt2"])
def pair(request, real, backend, reference):
    return real(request.param, backend), reference(request.param)


def both_logits(llm, model, text):
    token_ids = llm.get_tokenizer().encode(text)
    logits = all_logits(llm.llm_engine.infer_engine, token_ids)
    # That went behind the scheduler's back, and overwrote cached blocks.
    llm.reset_prefix_cache()
    return torch.tensor(logits), torch.tensor(reference_logits(model, token_ids))


def test_real_logits_match_at_every_position(pair):
    torch.testing.assert_close(*both_logits(*pair, TEXT), atol=1e-3, rtol=0)


def test_real_logits_match_over_several_spans(smol, reference):
    torch.testing.assert_close(*both_logits(smol, reference(SMOL), TEXT * 9), atol=1e-3, rtol=0)


def test_gpt2_log_probabilities_match_over_several_spans(gpt2, reference):
    # GPT-2's logits share an offset near -100 that float32 cannot pin down: on this text transformers' own two
    # attention paths differ by 1.6e-3, and it differs from its float64 result by 2.4e-3. The softmax removes it.
    ours, theirs = both_logits(gpt2, reference(GPT2), TEXT * 9)
    torch.testing.assert_close(ours.log_softmax(1), theirs.log_softmax(1), atol=1e-3, rtol=0)


@functools.cache
def greedy_tokens(model, prompt_ids):
    output = model.generate(torch.tensor([prompt_ids]), do_sample=False, min_new_tokens=64, max_new_tokens=64)
    return output[0, -64:].tolist()


def test_real_greedy_tokens_are_equal(pair):
    llm, model = pair
    result = generate_one(llm, "The history of weaving begins", greedy(64, min_tokens=64))
    assert result.outputs[0].token_ids == greedy_tokens(model, tuple(result.prompt_token_ids))


def assert_matches(folder, model, backend="native", length=300, **options):
    token_ids = random_ids(length)
    engine = InferEngine.from_pretrained(folder, dtype="float32", backend=backend, max_model_len=length, **options)
    np.testing.assert_allclose(all_logits(engine, token_ids), reference_logits(model, token_ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"dtype": "bfloat16", "shard_size": "60KB"}),
        ("llama", {"dtype": "float16", "tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 34, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        *((model_type, {}) for model_type in TINY_CONFIGS),
        ("mistral", {"sliding_window": None}),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 30, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "decoder_sparse_step": 3, "use_sliding_window": True, "sliding_window": 50},
        ),
        ("smollm3", {"no_rope_layers": [1, 0, 0, 1], "use_sliding_window": True, "sliding_window": 30}),
        ("gemma3_text", {"query_pre_attn_scalar": 70, "layer_types": ["sliding_attention", "full_attention"] * 3}),
        ("gemma4_text", GEMMA4_EXPERTS),
        ("lfm2", {"conv_L_cache": 2, "block_auto_adjust_ff_dim": False, "conv_bias": False}),
        ("qwen3_5_text", {"layer_types": None, "num_hidden_layers": 4, "linear_value_head_dim": 64}),
        ("gpt2", {"n_inner": 77, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("gpt2", {"dtype": "bfloat16", "scale_attn_weights": False, "n_head": 15}),
    ],
)
def test_tiny_logits_match(tmp_path, model_type, options, backend):
    assert_matches(tmp_path, save_tiny_model(tmp_path, model_type, **options), backend)


@pytest.mark.parametrize(
    "model_type", ["qwen2", "qwen3_moe", "phi3", "gemma3_text", "gpt_oss", "lfm2", "qwen3_5_moe_text", "gemma4_text"]
)
def test_ranks_match_too(tmp_path, model_type):
    assert_matches(tmp_path, save_tiny_model(tmp_path, model_type), tensor_parallel_size=2)


def test_longrope_has_its_short_factors_and_its_original_context_unless_more_is_asked_for(tmp_path):
    assert_matches(tmp_path, save_tiny_model(tmp_path, "phi3"), length=64)
    assert InferEngine.from_pretrained(tmp_path).max_model_len == 64


def test_the_text_part_of_a_gemma_that_can_see(tmp_path):
    text = save_tiny_model(tmp_path / "text", "gemma3_text")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 16,
        "patch_size": 4,
    }
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_matches(tmp_path, whole)
    # The published files have the older spelling of all this.
    older = {"rope_theta": 5000, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    kept = {
        name: value for name, value in text.config.to_dict().items() if name not in ("rope_parameters", "layer_types")
    }
    edit_json(tmp_path / "config.json", text_config=kept | older)
    assert_matches(tmp_path, whole)


_SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_SIGHT = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "text_type", "vision"),
    [
        ("gemma4", "gemma4_text", _SIGHT | {"num_key_value_heads": 1, "head_dim": 8}),
        ("gemma4_unified", "gemma4_unified_text", {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}),
        ("lfm2_vl", "lfm2", _SIGHT),
        ("mistral3", "ministral3", _SIGHT | {"head_dim": 8}),
        ("qwen3_5", "qwen3_5_text", _QWEN_SIGHT),
        ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_SIGHT),
    ],
)
@pytest.mark.parametrize("original_names", [True, False])
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, model_type, text_type, vision, original_names):
    text = save_tiny_model(tmp_path / "text", text_type)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, max_shard_size="200KB", save_original_format=original_names)
    assert_matches(tmp_path, whole)
    for overrides in ({"max_position_embeddings": 96}, {"text_config": {"max_position_embeddings": 96}}):
        assert InferEngine.from_pretrained(tmp_path, hf_overrides=overrides).max_model_len == 96
    if model_type == "mistral3":
        # As transformers leaves it when it saves a published checkpoint again.
        assert not text.config.tie_word_embeddings
        edit_json(tmp_path / "config.json", tie_word_embeddings=True)
        assert_matches(tmp_path, whole)


def test_gemma4_leaves_its_layers_embeddings_in_their_file_and_reads_older_configurations(tmp_path):
    model, name = save_tiny_model(tmp_path, "gemma4_text"), "model.embed_tokens_per_layer.weight"
    edit_json(tmp_path / "config.json", per_layer_config=None, global_head_dim=32)
    assert_matches(tmp_path, model)
    engine = InferEngine.from_pretrained(tmp_path, quantization="q8")
    assert isinstance(engine._ranks._workers[0].backend.mapped.values.base.base, np.memmap | mmap.mmap)
    engine.load_param(name, np.ones((259, 160), np.float32))
    assert (engine.state_dict()[0][name] == 1).all()


@pytest.mark.slow
@pytest.mark.backend("native")
@pytest.mark.parametrize("model_type", ["gemma4_text", "qwen3_5_text"])
def test_stages_match_too(tmp_path, model_type, backend):
    assert_matches(tmp_path, save_tiny_model(tmp_path, model_type), pipeline_parallel_size=2)


def test_mxfp4_experts_stay_at_four_bits_and_keep_their_values(tmp_path, backend):
    model = save_mxfp4_gpt_oss(tmp_path)
    assert_matches(tmp_path, model, backend)
    for num_ranks in (1, 2):
        engine = InferEngine.from_pretrained(tmp_path, tensor_parallel_size=num_ranks)
        assert "mxfp4" in engine.describe()
        for name, axis in (("gate_up_proj", 2), ("down_proj", 1)):
            found = np.concatenate([state[f"model.layers.1.mlp.experts.{name}"] for state in engine.state_dict()], axis)
            np.testing.assert_array_equal(found, getattr(model.model.layers[1].mlp.experts, name).detach())
        expected = reference_logits(model, random_ids(100))
        # The experts' inputs are rounded to 8 bits, and now and then that changes a later choice of experts.
        assert np.median(np.abs(all_logits(engine, random_ids(100)) - expected)) < 0.02 * expected.std()
    down = model.model.layers[1].mlp.experts.down_proj
    down.data = -down.data
    engine.load_param("model.layers.1.mlp.experts.down_proj", down)
    expected = reference_logits(model, random_ids(100))
    assert np.median(np.abs(all_logits(engine, random_ids(100)) - expected)) < 0.02 * expected.std()


def test_old_and_new_spellings_of_rope_agree(tmp_path):
    model = save_tiny_model(tmp_path, rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0})
    assert "rope_theta" not in json.loads((tmp_path / "config.json").read_text())
    assert_matches(tmp_path, model)
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=700, rope_scaling={"type": "linear", "factor": 3}
    )
    assert_matches(tmp_path, model)
    edit_json(tmp_path / "config.json", rope_scaling={"type": "dynamic", "factor": 3})
    with pytest.raises(CheckpointError, match="rope kind 'dynamic'"):
        InferEngine.from_pretrained(tmp_path)
