import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support import all_logits, generate_one, greedy, random_ids, save_tiny_model, step_inputs
from treadle import (
    LLM,
    CacheConfig,
    CheckpointError,
    ConfigError,
    DistConfig,
    EngineStateError,
    InferEngine,
    ModelConfig,
)
from treadle.backends.cpu import _native
from treadle.executor import machine, parameters


@pytest.mark.parametrize("quantization", [None, "q8", "q4"])
def test_logits_are_equal_alone_and_in_a_batch_for_any_chunks_threads_and_isa(tiny_folder, quantization, monkeypatch):
    mine, other = random_ids(290, 1), random_ids(290, 2)
    expected = all_logits(InferEngine.from_pretrained(tiny_folder, quantization=quantization, num_threads=1), mine)
    isas = _native.supported_isas()
    for index, (chunk, num_threads) in enumerate([(1, 2), (3, 1), (16, 3), (67, 4), (128, 7), (290, 2)]):
        monkeypatch.setenv("TREADLE_ISA", isas[index % len(isas)])
        engine = InferEngine.from_pretrained(tiny_folder, quantization=quantization, num_threads=num_threads)
        for start in range(0, 290, chunk):
            piece = slice(start, start + chunk)
            logits = engine.forward(
                step_inputs([(other[piece], start, range(19)), (mine[piece], start, range(50, 31, -1))])
            )
            np.testing.assert_array_equal(logits[len(logits) // 2 :], expected[piece])


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_parameters_go_in_and_come_out_by_checkpoint_name(tmp_path, model_type, monkeypatch):
    save_tiny_model(tmp_path, model_type)
    tensors = load_file(tmp_path / "model.safetensors")
    engine = InferEngine(ModelConfig(json.loads((tmp_path / "config.json").read_text()), "f32"), DistConfig(), "cpu")
    for name, tensor in tensors.items():
        engine.load_param(name, tensor)
    monkeypatch.setattr(parameters, "_PIECE_VALUES", 500)
    for (state,) in (engine.state_dict(), InferEngine.from_pretrained(tmp_path).state_dict()):
        assert state.keys() == tensors.keys()
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(state[name], tensor.numpy())


def test_new_weights_give_a_fresh_engines_results(tiny, tmp_path):
    save_tiny_model(tmp_path, rms_norm_eps=1e-6, initializer_range=0.3, dtype="float16")
    llm, prompt, params = tiny(quantization="q8"), "a prompt that is longer than a block", greedy(logprobs=1)
    before = generate_one(llm, prompt, params).outputs
    for name, tensor in [("nonsense", np.ones(3)), ("model.norm.weight", np.ones(3))]:
        with pytest.raises(CheckpointError, match=name):
            llm.load_weights([(name, tensor)])
    assert generate_one(llm, prompt, params).outputs == before

    handle = llm.llm_engine.add_request("busy", prompt, params)
    with pytest.raises(EngineStateError, match="unfinished"):
        llm.load_weights([])
    handle.cancel()
    llm.load_weights(load_file(tmp_path / "model.safetensors").items())
    assert (
        before
        != generate_one(llm, prompt, params).outputs
        == generate_one(LLM(tmp_path, quantization="q8"), prompt, params).outputs
    )


def test_the_static_cache_needs_no_block_tables(tiny_folder):
    engine, token_ids = InferEngine.from_pretrained(tiny_folder), random_ids(40)
    expected = all_logits(engine, token_ids)
    pieces = [step_inputs([(token_ids[a:b], a, range(3))]) for a, b in [(0, 25), (25, 40)]]
    pieces = [replace(piece, block_tables=None, slot_mapping=None, logit_rows=None) for piece in pieces]
    with pytest.raises(ValueError, match="static"):
        engine.forward(pieces[0])
    engine.reset_cache(CacheConfig("static"))
    np.testing.assert_array_equal(np.vstack([engine.forward(piece) for piece in pieces]), expected)
    engine.close()
    with pytest.raises(EngineStateError, match="closed"):
        engine.forward(pieces[0])


@pytest.mark.parametrize(
    ("gigabytes", "advice"),
    [(16, "fit with -q q8"), (7.5, "fit with -q q6"), (6.9, "fit with -q q5"), (6, "fit with -q q4"), (2, "not fit")],
)
def test_a_model_too_large_is_refused_before_its_weights_are_read(tiny_folder, monkeypatch, gigabytes, advice):
    monkeypatch.setattr(machine, "usable_memory", lambda: int(gigabytes * 10**9))
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 48}
    with pytest.raises(ConfigError, match=advice):
        InferEngine.from_pretrained(tiny_folder, hf_overrides=sizes)


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(tiny):
    assert tiny(num_kv_blocks=4).llm_engine.max_model_len == 64
    assert tiny(max_model_len="1k").llm_engine.max_model_len == 1000
    with pytest.raises(ConfigError, match="the cache holds 64 tokens"):
        tiny(num_kv_blocks=4, max_model_len=100)
    with pytest.raises(ConfigError, match="context is 1024"):
        tiny(max_model_len="2K")
    with pytest.raises(ConfigError, match="of cache"):
        tiny(kv_cache_memory_bytes="100000G")


@pytest.mark.parametrize(
    ("width", "inner", "heads", "kv_heads"), [(576, 1536, 9, 3), (960, 2560, 15, 5), (2048, 8192, 32, 32)]
)
def test_a_decode_step_has_work_for_32_threads(width, inner, heads, kv_heads):
    """The shapes are those of SmolLM2's three sizes, at a context of 4,096."""
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    config = {
        "model_type": "llama",
        "vocab_size": 49152,
        "num_hidden_layers": 1,
        "max_position_embeddings": 4096,
        **sizes,
    }
    engine = InferEngine(ModelConfig(config, "q8"), DistConfig(num_threads=32), "cpu", CacheConfig(num_blocks=256))
    engine.forward(step_inputs([([5], 4095, range(256))]))
    (items,) = engine._ranks.call(lambda worker: worker.backend._plan.profile().fewest_items)
    assert min(items["matmul"], items["attention"]) >= 32


@pytest.mark.parametrize(("weight_format", "gigabytes"), [(None, 13.8), ("q8", 12.0)])
def test_gpt_oss_20b_fits_in_16_gb(tiny_folder, monkeypatch, weight_format, gigabytes):
    """The sizes are the published ones. The check of memory comes before the files, which are another model's."""
    config = {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "max_position_embeddings": 131072,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    for memory, error, message in [
        (16, CheckpointError, "has shape"),
        (8, ConfigError, rf"\({gigabytes} GB of weights"),
    ]:
        monkeypatch.setattr(machine, "usable_memory", lambda memory=memory: memory * 10**9)
        with pytest.raises(error, match=message):
            InferEngine.from_pretrained(
                tiny_folder, hf_overrides=config, quantization=weight_format, max_model_len="32K"
            )
