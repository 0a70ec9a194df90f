import random
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
import transformers

from tests.checkpoint.converter import run_converter
from tests.checkpoint.gguf_files import write_llama
from tests.models.test_against_transformers import LLAMA3_ROPE
from tests.predictors import guess_logits, save_with_predictor
from tests.support import (
    GEMMA4_EXPERTS,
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
from treadle import LLM, CheckpointError, ConfigError, InferEngine, TreadleError
from treadle.checkpoint.gguf.header import read_header
from treadle.checkpoint.gguf.strings import Strings
from treadle.checkpoint.hub import Repository

# As in a Q4_K_M file, the fused projections of attention differ in type.
MIXED = {
    "token_embd": "Q4_K",
    "output": "Q6_K",
    "attn_q": "Q4_K",
    "attn_k": "Q4_K",
    "attn_v": "Q6_K",
    "attn_output": "Q5_K",
    "ffn_gate": "Q5_0",
    "ffn_up": "Q5_0",
    "ffn_down": "Q4_K",
}


@pytest.fixture
def write(tiny_folder, tmp_path):
    def write(types=MIXED, name="model.gguf", **options):
        write.floats = write_llama(tmp_path / name, tiny_folder, types, **options)
        return tmp_path / name

    return write


def answer(model, **options):
    return (
        LLM(model, **options)
        .chat([{"role": "user", "content": "about"}], greedy(8, logprobs=0), use_tqdm=False)[0]
        .outputs
    )


def reference_for(floats, **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=260, num_hidden_layers=1, **sizes, **settings)
    model = transformers.LlamaForCausalLM(config).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in model.named_parameters():
        values = torch.tensor(floats[names.get_name(name.removesuffix(".weight"))])
        is_turned = "q_proj" in name or "k_proj" in name
        weight.data = values.view(-1, 16, 2, 256).transpose(1, 2).reshape(weight.shape) if is_turned else values
    return model


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"dtype": "float32", "backend": "torch"}, {}, {"tensor_parallel_size": 3}],
    ids=str,
)
def test_a_file_of_mixed_types_matches_transformers(write, options):
    engine = InferEngine.from_pretrained(write(), **options)
    expected = reference_logits(reference_for(write.floats), random_ids(80))
    error = np.sqrt(np.square(all_logits(engine, random_ids(80)) - expected).mean()) / expected.std()
    # Unless all is float32, the inputs of each of six products are rounded to 8 bits.
    assert error < (1e-5 if "dtype" in options else 6 * 2**-7)
    assert "dtype" in options or "q5_0+q4k+q5k+q6k" in engine.describe()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_file_of_the_small_types_keeps_them_and_matches_transformers(write, ranks):
    types = {"token_embd": "Q2_K", "output": "IQ4_XS", "attn_q": "Q2_K", "attn_k": "Q4_1", "attn_v": "Q5_1"}
    types |= {"attn_output": "Q3_K", "ffn_gate": "IQ4_NL", "ffn_up": "IQ4_NL", "ffn_down": "IQ4_XS"}
    engine = InferEngine.from_pretrained(write(types), tensor_parallel_size=ranks)
    expected = reference_logits(reference_for(write.floats), random_ids(80))
    assert np.sqrt(np.square(all_logits(engine, random_ids(80)) - expected).mean()) / expected.std() < 6 * 2**-7
    assert "iq4_nl+iq4_xs+q3k+q2k+q4_1+q5_1" in engine.describe()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tensor_of_any_type_can_be_replaced(write, ranks):
    engine = InferEngine.from_pretrained(write(MIXED | {"ffn_down": "Q2_K"}), tensor_parallel_size=ranks)
    reference = reference_for(write.floats)
    for name in ("model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj", "model.embed_tokens"):
        weight = reference.get_submodule(name).weight
        weight.data = weight.data.flip(0)
        engine.load_param(f"{name}.weight", weight)
    expected = reference_logits(reference, random_ids(80))
    assert np.sqrt(np.square(all_logits(engine, random_ids(80)) - expected).mean()) / expected.std() < 6 * 2**-7


def test_other_types_become_q8_with_a_notice(write, caplog):
    path = write({"ffn_down": "IQ3_S", "attn_q": "IQ2_XS", "ffn_gate": "Q4_0"})
    (state,) = InferEngine.from_pretrained(path).state_dict()
    assert "2 tensors of the type IQ2_XS, IQ3_S are converted to q8_0, so the weights take 1 MB" in caplog.text
    for name in ("down", "gate"):
        expected = write.floats[f"blk.0.ffn_{name}"]
        np.testing.assert_allclose(
            state[f"model.layers.0.mlp.{name}_proj.weight"], expected, atol=np.abs(expected).max() / 127
        )


def test_asking_for_q4_shrinks_only_what_is_larger(write):
    assert " q4+q4k weights" in InferEngine.from_pretrained(write(), quantization="q4").describe()


