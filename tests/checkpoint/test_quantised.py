"""Checkpoints that are published quantised give the weights and the logits that their own libraries do."""

import copy
import functools
import hashlib
import itertools
import json
import random

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoint import quantised_files as files
from tests.checkpoint.quantised_files import awq, compressed, fp8, gptq, quantise
from tests.support import (
    GEMMA4_EXPERTS,
    SMOL,
    all_logits,
    edit_json,
    edit_tensors,
    random_ids,
    reference_logits,
    save_tiny_model,
    save_tiny_tokenizer,
)
from treadle import CheckpointError, ConfigError, InferEngine, TreadleError
from treadle.checkpoint.hub import Repository
from treadle.codes import decode
from treadle.executor import loader, machine
from treadle.executor.rank_worker import RankWorker
from treadle.quant.choice import name_formats

IDS = random_ids(48)
WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
ASYMMETRIC = {"num_bits": 4, "group_size": 64, "symmetric": False}
# For each variant: its writer, the format that it gets, and whether that holds its values.
VARIANTS = {
    "awq": (lambda: awq(128), "int4_128", True),
    "awq in groups of 16": (lambda: awq(16), "q8_0", False),
    "gptq": (lambda: gptq(group_size=64), "int4_64", True),
    "gptq by channel": (lambda: gptq(group_size=-1), "int4_128", True),
    "gptq with a short last group": (lambda: gptq(group_size=256, desc_act=True), "int4_128", True),
    "gptq with zero points": (lambda: gptq(sym=False), "int4_32", True),
    "gptq_v2": (lambda: gptq(sym=False, checkpoint_format="gptq_v2"), "int4_32", True),
    "gptq in activation order": (lambda: gptq(sym=False, desc_act=True), "int4_32", True),
    "gptq 8": (lambda: gptq(8, 64), "q8_0", True),
    "gptq 8 with zero points": (lambda: gptq(8, sym=False), "q8_0", False),
    "gptq 8 in activation order": (lambda: gptq(8, desc_act=True), "q8_0", False),
    "w4a16": (lambda: compressed(num_bits=4, group_size=128), "int4_128", True),
    "w4a16 with zero points": (lambda: compressed(**ASYMMETRIC), "int4_64", True),
    "w4a16 by channel": (lambda: compressed(num_bits=4, strategy="channel", symmetric=False), "int4_128", True),
    "w4a16 by tensor": (lambda: compressed(num_bits=4, strategy="tensor", symmetric=False), "int4_128", True),
    "w4a16 in activation order": (lambda: compressed(actorder=True, **ASYMMETRIC), "int4_64", True),
    "w4a8": (lambda: compressed("int-quantized", **ASYMMETRIC), "int4_64", True),
    "w8a16": (lambda: compressed(num_bits=8, group_size=128), "q8_0", True),
    "w8a16 with zero points": (lambda: compressed(num_bits=8, group_size=32, symmetric=False), "q8_0", False),
    "w8a8": (lambda: compressed("int-quantized", strategy="channel"), "q8_0", True),
    "w8a8 with zero points": (lambda: compressed("int-quantized", strategy="channel", symmetric=False), "q8_0", False),
    "float by tensor": (lambda: compressed("float-quantized", type="float", strategy="tensor"), "q8", False),
    "float by channel": (lambda: compressed("float-quantized", type="float", strategy="channel"), "q8", False),
    "float by uneven blocks": (
        lambda: compressed("float-quantized", type="float", strategy="block", block_structure=[96, 80]),
        "q8",
        False,
    ),
    "fp8 by tensor": (lambda: fp8(None), "q8", False),
    "fp8 by channel": (lambda: fp8("channel"), "q8", False),
    "fp8 by block": (lambda: fp8((64, 128)), "q8", False),
    "fp8 with powers of two": (lambda: fp8((1, 32), "ue8m0"), "q8", False),
}
ONE_OF_EACH = ["awq", "gptq in activation order", "w4a16 with zero points", "fp8 by block"]


