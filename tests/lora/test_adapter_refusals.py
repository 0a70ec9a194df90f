"""What cannot be applied is refused by name, and what may be for another base is warned of."""

import copy
import json
import logging
import shutil

import numpy as np
import peft
import pytest
import torch

from tests.lora.adapter_files import CONFIG, PREFIX, WEIGHTS, edit_adapter, lora_request, write_adapter
from tests.lora.comparing import load, matched
from tests.pooling.tiny_families import save_tiny
from tests.support import edit_json, generate_one, greedy, save_tiny_model
from treadle import LLM, CheckpointError, InvalidRequestError
from treadle.checkpoint.adapters import patterns
from treadle.executor.adapter_matching.origin import are_one_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "Tiny-1B"
    return folder, save_tiny_model(folder, attention_bias=True)


@pytest.fixture(scope="module")
def refusal(base):
    """The message with which a request for this adapter is refused. The engine must go on as before."""
    llm = LLM(base[0], enable_lora=True, max_model_len=64, max_lora_rank=16, num_threads=1)
    before = generate_one(llm, "hello", greedy(2, logprobs=0)).outputs

    def refusal(path):
        with pytest.raises(InvalidRequestError, match=r"the adapter .* cannot be used") as caught:
            llm.generate("hello", greedy(2), lora_request=lora_request(path), use_tqdm=False)
        assert generate_one(llm, "hello", greedy(2, logprobs=0)).outputs == before
        return str(caught.value)

    return refusal


@pytest.fixture
def adapter(base, tmp_path):
    return write_adapter(tmp_path / "adapter", base[0], ["q_proj", "up_proj"])


