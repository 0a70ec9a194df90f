"""The random models are fair stand-ins for real ones: the same types, and work that is spread in the same way."""

from collections import Counter

import gguf
import numpy as np
import pytest

from benchmarks.random_models import QWEN3_4B, QWEN3_EXPERTS, save_model, save_q4_k_m
from benchmarks.random_weights import RandomWeights
from tests.support import all_logits, random_ids
from treadle import EngineArgs, InferEngine
from treadle.text.loading import load_tokenizer

# They need SmolLM2's tokenizer.
pytestmark = pytest.mark.slow

NARROW = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
NARROW_EXPERTS = QWEN3_EXPERTS | NARROW | {"moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 2}


@pytest.mark.parametrize("kind", [gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K])
def test_random_blocks_decode_to_the_spread_that_was_asked_for(kind):
    values = gguf.dequantize(RandomWeights().k_blocks(kind, (512, 512), 0.02), kind)
    assert values.std() == pytest.approx(0.02, rel=0.02)
    assert abs(values.mean()) < 2e-4
    assert len(np.unique(values, axis=0)) == 512


@pytest.mark.parametrize(
    ("config", "head", "down", "layers"),
    [
        (
            QWEN3_4B | NARROW,
            "token_embd",
            "ffn_down",
            [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 30, 31, 32, 33, 34, 35],
        ),
        (NARROW_EXPERTS, "output", "ffn_down_exps", [2, 5]),
    ],
    ids=["4B", "Experts"],
)
def test_a_file_has_the_types_that_llama_quantize_gives(tmp_path, config, head, down, layers):
    save_q4_k_m(tmp_path / "model.gguf", config)
    types = {
        each.name.removesuffix(".weight"): each.tensor_type.name
        for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    six_bits = {head} | {f"blk.{layer}.{name}" for layer in layers for name in ("attn_v", down)}
    floats = {name for name in types if name.endswith(("norm", "ffn_gate_inp"))}
    assert types == dict.fromkeys(types, "Q4_K") | dict.fromkeys(six_bits, "Q6_K") | dict.fromkeys(floats, "F32")


@pytest.mark.parametrize(("save", "name"), [(save_model, "model"), (save_q4_k_m, "model.gguf")])
@pytest.mark.parametrize(
    "config", [QWEN3_4B | NARROW | {"num_hidden_layers": 2}, NARROW_EXPERTS], ids=["4B", "Experts"]
)
def test_a_model_loads_and_predicts_many_different_tokens(tmp_path, save, name, config):
    save(tmp_path / name, config)
    logits = all_logits(InferEngine.from_pretrained(tmp_path / name, max_model_len=64), random_ids(64))
    assert 0.1 < logits.std() < 1
    assert max(Counter(logits.argmax(axis=1)).values()) < 16


def test_llama_cpp_is_told_not_to_print_parts_of_characters(tmp_path):
    path = tmp_path / "model.gguf"
    save_q4_k_m(path, QWEN3_4B | NARROW | {"num_hidden_layers": 1})
    tokenizer = load_tokenizer(EngineArgs(path))
    kinds = gguf.GGUFReader(path).fields["tokenizer.ggml.token_type"].contents()
    assert tokenizer.vocab_size == NARROW["vocab_size"]
    assert [kind == gguf.TokenType.UNUSED for kind in kinds] == [
        "\N{REPLACEMENT CHARACTER}" in tokenizer.decode([token_id]) for token_id in range(len(kinds))
    ]