def writer_of(variant):
    return VARIANTS[variant][0]()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Saves each tiny model once."""

    @functools.cache
    def save(model_type="llama", **options):
        folder = tmp_path_factory.mktemp(model_type)
        save_tiny_model(folder, model_type, "float16", **(WIDE if model_type == "llama" else {}), **options)
        return folder

    return save


def load(folder, **options):
    return InferEngine.from_pretrained(
        folder, **{"num_threads": 1, "max_model_len": 64, "weight_cache_bytes": 0} | options
    )


def formats_of(engine):
    return name_formats(engine.plan.whole.weights, engine.plan.formats)


def logits_in_transformers(folder, ids=IDS):
    return reference_logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids)


def assert_logits_match(folder, expected, **options):
    np.testing.assert_allclose(all_logits(load(folder, dtype="float32", **options), IDS), expected, atol=2e-4, rtol=0)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_runs_like_its_floats(engine, floats):
    """Products round their inputs to 8 bits, so it may err about as much as q8 does."""
    expected = all_logits(load(floats, dtype="float32"), IDS)
    bound = 1.5 * relative_error(all_logits(load(floats, quantization="q8"), IDS), expected)
    assert relative_error(all_logits(engine, IDS), expected) < bound < 0.4


def assert_weights_match(engine, floats, are_kept=True):
    expected = load(floats, dtype="float32", tensor_parallel_size=engine.plan.dist_config.tensor_parallel_size)
    for found, wanted in zip(engine.state_dict(), expected.state_dict(), strict=True):
        for name, values in wanted.items():
            assert relative_error(found[name], values) <= (0 if are_kept else 0.01), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_logits_are_those_of_the_library(plain, tmp_path, variant):
    _, matrix_format, are_kept = VARIANTS[variant]
    folder, floats = quantise(plain(), tmp_path, writer_of(variant))
    files.shard_by_suffix(folder)
    assert_logits_match(folder, logits_in_transformers(floats))
    assert_weights_match(load(folder, dtype="float32"), floats)
    engine = load(folder)
    assert formats_of(engine) == matrix_format
    assert_weights_match(engine, floats, are_kept)
    assert_runs_like_its_floats(engine, floats)


def test_the_stand_ins_write_the_bytes_that_autoawq_and_gptqmodel_did():
    """They are from AutoAWQ 0.2.9's `from_linear`, and GPTQModel 7.7.0's `pack_original` and conversion to v1."""
    cells = torch.arange(32 * 64).reshape(32, 64)
    scales = (1 + cells[:, :2] % 7).half() / 64

    def digest(tensors):
        return hashlib.sha256(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))).hexdigest()[:16]

    def parts(bits):
        return cells**2 // 7 % 2**bits, scales, cells[:, :2] ** 2 // 5 % 2**bits

    groups = torch.arange(64) * 5 % 64 // 32
    assert digest(files.awq_tensors(*parts(4))) == "f5660badb297afe9"
    assert digest(files.gptq_tensors(*parts(4), groups, 4, "gptq")) == "e62aac25b4732b6d"
    assert digest(files.gptq_tensors(*parts(4), groups, 4, "gptq_v2")) == "4b31140b578b1c3c"
    assert digest(files.gptq_tensors(*parts(8), groups, 8, "gptq")) == "c03a0c63ee96d525"


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_survives_the_first_format_of_gptq(plain, tmp_path, bits):
    usual = gptq(bits, sym=False)
    # Every third row has no negative weight.
    writer = files.Writer(
        usual.settings,
        lambda weight: usual.write(weight.where(torch.arange(len(weight))[:, None] % 3 > 0, weight.abs())),
    )
    folder, floats = quantise(plain(), tmp_path, writer)
    assert_weights_match(load(folder, dtype="float32"), floats)


@pytest.mark.parametrize(("code_type", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_every_8_bit_float_has_its_value(code_type, dtype):
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(decode(codes, code_type), codes.view(dtype).astype(np.float32))


def test_a_model_that_compressed_tensors_saves_with_mixed_groups(plain, tmp_path):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    model = transformers.AutoModelForCausalLM.from_pretrained(plain(), dtype=torch.float32)
    fp8_args = {"type": "float", "strategy": "channel"}
    groups = {
        "all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}},
        "down": {"targets": ["re:.*down_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "one": {"targets": ["model.layers.0.self_attn.o_proj"], "weights": ASYMMETRIC},
        "values": {"targets": ["re:.*v_proj"], "weights": fp8_args},
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", r"re:.*1\.mlp"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scales, zeros = files.observe(module.weight.data, scheme.weights)
            module.weight_scale.data = scales.half().float()
            if not scheme.weights.symmetric:
                module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    save_tiny_tokenizer(tmp_path)
    compressor.decompress_model(model)
    assert_logits_match(tmp_path, reference_logits(model, IDS))
    engine = load(tmp_path)
    assert set(formats_of(engine).split("+")) == {"int4_128", "int4_64", "q8_0", "q8", "f32"}
    assert_forecast_is_right(tmp_path)


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_torch_takes_the_floats(plain, tmp_path, variant):
    folder, floats = quantise(plain(), tmp_path, writer_of(variant))
    assert_logits_match(folder, logits_in_transformers(floats), backend="torch")
    assert formats_of(load(folder, backend="torch")) == "f16"


NARROW_WRITERS = {
    "awq": awq,
    "gptq": gptq,
    "compressed": lambda: compressed(**ASYMMETRIC | {"group_size": 32}),
    "fp8": lambda: fp8((16, 32)),
}


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        *itertools.product(["phi3", "qwen3_moe", "qwen3_5_moe_text"], NARROW_WRITERS),
        ("qwen2", "awq"),
        ("lfm2", "gptq"),
        ("gemma4_text", "compressed"),
    ],
)
def test_fused_projections_and_experts_load_from_shards_on_two_ranks(plain, tmp_path, model_type, method):
    folder, floats = quantise(plain(model_type), tmp_path, NARROW_WRITERS[method]())
    files.shard_by_suffix(folder)
    assert_logits_match(folder, logits_in_transformers(floats), tensor_parallel_size=2)
    engine = load(folder, tensor_parallel_size=2)
    assert formats_of(engine).startswith("q8" if method == "fp8" else "int4_32")
    assert_weights_match(engine, floats, are_kept=method != "fp8")


@pytest.mark.parametrize(
    "writer",
    [awq, gptq, lambda: compressed(num_bits=4, strategy="channel", symmetric=False)],
    ids=["awq", "gptq", "w4"],
)
def test_sizes_and_shares_that_cut_through_words(tmp_path, writer):
    # Its heads have 12 rows, and its widths are 72 and 100.
    save_tiny_model(tmp_path / "plain", dtype="float16")
    folder, floats = quantise(tmp_path / "plain", tmp_path, writer())
    assert_logits_match(folder, logits_in_transformers(floats), tensor_parallel_size=2)
    assert_weights_match(load(folder, tensor_parallel_size=2), floats, are_kept=False)


@pytest.mark.parametrize("num_bits", [4, 8])
def test_scales_in_float32_keep_11_bits(plain, tmp_path, num_bits):
    folder, floats = quantise(plain(), tmp_path, compressed(scale_type=torch.float32, num_bits=num_bits, group_size=64))
    (found,) = load(folder).state_dict()
    for name, values in load_file(floats / "model.safetensors").items():
        np.testing.assert_allclose(found[name], values.float(), rtol=2**-11 + 2**-23, atol=0)


def test_a_stack_of_experts_in_one_tensor_of_fp8(plain, tmp_path):
    folder, floats = quantise(plain("gemma4_text", **GEMMA4_EXPERTS), tmp_path, fp8(), {r"_proj$": fp8(), "attn": None})
    assert load_file(folder / "model.safetensors")["model.layers.0.experts.down_proj_scale_inv"].shape == (5, 2, 2)
    # transformers saves these if activations have static scales.
    static = {f"model.layers.0.experts.{each}_proj_activation_scale": torch.ones(5) for each in ("gate_up", "down")}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | static)
    assert_logits_match(folder, logits_in_transformers(floats))
    files.shard_by_suffix(folder)
    assert_logits_match(folder, logits_in_transformers(floats))


def test_gptq_of_matrices_that_lay_with_their_inputs_first(plain, tmp_path):
    folder, floats = quantise(plain("gpt2"), tmp_path, gptq(desc_act=True), transposed=True)
    assert_logits_match(folder, logits_in_transformers(floats))
    # Its width is 60.
    assert_weights_match(load(folder), floats, are_kept=False)


def test_a_quantised_head_and_embedding(plain, tmp_path):
    writer = writer_of("w4a16")
    folder, floats = quantise(plain(), tmp_path, writer, {"lm_head|embed_tokens": writer})
    engine = load(folder)
    assert_weights_match(engine, floats)
    assert_runs_like_its_floats(engine, floats)
    folder, floats = quantise(plain(), tmp_path / "head", gptq(desc_act=True), {"lm_head": gptq(desc_act=True)})
    assert_runs_like_its_floats(load(folder), floats)


def test_a_quantised_table_that_stays_in_its_file(plain, tmp_path):
    writer = compressed(num_bits=4, group_size=32)
    folder, floats = quantise(plain("gemma4_text"), tmp_path, writer, {"embed_tokens_per_layer": writer})
    assert_logits_match(folder, logits_in_transformers(floats))


def test_ministral_3_with_a_scale_for_each_tensor_and_for_its_inputs(plain, tmp_path):
    folder, floats = quantise(plain("ministral3"), tmp_path, fp8(None))
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config") | {"activation_scheme": "static"}
    outer = {"model_type": "mistral3", "text_config": config, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(outer))

    def as_published(tensors):
        modules = [name.removesuffix("weight_scale_inv") for name in tensors if name.endswith("weight_scale_inv")]
        tensors |= {f"{module}activation_scale": torch.tensor(0.5) for module in modules}
        return {f"language_model.{name}": each for name, each in tensors.items()}

    edit_tensors(folder / "model.safetensors", as_published)
    assert_logits_match(folder, logits_in_transformers(floats))
    assert formats_of(load(folder)) == "q8"


def test_a_multimodal_checkpoint_keeps_its_activation_order(plain, tmp_path):
    folder, floats = quantise(plain("qwen3_5_text"), tmp_path, gptq(desc_act=True))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": config}))
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {
            name.replace("model.layers", "model.language_model.layers"): each for name, each in tensors.items()
        },
    )
    engine = load(folder)
    assert formats_of(engine) == "int4_32"
    assert_weights_match(engine, floats)


@pytest.mark.parametrize(
    ("model_type", "exceptions", "options", "converted"),
    [
        ("llama", {"1.self_attn.k_proj": lambda: gptq(desc_act=True, seed=1)}, {}, 3),
        ("llama", {"0.mlp.up_proj": gptq}, {}, 1),
        ("llama", {}, {"tensor_parallel_size": 2}, 4),
        ("qwen3_moe", {}, {}, 42),
        ("qwen3_5_moe_text", {}, {}, 6),
    ],
)
def test_an_order_that_cannot_be_kept_is_converted(plain, tmp_path, caplog, model_type, exceptions, options, converted):
    exceptions = {pattern: make() for pattern, make in exceptions.items()}
    folder, floats = quantise(plain(model_type), tmp_path, gptq(desc_act=True), exceptions)
    engine = load(folder, **options)
    assert f"{converted} tensors of the type INT4 in activation order are converted to q8_0" in caplog.text
    assert set(formats_of(engine).split("+")) == {"int4_32", "q8_0"}
    assert_weights_match(engine, floats, are_kept=False)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_moe_text"])
def test_experts_that_are_quantised_in_several_ways(plain, tmp_path, model_type):
    exceptions = {r"experts\.1\.": gptq(group_size=64), r"experts\.2\.up": gptq(8), r"experts\.3\.down": None}
    folder, floats = quantise(plain(model_type), tmp_path, gptq(), exceptions)
    assert_weights_match(load(folder), floats, are_kept=False)


def test_the_cache_on_disk_has_the_order_and_knows_the_settings(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    folder, _ = quantise(plain(), tmp_path, writer_of("gptq in activation order"))
    first = all_logits(load(folder, weight_cache_bytes="1G"), IDS)
    reads, read_tensors = [], RankWorker.read_tensors

    def noted(self, selection):
        reads.append(selection)
        read_tensors(self, selection)

    monkeypatch.setattr(RankWorker, "read_tensors", noted)
    np.testing.assert_array_equal(all_logits(load(folder, weight_cache_bytes="1G"), IDS), first)
    overrides = {"quantization_config": writer_of("gptq_v2").settings}
    assert relative_error(all_logits(load(folder, weight_cache_bytes="1G", hf_overrides=overrides), IDS), first) > 0.1
    assert reads == ["all but matrices", "all"]


@pytest.mark.parametrize(
    ("variant", "asked", "expected"),
    [("awq", "q8", "int4_128"), ("awq", "q4", "int4_128"), ("w8a8", "q8", "q8_0"), ("fp8 by block", "q5", "q5")],
)
def test_a_format_that_is_asked_for_has_to_save_bits(plain, tmp_path, variant, asked, expected):
    folder, _ = quantise(plain(), tmp_path, writer_of(variant))
    engine = load(folder, quantization=asked, calibration="none")
    assert formats_of(engine) == expected
    head = engine.plan.whole.model.head
    assert engine.plan.formats.of(head, head.sources[0]) == "q8"


def test_four_bits_take_about_the_size_of_their_file(tmp_path):
    save_tiny_model(tmp_path / "plain", dtype="float16", **WIDE | {"hidden_size": 512, "intermediate_size": 1024})
    folder, _ = quantise(tmp_path / "plain", tmp_path, awq(128))
    assert load(folder).weight_bytes <= 1.05 * (folder / "model.safetensors").stat().st_size


def assert_forecast_is_right(folder):
    """The plan before the download sees the quantised types that the files then show."""
    seen, plan_load = [], loader.plan_load

    def noted(whole, stages, types, *others):
        seen.append({name: each for name, each in types.items() if each not in ("F32", "F16", "BF16")})
        return plan_load(whole, stages, types, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "plan_load", noted)
        load(folder)
    forecast, found = seen
    assert forecast == found != {}


@pytest.mark.parametrize(
    ("writer", "settings", "exceptions"),
    [
        (awq, {"modules_to_not_convert": ["mlp.gate", "linear_attn"]}, {"linear_attn": None}),
        (fp8, {"modules_to_not_convert": ["model.language_model.layers.0.linear_attn"]}, {r"0\.linear_attn": None}),
        (
            gptq,
            {"lm_head": True, "dynamic": {"-:.*shared_expert": {}, "+:.*attn": {"bits": 8, "group_size": 64}}},
            {"shared_expert": None, "attn.*proj(_qkv|_z)?.weight": lambda: gptq(8, 64), "lm_head": gptq},
        ),
    ],
)
def test_the_plan_before_the_download_knows_each_type(plain, tmp_path, writer, settings, exceptions):
    usual = writer()
    exceptions = {pattern: make and make() for pattern, make in exceptions.items()}
    changed = files.Writer(usual.settings | settings, usual.write)
    assert_forecast_is_right(quantise(plain("qwen3_5_moe_text"), tmp_path, changed, exceptions)[0])


def test_a_model_is_refused_for_its_real_size_before_its_weights_are_fetched(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 32000, "num_hidden_layers": 32, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": awq(128).settings}))
    monkeypatch.setattr(machine, "usable_memory", lambda: 3 << 30)
    with pytest.raises(ConfigError, match=r"4\.\d GB of weights"):
        load(tmp_path)
    monkeypatch.setattr(machine, "usable_memory", lambda: 6 << 30)
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("writer", "file", "settings"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "damp_percent": 0.01}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_repositories_have_their_settings_in_a_file(plain, tmp_path, writer, file, settings):
    folder, floats = quantise(plain(), tmp_path, writer())
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match=r"but has .*qweight.* which its quantization_config does not"):
        load(folder)
    (folder / file).write_text(json.dumps(settings))
    assert_weights_match(load(folder), floats)
    assert_forecast_is_right(folder)


def test_older_compressed_tensors_have_another_key_and_tensors_that_say_nothing(plain, tmp_path):
    writer = writer_of("w4a16")
    folder, floats = quantise(plain(), tmp_path, writer)
    settings = writer.settings | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    edit_json(folder / "config.json", quantization_config=None, compression_config=settings)

    def idle(tensors):
        for name in [each.removesuffix("scale") for each in tensors if each.endswith("weight_scale")]:
            tensors[f"{name}zero_point"] = torch.zeros_like(tensors[f"{name}scale"], dtype=torch.int8)
            tensors[f"{name}g_idx"] = torch.full((tensors[f"{name}shape"][1],), -1, dtype=torch.int32)
        return tensors

    edit_tensors(folder / "model.safetensors", idle)
    assert_weights_match(load(folder), floats)


def one_group(format_name, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes', .* these can: awq, compressed-tensors"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ("awq", "unusable quantization_config"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "awq", "group_size": 0}, "unusable group_size"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3, .* these can: 4, 8"),
        ({"quant_method": "gptq", "dynamic": {".*mlp": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "gptq", "dynamic": {"(": {}}}, "unusable dynamic"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "unusable weight_block_size"),
        (one_group("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (one_group("marlin-24"), "marlin-24"),
        (one_group("dense"), "format 'dense'"),
        (one_group("pack-quantized", num_bits=3), "num_bits 3"),
        (one_group("pack-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (one_group("pack-quantized") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name_before_any_weights(plain, tmp_path, settings, named):
    config = json.loads((plain() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("variant", "suffix", "spoil", "message"),
    [
        ("awq", "qzeros", None, "qweight, but no .*qzeros"),
        ("awq", "qweight", lambda each: each.T.contiguous(), "qweight has shape"),
        ("gptq", "g_idx", lambda each: each + 1, "g_idx names a group that has no scale"),
        ("gptq in activation order", "g_idx", None, "activation order, but it has no .*g_idx"),
        ("w4a16 in activation order", "weight_g_idx", None, "activation order, but it has no .*g_idx"),
        ("gptq", "scales", lambda each: each[:, 1:].contiguous(), "scales has shape"),
        ("w4a16 with zero points", "weight_zero_point", None, "no .*weight_zero_point"),
        ("w4a8", "weight", lambda each: each * 2, "do not fit in the 4 bits"),
        ("fp8 by block", "weight_scale_inv", None, "no .*weight_scale_inv"),
        ("fp8 by block", "weight_scale_inv", lambda each: torch.ones(2, 5), "weight_scale_inv has shape"),
        ("fp8 by block", "weight", lambda each: each.half(), "stored as F16"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(plain, tmp_path, variant, suffix, spoil, message):
    folder, _ = quantise(plain(), tmp_path, writer_of(variant))
    name = f"model.layers.1.mlp.down_proj.{suffix}"

    def change(tensors):
        old = tensors.pop(name)
        return tensors | ({name: spoil(old)} if spoil else {})

    edit_tensors(folder / "model.safetensors", change)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_spoiled_settings_give_an_error_of_ours_or_a_working_model(plain, tmp_path, variant):
    writer = writer_of(variant)
    folder, _ = quantise(plain(), tmp_path, writer)
    generator, outcomes = random.Random(0), set()
    for _ in range(25):
        settings = json.loads(json.dumps(writer.settings))
        groups = list(settings.get("config_groups", {}).values())
        target = generator.choice([settings, *groups, *(each["weights"] for each in groups)])
        values = [None, True, -1, 0, 3, 0.5, 10**30, "", "re:(", [], [0], [[]], {}, {"a": 1}]
        target[generator.choice(list(target))] = copy.deepcopy(generator.choice(values))
        try:
            load(folder, hf_overrides={"quantization_config": settings})
            outcomes.add("ran")
        except TreadleError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def test_real_smollm2_in_gptq_with_an_activation_order(tmp_path):
    source = Repository(SMOL).weight_files(())[0].parent
    # Its width of 576 leaves a short last group.
    folder, floats = quantise(source, tmp_path, gptq(group_size=128, sym=False, desc_act=True))
    text = "The treadle of a loom is worked by the foot, which leaves both hands free for the shuttle. " * 2
    ids = transformers.AutoTokenizer.from_pretrained(source).encode(text)
    expected = torch.tensor(logits_in_transformers(floats, ids))
    exact = torch.tensor(all_logits(load(folder, dtype="float32"), ids))
    torch.testing.assert_close(exact, expected, atol=1e-3, rtol=0)
    engine = load(folder)
    assert formats_of(engine) == "int4_128"
    found = torch.tensor(all_logits(engine, ids)).log_softmax(1)
    assert torch.nn.functional.kl_div(found, expected.log_softmax(1), log_target=True, reduction="batchmean") < 0.02
