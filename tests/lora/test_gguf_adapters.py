"""Adapters from llama.cpp's converter, and either kind of adapter on a GGUF base."""

import shutil

import gguf
import numpy as np
import pytest

from tests.checkpoint.converter import run_converter
from tests.checkpoint.gguf_files import rewritten, write_llama
from tests.checkpoint.test_gguf import MIXED, UNWRITTEN, reference_for
from tests.lora.adapter_files import CONFIG, EVERYTHING, LAYERS, PREFIX, edit_adapter, write_adapter
from tests.lora.comparing import IDS, adapted_logits, assert_agrees, every_target, load, matched, peft_logits
from tests.pooling.tiny_families import save_tiny
from tests.support import SMOL, all_logits, edit_json, save_tiny_model
from treadle import CheckpointError
from treadle.checkpoint.hub import Repository


@pytest.fixture(scope="module")
def converter():
    return run_converter


def convert_adapter(converter, base):
    # The converter expects this of Qwen3.5, and has no --no-mtp for adapters.
    if "qwen3_5" in (base / "config.json").read_text():
        edit_json(base / "config.json", mtp_num_hidden_layers=1)
    return converter(base / "adapter", "--base", str(base))


def convert_base(converter, folder, *options):
    # The converter knows only real tokenizers.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Repository(SMOL).folder_with(name) / name, folder)
    return converter(folder, "--outtype", "f32", *options)