def test_tokenizer_template_stops_and_defaults_come_from_the_file(write):
    llm = LLM(write(metadata={"general.sampling.temp": 0.25, "tokenizer.ggml.eot_token_id": 77}))
    (result,) = llm.chat([{"role": "user", "content": "ab"}], greedy(logit_bias={77: 100}), use_tqdm=False)
    assert result.prompt == "<|begin|>user: ab<|end|>assistant: "
    assert [each for each in result.prompt_token_ids if each in (0, 1, 259)] == [0, 259, 1]
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([77], "stop")
    assert llm.get_tokenizer().encode("ab") == [0, 259]
    assert llm.get_default_sampling_params().temperature == 0.25


def test_the_files_suppressed_tokens_are_never_written(write):
    llm = LLM(write(metadata={"tokenizer.ggml.suppress_tokens": [77]}))
    (result,) = llm.generate("ab", greedy(1, logit_bias={77: 100, 78: 50}), use_tqdm=False)
    assert result.outputs[0].token_ids == [78]


def test_a_blob_without_a_suffix_and_split_files_give_the_same_answer(write, tmp_path):
    expected = answer(write())
    assert answer(write(name="sha256-0123")) == expected
    write(name="split.gguf", split_max_tensors=5)
    first, second, last = sorted(tmp_path.glob("split-*"))
    assert answer(first) == answer(last) == expected
    with pytest.raises(CheckpointError, match="numbered names"):
        LLM(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00003\.gguf is missing"):
        LLM(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba' is not supported; these are: bert"),
        ({"metadata": {"llama.expert_count": 8}}, "with experts"),
        ({"metadata": {"llama.feed_forward_length": 256}}, r"ffn_gate.weight has shape \(512, 256\)"),
        ({"metadata": {"llama.block_count": 2}}, "no tensor blk.1.attn_norm.weight"),
        ({"metadata": {"llama.attention.head_count": [8, 8]}}, "unusable num_attention_heads"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "pre-tokenizer 'new' is not supported"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "vocabulary is damaged"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "token_type"),
        ({"metadata": {"llama.attention.scale": 0.5}}, "'llama.attention.scale' = 0.5, which can change"),
        ({"metadata": {"llama.attention.causal": False}}, "'llama.attention.causal' = False"),
        ({"metadata": {"llama.attention.sliding_window": 64}}, "'llama.attention.sliding_window' = 64"),
        ({"metadata": {"llama.final_logit_softcapping": 30.0}}, "'final_logit_softcapping' = 30.0"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "'llama.rope.dimension_count' = 16"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 2.0}}, "'llama.rope.scaling.attn_factor' = 2.0"),
        ({"metadata": {"llama.not_invented_yet": 3}}, "'llama.not_invented_yet' = 3"),
        ({"types": {"ffn_up": "Q8_K"}}, "has the type Q8_K; these can be read: .*Q4_K"),
    ],
)
def test_what_cannot_be_read_is_named(write, options, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(write(**options))


def test_a_key_that_changes_nothing_is_accepted_and_an_override_waives_any_other(write):
    neutral = {"attention.causal": True, "logit_scale": 0.0, "expert_group_count": 1, "rope.scaling.finetuned": True}
    neutral |= {"attention.sliding_window": 512, "tensor_data_layout": "Meta AI original pth", "pooling_type": 0}
    expected = answer(write())
    assert answer(write(metadata={f"llama.{key}": value for key, value in neutral.items()})) == expected
    path = write(metadata={"llama.attention.scale": 0.5})
    assert answer(path, hf_overrides={"llama.attention.scale": None}) == expected


_YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"scale_linear": 4.0}, {"rope_type": "linear"}),
        ({"scaling.factor": 4.0}, {"rope_type": "linear"}),
        (_YARN_KEYS | {"scaling.attn_factor": 0.5}, _YARN | {"attention_factor": 0.5 + 0.05 * np.log(4).item()}),
        (_YARN_KEYS | {"scaling.yarn_attn_factor": 0.9}, _YARN | {"attention_factor": 0.9}),
        (_YARN_KEYS | {"scaling.yarn_attn_factor": 0.8782488562869419}, _YARN | {"attention_factor": 1.0}),
    ],
)
def test_every_spelling_of_ropes_scaling_is_applied(write, keys, rope):
    path = write(metadata={f"llama.rope.{key}": value for key, value in keys.items()})
    expected = reference_logits(reference_for(write.floats, rope_parameters=rope | {"factor": 4.0}), random_ids(80))
    logits = all_logits(InferEngine.from_pretrained(path, dtype="float32"), random_ids(80))
    assert np.sqrt(np.square(logits - expected).mean()) / expected.std() < 1e-5


def test_another_kind_of_file_is_named(tiny_folder):
    with pytest.raises(CheckpointError, match="not a GGUF file"):
        LLM(tiny_folder / "model.safetensors")


