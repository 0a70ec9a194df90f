"""Adapters that PEFT made and saved give PEFT's answers."""

import copy
import functools

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.checkpoint.quantised_files import awq, gptq, quantise
from tests.lora.adapter_files import (
    ATTENTION,
    CONFIG,
    EVERYTHING,
    LAYERS,
    PREFIX,
    edit_adapter,
    lora_request,
    save_peft_adapter,
    write_adapter,
)
from tests.lora.comparing import IDS, adapted_logits, assert_agrees, every_target, load, matched, peft_logits
from tests.pooling.tiny_families import save_tiny
from tests.support import (
    GEMMA4_EXPERTS,
    SMOL,
    TINY_CONFIGS,
    all_logits,
    edit_json,
    greedy,
    ids_prompt,
    reference_logits,
    save_mxfp4_gpt_oss,
    save_tiny_model,
)
from treadle import LLM, CheckpointError, PoolingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern keys")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# In the experts of both, inputs and outputs differ for gate and up, and are equal for down.
WITH_EXPERTS = ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss"]
SMOL_ADAPTERS = {
    "usual": {"r": 8, "task_type": "CAUSAL_LM"},
    "all-linear": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "dtype": torch.bfloat16},
    "patterns": {
        "target_modules": list(LAYERS),
        "use_rslora": True,
        "rank_pattern": {r"layers\.1\d\..*_proj": 7, "v_proj": 12, "^model.layers.0.mlp.up_proj": 1},
        # The last key matches nothing, since it is no whole part of a name.
        "alpha_pattern": {"layers.2.self_attn.q_proj": 40, "(gate|down)_proj": 2.5, "proj": 99},
        "dtype": torch.float16,
    },
    "some layers": {"target_modules": list(ATTENTION), "r": 64, "lora_alpha": 64, "layers_to_transform": [0, 7]},
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}