@pytest.mark.parametrize("model_type", ["mistral", "phi3", "smollm3", "gemma4_text", "lfm2", "gpt_oss"])
def test_a_converted_adapter_gives_pefts_answers(converter, tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type)
    targets = [name for name in every_target(model)["target_modules"] if name != "lm_head"]
    if model_type == "gemma4_text":
        # For this, the converter would want a real tokenizer.
        targets.remove("model.embed_tokens")
    expected = peft_logits(tmp_path / "adapter", model, target_modules=targets, lora_alpha=6, spread=0.05)
    assert_agrees(load(tmp_path), converter(tmp_path / "adapter", "--base", str(tmp_path)), expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_either_kind_of_adapter_applies_to_either_kind_of_base(converter, tmp_path, model_type):
    # Three value heads for each key head, so that the two orders of those are not each other's inverse.
    settings = UNWRITTEN.get(model_type) or {"linear_num_value_heads": 6}
    model = save_tiny_model(tmp_path, model_type, vocab_size=49152, **settings)
    expected = peft_logits(tmp_path / "adapter", model, spread=0.05, **every_target(model))
    adapters = tmp_path / "adapter", convert_adapter(converter, tmp_path)
    for base in (tmp_path, convert_base(converter, tmp_path, *["--no-mtp"] * (model_type != "llama"))):
        engine = load(base)
        for adapter in adapters:
            assert_agrees(engine, adapter, expected)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_moe_text"])
def test_converted_experts(converter, tmp_path, model_type):
    """The converter takes them only as modules of their own."""
    save_tiny_model(tmp_path, model_type, **UNWRITTEN.get(model_type, {}))
    adapter = write_adapter(tmp_path / "adapter", tmp_path, [*LAYERS, "gate", "shared_expert_gate"])
    engine = load(tmp_path)
    assert_agrees(engine, convert_adapter(converter, tmp_path), adapted_logits(engine, adapter))


def test_a_converted_adapter_of_an_encoder(converter, tmp_path):
    save_tiny(tmp_path, "bert")
    adapter = write_adapter(tmp_path / "adapter", tmp_path, ["query", "value", "dense", "word_embeddings"])
    engine = load(tmp_path, pooler_config={"pooling_type": "MEAN"})
    assert matched(engine, converter(adapter, "--base", str(tmp_path))).digest == matched(engine, adapter).digest


@pytest.mark.parametrize(("type_name", "bound"), [("f16", 2**-10), ("bf16", 2**-7), ("q8_0", 2**-6)])
def test_the_converters_other_types(converter, tmp_path, type_name, bound):
    save_tiny_model(tmp_path, "mistral")
    adapter = write_adapter(tmp_path / "adapter", tmp_path, EVERYTHING, rank=32)
    engine, path = load(tmp_path), converter(adapter, "--base", str(tmp_path), "--outtype", type_name)
    for rounded, exact in zip(matched(engine, path).updates, matched(engine, adapter).updates, strict=True):
        products = [each.scale * each.expanding @ each.reducing for each in (rounded, exact)]
        assert 0 < np.linalg.norm(np.subtract(*products)) < bound * np.linalg.norm(products[1])


def test_a_base_of_k_quants_is_as_near_to_peft_as_without_an_adapter(tiny_folder, tmp_path):
    model = reference_for(write_llama(tmp_path / "model.gguf", tiny_folder, MIXED))
    expected = peft_logits(tmp_path / "adapter", model, target_modules=list(EVERYTHING), spread=0.05)
    engine = load(tmp_path / "model.gguf", dtype="auto")
    error = np.sqrt(np.square(adapted_logits(engine, tmp_path / "adapter") - expected).mean()) / expected.std()
    effect = np.sqrt(np.square(all_logits(engine, IDS) - expected).mean()) / expected.std()
    print(f"error {error:.3f}; effect {effect:.3f}")
    # The inputs of each of six products are rounded to 8 bits.
    assert error < 6 * 2**-7 < effect / 4


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0"])
def test_a_saved_embedding_is_compared_with_a_quantised_one_within_its_rounding(tiny_folder, tmp_path, type_name):
    path, kind = tmp_path / "model.gguf", gguf.GGMLQuantizationType[type_name]
    embedding = write_llama(path, tiny_folder, {"token_embd": type_name})["token_embd"]
    # As far from the codes as a real embedding is from its own.
    sample = np.random.default_rng(0).standard_t(5, embedding.shape).astype(np.float32)
    rounding = sample - gguf.dequantize(gguf.quantize(sample, kind), kind)
    original = embedding + rounding * embedding.std(1, keepdims=True) / sample.std(1, keepdims=True)
    halves = {f"{PREFIX}model.layers.0.self_attn.q_proj.lora_{each}.weight": np.eye(256, dtype="f") for each in "AB"}
    adapter, engine = write_adapter(tmp_path / "adapter", tiny_folder, rank=256), load(path, dtype="auto")
    edit_adapter(adapter, lambda _: halves | {f"{PREFIX}model.embed_tokens.weight": original})
    matched(engine, adapter)
    original[7] = original.mean(0)
    edit_adapter(adapter, lambda _: halves | {f"{PREFIX}model.embed_tokens.weight": original})
    with pytest.raises(CheckpointError, match="row 7 differs"):
        matched(engine, adapter)


def test_what_is_refused_in_a_gguf_file(converter, tiny_folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny_folder, ["q_proj"])
    (adapter / "README.md").write_text("---\nbase_model: org/Tiny-1B\n---\n")
    path, engine = converter(adapter, "--base", str(tiny_folder)), load(tiny_folder)
    rows = np.ones((4, 72), np.float32)
    cases = [
        ({"general.architecture": "qwen2"}, {}, "architecture is 'qwen2', and this is a llama model.*org/Tiny-1B"),
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"general.type": "model"}, {}, "general.type is 'model'"),
        ({"adapter.type": "control_vector"}, {}, "adapter.type is 'control_vector'"),
        ({"adapter.lora.alpha": "8"}, {}, "alpha must be a number"),
        ({"adapter.lora.rescale": 2.0}, {}, "adapter.lora.rescale"),
        ({}, {"blk.0.attn_norm.weight": rows[0]}, "whole tensor 'blk.0.attn_norm.weight'"),
        ({}, {"blk.0.attn_v.weight.lora_a": rows}, "only one of lora_A and lora_B"),
        ({}, {"blk.2.attn_q.weight.lora_a": rows, "blk.2.attn_q.weight.lora_b": rows.T.copy()}, "does not have"),
        ({}, {"blk.0.attn_q.weight.lora_b": rows}, "shapes"),
    ]
    for keys, tensors, message in cases:
        with pytest.raises(CheckpointError, match=message):
            matched(engine, rewritten(path, keys, tensors))
    # As in llama.cpp.
    assert {each.scale for each in matched(engine, rewritten(path, {"adapter.lora.alpha": None})).updates} == {1}

    edit_json(adapter / CONFIG, alora_invocation_tokens=[5, 6])
    with pytest.raises(CheckpointError, match="aLoRA"):
        matched(engine, converter(adapter, "--base", str(tiny_folder)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        matched(engine, path)