def test_the_header_reads_as_the_library_reads_it(write):
    path = write(metadata={"a.floats": [0.5, 2.0], "a.flag": False, "a.text": "天気"})
    header, library = read_header(path), gguf.GGUFReader(path)
    as_lists = {name: list(value) for name, value in header.metadata.items() if isinstance(value, np.ndarray | Strings)}
    assert header.metadata | as_lists == {
        name: field.contents() for name, field in library.fields.items() if not name.startswith("GGUF.")
    }
    assert list(header.tensors) == [tensor.name for tensor in library.tensors]
    for tensor in library.tensors:
        ours = header.tensors[tensor.name]
        assert (ours.type_name, ours.shape) == (tensor.tensor_type.name, tuple(tensor.shape[::-1]))
        assert ours.map().tobytes() == tensor.data.tobytes()


@pytest.mark.slow
def test_a_damaged_header_gives_one_line_or_a_working_model_in_bounded_memory(write, tmp_path):
    source, generator, outcomes = write(), random.Random(0), []
    data, size = source.read_bytes(), min(tensor.offset for tensor in read_header(source).tensors.values())
    # Most of the header is the vocabulary, and the numbers that matter are at its two ends.
    places = [*range(700), *range(size - 1200, size), *range(0, size, 7)]
    hostile = [
        b"\0",
        b"\1",
        b"\x08",
        b"\x09",
        b"\x7f",
        b"\xff",
        b"\0" * 4,
        b"\xff" * 4,
        b"\xff" * 8,
        b"\0\0\0\1",
        b"\0\0\x20",
    ]
    tracemalloc.start()
    for attempt in range(200):
        damaged = bytearray(data)
        for place in generator.choices(places, k=generator.randint(1, 2)):
            junk = generator.choice([*hostile, generator.randbytes(1)])
            damaged[place : place + len(junk)] = junk
        (path := tmp_path / f"{attempt}.gguf").write_bytes(
            damaged[: generator.choice(places)] if attempt % 10 == 0 else damaged
        )
        try:
            generate_one(LLM(path, num_kv_blocks=2, num_threads=1), "ab", greedy(2))
            outcomes.append("ran")
        except TreadleError as error:
            outcomes.append(len(str(error).splitlines()))
        path.unlink()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(outcomes) == {"ran", 1}
    assert peak < 200e6


@pytest.fixture(scope="module")
def converter():
    def convert(folder, *options):
        # The converter knows only real tokenizers.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(Repository(SMOL).folder_with(name) / name, folder)
        return run_converter(folder, *options)

    return convert


# What a GGUF file has no keys for.
UNWRITTEN = {
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False},
    "qwen2": {"use_sliding_window": False},
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True},
}


@pytest.mark.parametrize("model_type", [*sorted(TINY_CONFIGS.keys() - {"gpt2"}), "mxfp4", "gemma4 experts"])
def test_llama_cpps_converter_gives_the_same_model(converter, tmp_path, model_type):
    if model_type == "mxfp4":
        model = save_mxfp4_gpt_oss(tmp_path, vocab_size=49152)
    elif model_type == "gemma4 experts":
        model = save_tiny_model(tmp_path, "gemma4_text", vocab_size=49152, **GEMMA4_EXPERTS)
    else:
        model = save_tiny_model(tmp_path, model_type, vocab_size=49152, **UNWRITTEN.get(model_type, {}))
    if model_type == "gemma4_unified_text":
        # The converter knows it only by the name of the whole model.
        edit_json(tmp_path / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
    # The tiny Qwen3.5 models have no layer for multi-token prediction.
    options = ["--no-mtp"] if "qwen3_5" in model_type else []
    path = converter(tmp_path, "--outtype", "f32", *options)
    token_ids = random_ids(300)
    logits = all_logits(InferEngine.from_pretrained(path, dtype="float32", max_model_len=300), token_ids)
    # In float32, the reference's own rounding would take nearly all of the tolerance for Gemma 3.
    # Only the eager experts run in float64.
    model.set_experts_implementation("eager")
    expected = reference_logits(model.double(), token_ids)
    assert np.abs(logits - expected).max() <= 2e-4
    as_stored = [
        all_logits(InferEngine.from_pretrained(each, max_model_len=300), token_ids) for each in (path, tmp_path)
    ]
    assert np.mean(np.abs(np.subtract(*as_stored)) < 1e-2) > 0.5


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_llama_cpps_converter_gives_the_same_layer_for_multi_token_prediction(converter, tmp_path, model_type):
    reference = save_with_predictor(tmp_path, model_type, agrees=False, vocab_size=49152)
    options = {"dtype": "float32", "speculative_config": {"method": "mtp"}}
    engine = InferEngine.from_pretrained(converter(tmp_path, "--outtype", "f32"), **options)
    expected = reference.guesses(random_ids(60), [7, 8])
    np.testing.assert_allclose(guess_logits(engine, random_ids(60), [7, 8]), expected, atol=2e-4, rtol=0)
    engine.close()
    with pytest.raises(ConfigError, match="checkpoint has none"):
        InferEngine.from_pretrained(converter(tmp_path, "--outtype", "f32", "--no-mtp"), **options)