def test_real_smollm2_has_pefts_log_probabilities(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    llm = LLM(SMOL, dtype="float32", enable_lora=True, kv_cache_memory_bytes="100M")
    ids = llm.get_tokenizer().encode("A treadle is a lever that the foot works, to drive a loom or a lathe. It")
    requests = [lora_request(tmp_path / name, index) for index, name in enumerate(SMOL_ADAPTERS, 1)]
    expected = []
    for name, config in SMOL_ADAPTERS.items():
        # Left to itself, PEFT would ask the Hub whether the vocabulary has grown.
        saving = {"save_embedding_layers": name == "vocabulary"}
        adapted = save_peft_adapter(tmp_path / name, model, spread=0.03, saving=saving, **config)
        expected.append(torch.tensor(reference_logits(adapted, ids)).log_softmax(-1))
        adapted.unload()
    expected.append(bare := torch.tensor(reference_logits(model, ids)).log_softmax(-1))

    params = greedy(1, prompt_logprobs=20, logprobs=20)
    outputs = llm.generate([ids_prompt(ids)] * len(expected), params, lora_request=[*requests, None], use_tqdm=False)
    for name, output, own in zip([*SMOL_ADAPTERS, "none"], outputs, expected, strict=True):
        steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        difference = max(abs(step[token].logprob - own[at, token]) for at, step in enumerate(steps) for token in step)
        print(f"{name}: largest difference {difference:.1e}")
        assert difference < 1e-3
        assert own is bare or (own - bare).abs().max() > 0.5


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny model, its folder, an adapter on all that can have one, and PEFT's logits."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "mxfp4":
            model = save_mxfp4_gpt_oss(folder)
        elif name == "gemma4-experts":
            model = save_tiny_model(folder, "gemma4_text", **GEMMA4_EXPERTS)
        else:
            model = save_tiny_model(folder, name, **({"intermediate_size": 64} if name == "gpt_oss" else {}))
        patterns = {"rank_pattern": {"down_proj": 3, r"layers\.1\..*": 6}, "alpha_pattern": {"gate_up_proj": 5}}
        logits = peft_logits(folder / "adapter", model, spread=0.05, **every_target(model), **patterns)
        return model, folder, folder / "adapter", logits

    return save


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", [*TINY_CONFIGS, "mxfp4", "gemma4-experts"])
def test_every_matrix_of_every_family(saved, name, backend):
    _, folder, adapter, expected = saved(name)
    assert_agrees(load(folder, backend=backend), adapter, expected)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gemma4_text", *WITH_EXPERTS])
def test_with_tensor_parallelism(saved, name):
    _, folder, adapter, expected = saved(name)
    assert_agrees(load(folder, tensor_parallel_size=2), adapter, expected)


@pytest.mark.slow
def test_in_a_pipeline_whose_stages_each_have_the_tied_embedding(saved):
    _, folder, adapter, expected = saved("gemma4_text")
    engine = load(folder, pipeline_parallel_size=2)
    assert_agrees(engine, adapter, expected)
    engine.close()


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_one_stack_alone(saved, tmp_path, name, stack):
    model, folder, *_ = saved(name)
    expected = peft_logits(tmp_path, model, target_modules=[], target_parameters=[stack], use_rslora=True)
    assert_agrees(load(folder), tmp_path, expected)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe_text"])
def test_experts_as_modules_of_their_own(saved, tmp_path, name):
    """transformers 4 had them so."""
    model, folder, *_ = saved(name)
    targets = [f"experts.{expert}.{each}_proj" for expert in range(7) for each in ("gate", "up", "down")]
    write_adapter(tmp_path, folder, targets)
    merged = copy.deepcopy(model)

    def merge(tensors):
        for key in (key for key in tensors if "lora_A" in key):
            module, expert, projection = key.removeprefix(PREFIX).rsplit(".", 4)[:3]
            update = 2 * torch.tensor(tensors[key.replace("lora_A", "lora_B")] @ tensors[key])
            stack = merged.get_parameter(f"{module}.{'down_proj' if projection == 'down_proj' else 'gate_up_proj'}")
            start = len(update) if projection == "up_proj" else 0
            stack.data[int(expert), start : start + len(update)] += update
        return tensors

    edit_adapter(tmp_path, merge)
    assert_agrees(load(folder, tensor_parallel_size=2), tmp_path, reference_logits(merged, IDS))


@pytest.mark.parametrize(
    ("name", "version", "is_swapped"),
    [
        *(("qwen3_moe", version, True) for version in ("0.18.1", "0.19.0")),
        ("gpt_oss", "0.19.0", True),
        *(("gpt_oss", version, False) for version in ("0.18.1", None)),
    ],
)
def test_stacks_of_earlier_versions_of_peft(saved, tmp_path, name, version, is_swapped):
    model, folder, *_ = saved(name)
    expected = peft_logits(tmp_path, model, target_modules=[], target_parameters=STACKS)

    def swap(tensors):
        swapped = {}
        for first in (key for key in tensors if "lora_A" in key):
            second = first.replace("lora_A", "lora_B")
            a, b = tensors[first], tensors[second]
            swapped[first] = b.reshape(len(b), 4, -1).T.reshape(len(a), -1).copy()
            swapped[second] = a.reshape(len(a) // 4, 4, -1).T.reshape(-1, len(a)).copy()
        return swapped

    edit_adapter(tmp_path, swap if is_swapped else dict)
    edit_json(tmp_path / CONFIG, peft_version=version)
    assert_agrees(load(folder), tmp_path, expected)


def test_square_stacks_without_a_version_are_refused_and_others_go_by_their_shapes(saved, tmp_path):
    model, folder, *_ = saved("qwen3_moe")
    engine = load(folder)
    expected = [peft_logits(tmp_path / each, model, target_modules=[], target_parameters=[each]) for each in STACKS]
    for each in STACKS:
        edit_json(tmp_path / each / CONFIG, peft_version=None)
    assert_agrees(engine, tmp_path / STACKS[0], expected[0])
    with pytest.raises(CheckpointError, match="no peft_version"):
        matched(engine, tmp_path / STACKS[1])


def test_parameters_of_a_transposed_matrix(saved, tmp_path):
    model, folder, *_ = saved("gpt2")
    expected = peft_logits(tmp_path, model, target_modules=[], target_parameters=["c_proj.weight", "c_fc.weight"])
    assert_agrees(load(folder), tmp_path, expected)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"saving": {"save_embedding_layers": True}},
        # There is nothing for these to train.
        {"target_modules": ["up_proj"], "bias": "lora_only", "modules_to_save": ["classifier"]},
        *({"init_lora_weights": each} for each in (False, "gaussian", "orthogonal", "mica", "nora")),
        {"velora_config": {"num_groups": 4}},
    ],
    ids=str,
)
def test_settings_that_leave_plain_lora(saved, tmp_path, config):
    model, folder, *_ = saved("qwen3")
    assert_agrees(load(folder), tmp_path, peft_logits(tmp_path, model, **{"target_modules": ["q_proj"], **config}))


