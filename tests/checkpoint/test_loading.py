import copy
import json
import random

import pytest

from tests.support import (
    SMOL,
    copy_model,
    edit_json,
    edit_tensors,
    generate_one,
    greedy,
    ids_prompt,
    save_mxfp4_gpt_oss,
    save_tiny_model,
)
from treadle import LLM, CheckpointError, SamplingParams, TreadleError
from treadle.checkpoint.hub import Repository


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return copy_model(tiny_folder, tmp_path)


def answer(folder):
    return generate_one(LLM(folder), "hello", greedy(logprobs=0)).outputs


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def test_a_tied_head_may_be_absent_or_present_twice(tmp_path):
    save_tiny_model(tmp_path, tie_word_embeddings=True)
    expected, path = answer(tmp_path), tmp_path / "model.safetensors"
    edit_tensors(path, lambda tensors: {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert answer(tmp_path) == expected
    edit_tensors(path, without("model.embed_tokens.weight"))
    assert answer(tmp_path) == expected


def test_an_untied_head_may_not_be_absent(folder):
    edit_tensors(folder / "model.safetensors", without("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"no tensor lm_head\.weight"):
        LLM(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "'t5' is not supported; these are: bert, .*llama"),
        ({"hidden_size": 96}, r"has shape \(259, 72\), but the model needs \(259, 96\)"),
        ({"hidden_size": "72"}, "unusable hidden_size"),
        ({"num_attention_heads": 0}, "unusable num_attention_heads"),
        ({"num_key_value_heads": 4}, "6 heads"),
        ({"head_dim": None, "num_attention_heads": 100}, "head"),
        ({"num_hidden_layers": 10**7}, "layers"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"head_dim": 2**24}, "heads of size"),
        ({"num_attention_heads": 2**24, "num_key_value_heads": 1}, "rows or columns"),
        ({"intermediate_size": 2**24}, "rows or columns"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}}, "needs 6 factors"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "every layer"),
        ({"model_type": "qwen3_moe", "num_experts": 2**20}, "experts"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"hidden_act": "relu2"}, "'relu2' is not supported"),
        ({"rope_parameters": 3, "rope_scaling": {"type": "linear"}}, "rope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq', which cannot be read"),
    ],
)
def test_a_bad_config_is_explained(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_garbled_file_is_named(folder, name):
    (folder / name).write_text("{ not it")
    with pytest.raises(CheckpointError, match=name):
        LLM(folder)
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"has no {name}"):
        LLM(folder)


def test_files_saved_with_a_bom_and_crlf_read_like_clean_ones(folder):
    expected = answer(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answer(folder) == expected


def test_only_the_needed_files_are_downloaded(tmp_path):
    assert Repository(SMOL, download_dir=str(tmp_path)).config["model_type"] == "llama"
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/*")} == {".json"}


def test_ids_past_the_tokenizer_are_never_sampled(tmp_path):
    save_tiny_model(tmp_path, vocab_size=600)
    params = SamplingParams(temperature=5, max_tokens=200, ignore_eos=True)
    assert max(generate_one(LLM(tmp_path), ids_prompt([5]), params).outputs[0].token_ids) < 259


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["phi3", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_a_spoiled_config_or_header_gives_an_error_of_ours_or_a_working_model(tmp_path, model_type):
    save_mxfp4_gpt_oss(tmp_path) if model_type == "gpt_oss" else save_tiny_model(tmp_path, model_type)
    config_path, weights_path, generator, outcomes = (
        tmp_path / "config.json",
        tmp_path / "model.safetensors",
        random.Random(0),
        set(),
    )
    config_text, weights = config_path.read_text(), weights_path.read_bytes()
    hostile = [
        None,
        True,
        -1,
        0,
        1,
        3,
        0.5,
        1e-300,
        1e29,
        4096,
        2**24,
        10**30,
        "",
        "yarn",
        [],
        [0],
        [[]],
        {},
        {"type": "llama3"},
    ]
    for attempt in range(400):
        config, damaged = json.loads(config_text), bytearray(weights)
        if attempt % 4:
            for _ in range(generator.randint(1, 2)):
                target = generator.choice(
                    [config, config, *(each for each in config.values() if isinstance(each, dict) and each)]
                )
                target[generator.choice(list(target))] = copy.deepcopy(generator.choice(hostile))
        else:
            damaged[generator.randrange(8 + int.from_bytes(weights[:8], "little"))] = generator.choice(b"\0\xff019,U[")
        config_path.write_text(json.dumps(config))
        weights_path.write_bytes(damaged)
        try:
            generate_one(LLM(tmp_path, num_kv_blocks=2, num_threads=1), "ab", greedy(2))
            outcomes.add("ran")
        except TreadleError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