def lora(**config):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"], **config})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(use_dora=True), "DoRA"),
        (lora(modules_to_save=["lm_head"]), "lm_head.weight (modules_to_save)"),
        (lora(modules_to_save=["norm"]), "(modules_to_save)"),
        (lora(bias="all"), "trained biases"),
        (lora(bias="lora_only"), "trained biases"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[5]), "trainable_token_indices"),
        (lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "aLoRA"),
        (lora(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (lora(use_qalora=True), "QALoRA"),
        (lora(kasa_config={}), "KaSA"),
        (lora(use_bdlora=peft.BdLoraConfig(target_modules_bd_a=["q_proj"], nblocks=2)), "use_bdlora"),
        (lora(init_lora_weights="pissa_niter_2"), "path_initial_model_for_weight_conversion"),
        (lora(init_lora_weights="olora"), "'olora', which changes the base's weights"),
        (lora(r=17), "rank 17 for model.layers.0.self_attn.q_proj.weight, and max_lora_rank is 16"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "peft_type is 'IA3'"),
        (peft.AdaLoraConfig(target_modules=["k_proj"], total_step=9), "peft_type is 'ADALORA'"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "peft_type is 'PROMPT_TUNING'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_peft_saves_beyond_plain_lora(base, refusal, tmp_path, config, named):
    peft.get_peft_model(copy.deepcopy(base[1]), config).save_pretrained(tmp_path)
    assert named in refusal(tmp_path)


def test_every_field_of_pefts_is_known():
    from treadle.checkpoint.adapters import peft_config as ours

    assert lora().to_dict().keys() - {"lora_dropout"} <= ours._READ | ours._HARMLESS | ours._VARIANTS.keys()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(
            ({"init_lora_weights": each}, "changes the base's weights")
            for each in ("corda", "loftq", "lora_ga", "astra")
        ),
        ({"init_lora_weights": "novel"}, "'novel', which is unknown"),
        ({"use_novelty": True}, "'use_novelty', which is unknown"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"r": 8}, "configuration has the rank 8 for model.layers.0"),
        ({"r": 0}, "rank 0"),
        *(({"lora_alpha": each}, "lora_alpha must be a number") for each in ("8", float("nan"), 10**400, True)),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must map"),
        ({"rank_pattern": {"q_proj": None}}, "rank_pattern for 'q_proj' must be a number"),
        ({"alpha_pattern": {"q_(proj": 1}}, "key 'q_(proj', which cannot be matched: unclosed group"),
        ({"alpha_pattern": {"(?!k)._proj": 1}}, "look-around"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 1}}, "cannot be matched"),
        ({"alpha_pattern": {"a" * 10_001: 1}}, "more than 10000 characters"),
        ({"modules_to_save": "lm_head"}, "list of names"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS, and this model generates"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_configurations(refusal, adapter, fields, named):
    edit_json(adapter / CONFIG, **fields)
    assert named in refusal(adapter)


def test_what_cannot_change_the_answer_is_accepted(base, adapter):
    engine = load(base[0])
    digest = matched(engine, adapter).digest
    unknown = {"use_novelty": False, "novel_config": {}, "enable_lora": None, "lorap_lr_ratio": 16, "lora_dtype": "f32"}
    # Python's own engine would not finish with this key.
    edit_json(adapter / CONFIG, **unknown, alpha_pattern={"(.*.*)*(.*.*)*x": 3}, task_type="SEQ_2_SEQ_LM")
    text = json.dumps(json.loads((adapter / CONFIG).read_text()), indent=1)
    (adapter / CONFIG).write_bytes(f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode())
    rename = lambda name: name.removeprefix(PREFIX).replace(".weight", ".default.weight")  # noqa: E731
    edit_adapter(adapter, lambda tensors: {rename(name): each for name, each in tensors.items()})
    assert matched(engine, adapter).digest == digest


def test_a_key_for_each_of_many_modules_is_quick_and_many_patterns_are_bounded(monkeypatch):
    modules = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(50) for expert in range(400)]
    pattern = {module: index for index, module in enumerate(modules)}
    assert patterns.values_by_module("rank_pattern", pattern, modules) == pattern
    monkeypatch.setattr(patterns, "_MAX_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match="seconds to match"):
        patterns.values_by_module("rank_pattern", {f"{key}+": 1 for key in pattern}, modules)


ONES = np.ones((4, 72), np.float32)


def halves(module, lookup=""):
    names = (f"{PREFIX}{module}.lora_{lookup}{half}{'' if lookup else '.weight'}" for half in "AB")
    return dict(zip(names, (ONES, ONES.T.copy()), strict=True))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "only one of lora_A and lora_B"),
        ({f"{QUERY}.lora_A.other.weight": ONES}, "two of lora_A"),
        ({f"{QUERY}.lora_A.weight": ONES * np.inf}, "not finite"),
        ({f"{QUERY}.lora_A.weight": ONES.astype(np.int32)}, "stored as I32"),
        *(({f"{QUERY}.lora_A.weight": each}, "shapes") for each in (ONES[0], ONES[:0], ONES[:3], ONES[..., None])),
        ({f"{QUERY}.lora_A.weight": np.array(1, np.float32)}, "shapes"),
        ({f"{QUERY}.lora_magnitude_vector": ONES[0]}, "no part of a plain LoRA adapter"),
        ({f"{QUERY}.base_layer.bias": ONES[0]}, "q_proj.bias whose row 0 differs"),
        ({"v_head.weight": ONES}, "whole tensor v_head.weight"),
        ({"a\nb": ONES}, "unusable name"),
        (halves("layers.0.self_attn.q_proj"), "twice"),
        (halves("model.norm"), "no adapter can be applied"),
        (halves("model.embed_tokens"), "no adapter can be applied"),
        (halves("model.layers.0.self_attn.o_proj", "embedding_"), "no adapter can be applied"),
        (halves("model.layers.0.mlp.experts.0.up_proj"), "does not have"),
        (halves("model.layers.0.mlp.experts"), "do not say which parameter"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tensors(refusal, adapter, changes, named):
    edit_adapter(
        adapter, lambda tensors: {name: each for name, each in (tensors | changes).items() if each is not None}
    )
    assert named in refusal(adapter)


def test_damaged_files(refusal, adapter):
    whole = (adapter / WEIGHTS).read_bytes()
    for content in (whole[:-1], whole[:20], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        (adapter / WEIGHTS).write_bytes(content)
        assert f"{WEIGHTS} is truncated or damaged" in refusal(adapter)
    (adapter / WEIGHTS).write_bytes(whole)
    edit_adapter(adapter, lambda _: {})
    assert "no LoRA tensors" in refusal(adapter)
    for text, named in {"{": "not valid JSON", "[]": "does not hold a JSON object"}.items():
        (adapter / CONFIG).write_text(text)
        assert named in refusal(adapter)


def test_a_pickle_is_not_loaded_and_converts_as_the_message_says(base, refusal, tmp_path, monkeypatch):
    import safetensors.torch

    peft.get_peft_model(copy.deepcopy(base[1]), lora()).save_pretrained(tmp_path, safe_serialization=False)
    assert "is a pickle" in refusal(tmp_path / "adapter_model.bin")
    monkeypatch.chdir(tmp_path)
    exec(refusal(tmp_path).partition("convert it with ")[2], {"safetensors": safetensors, "torch": torch})
    assert matched(load(base[0]), tmp_path).updates


@pytest.mark.parametrize("change", ["added", "trained"])
def test_a_saved_embedding_that_is_not_the_bases(base, refusal, tmp_path, change):
    model = copy.deepcopy(base[1])
    if change == "added":
        model.resize_token_embeddings(261, mean_resizing=False)
    model.model.embed_tokens.weight.data[200] *= 1.02
    peft.get_peft_model(model, lora()).save_pretrained(tmp_path, save_embedding_layers=True)
    assert ("tokens had been added" if change == "added" else "row 200 differs") in refusal(tmp_path)


def test_a_saved_embedding_needs_the_bases_files(base, tmp_path):
    folder = shutil.copytree(base[0], tmp_path / "base")
    engine, adapted = load(folder), peft.get_peft_model(copy.deepcopy(base[1]).bfloat16(), lora())
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    matched(engine, tmp_path / "adapter")
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"cannot be compared.*save_embedding_layers=False"):
        matched(engine, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("model_type", "sizes", "named"),
    [
        ("llama", {"hidden_size": 48}, "shapes (4, 48) and (48, 4), but this model has 72 inputs"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight, which this model does not have"),
        ("llama", {"num_hidden_layers": 1}, "it ends at layer 0, and this model goes on to layer 1"),
        ("qwen2", {"hidden_size": 72, "num_attention_heads": 6}, "auto_mapping names Qwen2ForCausalLM"),
    ],
)
def test_an_adapter_of_another_base(refusal, tmp_path, model_type, sizes, named):
    model = save_tiny_model(tmp_path, model_type, **sizes)
    model.name_or_path = "org/Other-3B"
    peft.get_peft_model(model, lora()).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    message = refusal(tmp_path / "adapter")
    assert named in message
    assert message.endswith("it was made for 'org/Other-3B'")


def test_the_class_in_auto_mapping_refuses_only_if_it_is_sure(base, refusal, adapter):
    def name_class(module, name):
        mapping = {"base_model_class": name, "parent_library": f"transformers.models.{module}.modeling_{module}"}
        edit_json(adapter / CONFIG, auto_mapping=mapping)
        return adapter

    engine = load(base[0])
    for each in [("llava", "LlavaModel"), ("mistral", "MistralForCausalLM"), ("smolvlm", "SmolVLMModel")]:
        matched(engine, name_class(*each))
    for each in [("granite", "GraniteForCausalLM"), ("gemma3", "Gemma3Model"), ("xlm_roberta", "XLMRobertaModel")]:
        assert each[1] in refusal(name_class(*each))


def test_other_experts_tables_and_tasks(tmp_path):
    save_tiny_model(tmp_path / "seven", "qwen3_moe")
    model = save_tiny_model(tmp_path / "five", "qwen3_moe", num_experts=5)
    stacked = peft.get_peft_model(model, lora(target_modules=[], target_parameters=["experts.down_proj"]))
    stacked.save_pretrained(tmp_path / "stacked")
    with pytest.raises(CheckpointError, match="this model has 7 experts"):
        matched(load(tmp_path / "seven"), tmp_path / "stacked")
    with pytest.raises(CheckpointError, match="this model has 5 experts"):
        matched(load(tmp_path / "five"), write_adapter(tmp_path / "apart", tmp_path / "seven"))

    model = save_tiny_model(tmp_path / "gemma", "gemma4_text")
    peft.get_peft_model(model, lora(target_modules=["embed_tokens_per_layer"])).save_pretrained(tmp_path / "table")
    with pytest.raises(CheckpointError, match=r"embed_tokens_per_layer\.weight, to which no adapter can be applied"):
        matched(load(tmp_path / "gemma"), tmp_path / "table")

    save_tiny(tmp_path / "bert", "bert")
    causal = write_adapter(tmp_path / "causal", tmp_path / "bert", ["query"], task_type="CAUSAL_LM")
    with pytest.raises(CheckpointError, match="this model is an encoder"):
        matched(load(tmp_path / "bert", pooler_config={"pooling_type": "MEAN"}), causal)


def test_a_base_that_may_be_another_is_warned_of_once(base, tmp_path, caplog):
    engine = load(base[0])

    def warnings_for(name, targets=("q_proj",), seed=0):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "treadle"):
            matched(engine, write_adapter(tmp_path, base[0], targets, seed=seed, base_model_name_or_path=name))
        return caplog.messages

    assert [warnings_for(name) for name in (str(base[0]), "unsloth/tiny-1b-bnb-4bit", None)] == [[], [], []]
    (message,) = warnings_for("org/Tiny-1B-Instruct")
    assert "'org/Tiny-1B-Instruct'" in message
    assert str(base[0]) in message
    assert warnings_for("org/Tiny-1B-Instruct", seed=1) == []
    assert warnings_for("org/Tiny-1B", ["layers.0.mlp.up_proj"]) == []
    assert "smaller model" in warnings_for(None, ["layers.0.mlp.up_proj"])[0]


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "unsloth/Llama-3.1-8B-Instruct-unsloth-bnb-4bit", True),
        ("Qwen/Qwen3-4B", "bartowski/Qwen_Qwen3-4B-GGUF:Q4_K_M", True),
        ("Qwen/Qwen3-4B", "/models/Qwen3-4B-UD-IQ2_XXS.gguf", True),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", True),
        ("Qwen/Qwen3-4B", "hub/models--Qwen--Qwen3-4B-AWQ/snapshots/0a1b", True),
        ("gpt2", "openai-community/gpt2", True),
        ("./model", "model/", True),
        ("first/model", "second/model", False),
        ("first/checkpoint-500", "second/checkpoint-500", False),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", False),
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B-Base", False),
        ("Qwen/Qwen2-7B", "Qwen/Qwen2.5-7B", False),
        ("gpt2", "distilbert/distilgpt2", False),
        ("a\0b", "gpt2", False),
        ("a\ud800", "gpt2", False),
    ],
)
def test_names_of_one_model(first, second, are_one):
    assert are_one_model(first, second) == are_one