def test_pissa_once_peft_has_converted_it(saved, tmp_path):
    model, folder, *_ = saved("llama")
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, init_lora_weights="pissa"))
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(tmp_path / "start")
    adapted.peft_config["default"].init_lora_weights = "pissa"
    for each in (each for each in adapted.parameters() if each.requires_grad):
        each.data *= 0.5
    expected = reference_logits(adapted.eval(), IDS)
    adapted.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=tmp_path / "start")
    assert_agrees(load(folder), tmp_path / "end", expected)


def test_an_adapter_of_the_model_without_its_head(saved, tmp_path):
    model, folder, *_ = saved("gemma3_text")
    adapted = save_peft_adapter(tmp_path, model.model, target_modules=["embed_tokens", "v_proj"])
    expected = reference_logits(model, IDS)
    adapted.unload()
    assert_agrees(load(folder), tmp_path, expected)


def test_tensors_that_cannot_change_an_answer_are_passed_over(saved, tmp_path):
    _, folder, *_ = saved("gemma4_text")
    engine = load(folder)
    digest = matched(engine, write_adapter(tmp_path, folder, ["q_proj"])).digest
    unused = ["model.layers.4.self_attn.k_proj", "model.layers.3.self_attn.v_proj", "mtp.fc", "model.audio_tower.fc"]
    ones = {f"{PREFIX}{name}.lora_{half}.weight": np.ones((4, 4), np.float32) for name in unused for half in "AB"}
    edit_adapter(tmp_path, lambda tensors: tensors | ones)
    assert matched(engine, tmp_path).digest == digest


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        *((each, "AutoModel") for each in ("bert", "distilbert", "modernbert", "mpnet", "xlm-roberta")),
        *(("bert", "AutoModelForMaskedLM"), ("modernbert", "AutoModelForMaskedLM"), ("qwen3", "AutoModelForCausalLM")),
    ],
)
def test_embedders(tmp_path, model_type, auto_class):
    model = save_tiny(tmp_path, model_type, auto_class)
    body = model.base_model
    targets = [name for name in every_target(model)["target_modules"] if "relative_attention" not in name]
    save_peft_adapter(tmp_path / "adapter", model, target_modules=targets, saving={"save_embedding_layers": False})
    with torch.no_grad():
        expected = body(torch.tensor([IDS])).last_hidden_state.mean(1)[0]
    options = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}, "max_model_len": 64}
    llm = LLM(tmp_path, dtype="float32", enable_lora=True, **options)
    params, request = PoolingParams(use_activation=False), lora_request(tmp_path / "adapter")
    (output,) = llm.encode([ids_prompt(IDS)], params, lora_request=request, use_tqdm=False)
    np.testing.assert_allclose(output.outputs.data, expected, atol=1e-4, rtol=0)


def relative_error(logits, expected):
    return np.sqrt(np.square(logits - expected).mean()) / expected.std()


@pytest.mark.parametrize(("kind", "ranks"), [("q8", 1), ("q4", 1), ("awq", 2), ("gptq", 1), ("gptq with act-order", 1)])
def test_a_quantised_base_is_as_near_to_float32_as_without_an_adapter(tmp_path, kind, ranks):
    base = tmp_path / "base"
    model = save_tiny_model(base, "qwen3", hidden_size=128, intermediate_size=128, head_dim=32)
    peft_logits(tmp_path / "adapter", model, target_modules=list(EVERYTHING))
    if kind in ("q8", "q4"):
        engine = load(base, dtype="auto", quantization=kind, tensor_parallel_size=ranks)
    else:
        stored, base = quantise(base, tmp_path, awq() if kind == "awq" else gptq(desc_act="order" in kind))
        engine = load(stored, dtype="auto", tensor_parallel_size=ranks)
    exact = load(base)
    bare, expected = all_logits(exact, IDS), adapted_logits(exact, tmp_path / "adapter")
    error = relative_error(adapted_logits(engine, tmp_path / "adapter"), expected)
    bare_error = relative_error(all_logits(engine, IDS), bare)
    print(f"error {error:.3f}, {bare_error:.3f} without the adapter; effect {relative_error(bare, expected):.3f}")
    assert error < 1.5 * bare_error
    assert error < relative_error(bare, expected) / 2
