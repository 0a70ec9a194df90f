"""A tensor that could change the logits is read or refused, in safetensors and in GGUF."""

import pytest
import torch
import transformers

from tests.checkpoint.ollama_files import write_blob
from tests.models.test_against_transformers import assert_matches
from tests.support import GEMMA4_EXPERTS, edit_json, edit_tensors, save_tiny_model
from treadle import CheckpointError, InferEngine

LAYER = "model.layers.1"


def add_tensors(folder, more):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | more)


@pytest.mark.parametrize(
    ("model_type", "settings", "name"),
    [
        ("llama", {}, f"{LAYER}.self_attn.q_proj.bias"),
        ("llama", {}, f"{LAYER}.self_attn.k_norm.weight"),
        ("llama", {}, f"{LAYER}.mlp.down_proj.weight_scale"),
        ("llama", {}, f"{LAYER}.mlp.up_proj.lora_A.weight"),
        ("llama", {}, "model.norm.bias"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.bias"),
        ("qwen3_moe", {}, "model.layers.0.mlp.gate.e_score_correction_bias"),
        ("gemma4_text", GEMMA4_EXPERTS, "model.layers.4.self_attn.v_proj.weight"),
    ],
)
def test_a_safetensors_tensor_without_a_place_is_named(tmp_path, model_type, settings, name):
    save_tiny_model(tmp_path, model_type, **settings)
    add_tensors(tmp_path, {name: torch.ones(8)})
    for num_ranks in (1, 2):
        with pytest.raises(CheckpointError, match=f"has the tensor '{name}'"):
            InferEngine.from_pretrained(tmp_path, tensor_parallel_size=num_ranks)


def test_biases_that_the_configuration_denies_load_once_it_is_overridden(tmp_path):
    model = save_tiny_model(tmp_path, attention_bias=True)
    edit_json(tmp_path / "config.json", attention_bias=False)
    with pytest.raises(CheckpointError, match=r"_proj\.bias"):
        InferEngine.from_pretrained(tmp_path)
    assert_matches(tmp_path, model, length=20, hf_overrides={"attention_bias": True}, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", [f"{LAYER}.self_attn.rotary_emb.inv_freq", f"{LAYER}.self_attn.k_scale", "score.weight"]),
        ("llama", [f"{LAYER}.mlp.up_proj.input_scale", "model.layers.2.mlp.up_proj.bias", "visual.blocks.1.norm.bias"]),
        ("gpt2", ["transformer.h.1.attn.bias", "transformer.h.1.attn.masked_bias"]),
        ("gemma4_text", [f"model.layers.4.self_attn.{each}.weight" for each in ("k_proj", "v_proj", "k_norm")]),
    ],
)
def test_tensors_that_change_nothing_are_let_be(tmp_path, model_type, names):
    model = save_tiny_model(tmp_path, model_type)
    add_tensors(tmp_path, {name: torch.ones(8) for name in names} | {"lm_head.bias": torch.zeros(8).bfloat16()})
    assert_matches(tmp_path, model, length=20)


def test_a_tied_head_may_be_stored_only_as_a_copy(tmp_path):
    model = save_tiny_model(tmp_path, tie_word_embeddings=True)
    embedding = model.model.embed_tokens.weight.detach()
    add_tensors(tmp_path, {"lm_head.weight": embedding.bfloat16()})
    assert_matches(tmp_path, model, length=20)
    add_tensors(tmp_path, {"lm_head.weight": embedding + 0.01})
    with pytest.raises(CheckpointError, match="set tie_word_embeddings to false in hf_overrides"):
        InferEngine.from_pretrained(tmp_path)
    untied = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_matches(tmp_path, untied, length=20, hf_overrides={"tie_word_embeddings": False})


def test_another_parts_head_is_not_taken_for_a_tied_one(tmp_path):
    model = save_tiny_model(tmp_path, tie_word_embeddings=False)
    add_tensors(tmp_path, {"mtp.lm_head.weight": model.lm_head.weight.detach() + 1})
    assert_matches(tmp_path, model, length=20)


@pytest.mark.parametrize(
    "name", ["blk.1.attn_q.bias", "blk.0.ffn_down.scale", "blk.1.attn_k_norm.weight", "output.bias", "output_norm.bias"]
)
def test_a_gguf_tensor_without_a_place_is_named(tmp_path, name):
    save_tiny_model(tmp_path, dtype="bfloat16", tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match=f"has the tensor '{name}'"):
        InferEngine.from_pretrained(write_blob(tmp_path, "llama", tensors={name: torch.ones(8)}))
    if name.endswith("bias"):
        InferEngine.from_pretrained(write_blob(tmp_path, "llama", tensors={name: torch.zeros(8)}))
