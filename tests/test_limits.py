"""Each limit in docs/limits.md is refused just past its edge. Those of HTTP are in tests/server/test_requests.py."""

import os
import struct

import pytest

from tests.support import generate_one, greedy, ids_prompt
from treadle import LLM, CheckpointError, ConfigError, EngineArgs, InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    ("fields_for", "edge"),
    [
        (lambda count: {"n": count}, 1024),
        (lambda count: {"num_beams": count}, 256),
        (lambda count: {"stop": ["xyz"] * count}, 256),
        (lambda count: {"stop": ["x" * count]}, 1024),
        (lambda count: {"bad_words": ["x"] * count}, 4096),
        (lambda count: {"bad_words": ["x" * count]}, 1024),
        (lambda count: {"no_repeat_ngram_size": count}, 1024),
        (lambda count: {"logprobs": count}, 20),
        (lambda count: {"prompt_logprobs": count}, 20),
    ],
)
def test_a_request_runs_at_its_edge_and_is_refused_past_it(tiny_folder, fields_for, edge):
    llm = LLM(tiny_folder)
    assert generate_one(llm, "a", SamplingParams(max_tokens=2, **fields_for(edge))).finished
    with pytest.raises(InvalidRequestError, match=str(edge)):
        generate_one(llm, "a", SamplingParams(max_tokens=2, **fields_for(edge + 1)))


def test_beams_need_not_fit_in_one_step(tiny_folder):
    params = SamplingParams(max_tokens=3, num_beams=17)
    in_parts = generate_one(LLM(tiny_folder, max_num_batched_tokens=16), "a", params)
    assert in_parts.outputs == generate_one(LLM(tiny_folder), "a", params).outputs


def test_the_context_and_the_size_of_a_grammar(tiny_folder):
    llm = LLM(tiny_folder)
    assert generate_one(llm, ids_prompt([5] * 1023), greedy()).finished
    for prompt in (ids_prompt([5] * 1024), "a" * (100 << 20)):
        with pytest.raises(InvalidRequestError, match="1024"):
            generate_one(llm, prompt, greedy())
    # An annotation is not enforced, so it does not count.
    schemas = [{"type": "boolean", "description": "a" * (1 << 20)}, {"const": "a" * (1 << 20)}]
    assert generate_one(llm, "a", greedy(structured_outputs={"json": schemas[0]})).finished
    for wanted in ({"json": schemas[1]}, {"grammar": "root ::= " + '"a" ' * (1 << 18)}, {"regex": "a" * (1 << 20)}):
        with pytest.raises(InvalidRequestError, match="1048576 characters"):
            generate_one(llm, "a", greedy(structured_outputs=wanted))


@pytest.mark.parametrize(
    ("options_for", "edge", "step"),
    [
        (lambda count: {"num_threads": count}, 1024, 1),
        (lambda count: {"tensor_parallel_size": count}, 256, 1),
        (lambda count: {"block_size": count}, 4096, 16),
        (lambda count: {"num_state_slots": count}, 1 << 20, 1),
        (lambda count: {"enable_lora": True, "max_lora_rank": count}, 1024, 1),
        (lambda count: {"speculative_config": {"method": "ngram", "num_speculative_tokens": count}}, 64, 1),
        (lambda count: {"speculative_config": {"method": "ngram", "prompt_lookup_max": count}}, 16, 1),
    ],
)
def test_engine_arguments(options_for, edge, step):
    assert EngineArgs("any", **options_for(edge)).model == "any"
    with pytest.raises(ConfigError, match=str(edge)):
        EngineArgs("any", **options_for(edge + step))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"num_hidden_layers": 1025}, "at most 1024"),
        ({"head_dim": 1025}, "heads of size 1025; the limit is 1024"),
        ({"vocab_size": (1 << 24) + 1}, "unusable vocab_size"),
        ({"intermediate_size": (1 << 23) + 1}, "more than 16777216 rows"),
        ({"model_type": "qwen3_moe", "num_experts": (1 << 15) + 1}, "65538 experts in all layers; the limit is 65536"),
        ({"model_type": "lfm2", "full_attn_idxs": [], "hidden_size": 96, "conv_L_cache": 9}, "2 to 8 taps"),
    ],
)
def test_a_models_sizes(tiny_folder, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        LLM(tiny_folder, hf_overrides=overrides)


def test_a_cache_larger_than_the_memory(tiny_folder):
    for options in (
        {"kv_cache_memory_bytes": "9000G"},
        {"num_kv_blocks": 1 << 40},
        {"max_num_batched_tokens": 1 << 40},
    ):
        with pytest.raises(ConfigError, match=r"needs .* but may use"):
            LLM(tiny_folder, **options)


@pytest.mark.parametrize(
    ("counts", "rest", "cause"),
    [
        ((65537, 0), b"", "65537 tensors, where at most 65536"),
        ((0, 65537), b"", "65537 keys"),
        ((0, 1), struct.pack("<QIIQ", 0, 9, 0, (4 << 20) + 1), "4194305 values"),
        ((0, 1), struct.pack("<Q", 128 << 20), "runs past the 128 MiB"),
    ],
)
def test_a_gguf_header(tmp_path, counts, rest, cause):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)
    os.truncate(tmp_path / "model.gguf", 129 << 20)
    with pytest.raises(CheckpointError, match=cause):
        LLM(tmp_path / "model.gguf")
