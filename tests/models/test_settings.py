"""A setting of config.json is applied, or refused by name, or changes nothing."""

import copy
import json
from dataclasses import fields

import pytest
import torch
import transformers

from tests.models.test_against_transformers import assert_matches
from tests.support import TINY_CONFIGS, edit_json, save_tiny_model
from treadle import CheckpointError, InferEngine, models
from treadle.modeling import DecoderConfig, decoder_layer, decoder_model, read_config, read_rope, self_attention

# Fields of transformers' configurations that have no part in a text's logits.
HARMLESS = {
    *("architectures", "transformers_version", "dtype", "use_cache", "return_dict", "chunk_size_feed_forward"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "output_hidden_states", "output_router_logits"),
    # For training.
    *("initializer_range", "pretraining_tp", "router_aux_loss_coef", "reorder_and_upcast_attn"),
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
    # For other heads, and for an encoder.
    *("id2label", "label2id", "problem_type", "is_encoder_decoder", "add_cross_attention"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
}
HARMLESS_IN_ONE = {
    # transformers does not use these either.
    "gpt_oss": {"hidden_act"},
    "qwen3_5_moe_text": {"intermediate_size"},
    # It is read if the file lacks its other name, num_local_experts.
    "qwen3_moe": {"num_experts"},
    # It is read unless the text model says that its head is not tied.
    "mistral3": {"tie_word_embeddings"},
}
FOR_SIGHT_AND_HEARING = ("image", "video", "vision", "audio", "projector", "mm_", "boi", "eoi", "boa", "eoa")
FOR_SIGHT_AND_HEARING += ("spatial_merge_size", "downsample_factor", "scale_factor")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def tiny_config(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(TINY_CONFIGS[model_type]))
    return json.loads(config.to_json_string()) | changes


def field_names(model_type, saved=()):
    """What transformers saves also has the fields that a class takes without declaring them."""
    names = {each.name for each in fields(transformers.CONFIG_MAPPING[model_type])} | set(saved)
    return {name for name in names if not name.startswith("_")} - HARMLESS - HARMLESS_IN_ONE.get(model_type, set())


def is_noticed(config, name):
    try:
        models.build_model(config | {name: "nonsense"})
    except CheckpointError:
        return True
    return False


@pytest.mark.parametrize("model_type", sorted(models._FAMILIES.keys() - models._ENCODERS.keys()))
def test_every_field_that_transformers_has_is_read_or_refused_or_harmless(model_type):
    config = tiny_config(model_type)
    models.build_model(config)
    assert not {name for name in field_names(model_type, config) if not is_noticed(config, name)}


@pytest.mark.parametrize("model_type", models._MULTIMODAL)
def test_a_multimodal_configuration_has_no_other_field_for_its_text(model_type):
    config = {"model_type": model_type, "text_config": tiny_config(models._MULTIMODAL[model_type])}
    models.build_model(config)
    names = {name for name in field_names(model_type) if not any(word in name for word in FOR_SIGHT_AND_HEARING)}
    assert not {name for name in names | {"is_causal"} if not is_noticed(config, name)}


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        *((model_type, "is_causal", False) for model_type in TINY_CONFIGS),
        ("llama", "sliding_window", 64),
        ("llama", "rope_interleaved", True),
        ("llama", "attention_multiplier", 0.0078125),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "no_rope_layers", [1, 0]),
        ("llama", "use_qk_norm", True),
        ("phi3", "layer_types", ["sliding_attention", "full_attention"]),
        ("phi3", "lm_head_bias", True),
        ("qwen2", "final_logit_softcapping", 30.0),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("lfm2", "sliding_window", 30),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name_unless_it_is_overridden(model_type, name, value):
    config = tiny_config(model_type, **{name: value})
    with pytest.raises(CheckpointError, match=name):
        models.build_model(config)
    models.build_model(models.with_overrides(config, {name: None}))


def test_the_refusal_reaches_a_text_config_and_says_how_to_get_past_it(tmp_path):
    model = save_tiny_model(tmp_path, "gemma3_text")
    inner = json.loads((tmp_path / "config.json").read_text()) | {"logits_scaling": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": inner}))
    with pytest.raises(CheckpointError, match=r"'logits_scaling' = 8, .* set that to null in hf_overrides"):
        InferEngine.from_pretrained(tmp_path)
    assert_matches(tmp_path, model, length=20, hf_overrides={"logits_scaling": None})


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ("llama", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "factor"),
        ("qwen2", {"rope_parameters": {"full_attention": YARN, "sliding_attention": {}}}, "sliding_attention"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": YARN | {"new": 2}, "full_attention": {}}}, "new"),
        ("gemma4_text", {"per_layer_config": {"4": {"head_dim": 32, "sliding_window": 4}}}, "sliding_window"),
    ],
)
def test_a_nested_setting_is_refused_by_name(model_type, changes, name):
    with pytest.raises(CheckpointError, match=f"'{name}'"):
        models.build_model(tiny_config(model_type, **changes))


# What published files have beyond the fields of transformers' classes.
@pytest.mark.parametrize(
    ("model_type", "extras"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "unsloth_fixed": True, "pretraining_tp": 4}),
        ("llama", {"sliding_window": 64, "use_sliding_window": False, "layer_types": ["full_attention"] * 2}),
        ("llama", {"sliding_window": 1024, "max_sequence_length": 2048, "norm_topk_prob": False}),
        ("qwen2", {"use_mrope": False, "attention_bias": True}),
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}),
        ("gemma3_text", {"attn_logit_softcapping": None, "cache_implementation": "hybrid", "hidden_act": "gelu"}),
        ("gemma4_text", {"use_bidirectional_attention": False, "expert_intermediate_size": None}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096, "swiglu_limit": 7.0}),
        ("lfm2", {"block_use_swiglu": True, "use_pos_enc": True, "block_mlp_init_scale": 1.0, "conv_dim": 64}),
        ("qwen3_5_text", {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_what_changes_nothing_is_accepted(model_type, extras):
    assert repr(models.build_model(tiny_config(model_type, **extras))) == repr(
        models.build_model(tiny_config(model_type))
    )


def test_harmless_parameters_of_rope_are_accepted():
    extras = {"type": "yarn", "finetuned": True, "extrapolation_factor": 1.0, "mrope_section": [2, 1, 1], "new": None}
    built = [models.build_model(tiny_config("qwen3_5_text", rope_scaling=YARN | each)) for each in ({}, extras)]
    assert repr(built[0]) == repr(built[1])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3_text", {"final_logit_softcapping": 3.0}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt2", {"num_attention_heads": 6}),
        ("gpt_oss", {"rope_parameters": None}),
        ("ministral3", {"rope_parameters": None}),
    ],
)
def test_a_setting_is_applied_as_transformers_applies_it(tmp_path, model_type, changes):
    save_tiny_model(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **changes)
    assert_matches(
        tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), length=80
    )


def test_attn_factor_multiplies_yarns_own(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which makes the product 1."""
    model = save_tiny_model(tmp_path, "qwen3", rope_parameters=YARN | {"attention_factor": 1.0})
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=YARN | {"attn_factor": 0.8782488562869419})
    assert_matches(tmp_path, model, length=80)


def test_dual_chunk_attention_ends_the_context_where_it_would_begin_to_differ():
    chunks = {"chunk_size": 512, "local_size": 32, "original_max_position_embeddings": 512}
    assert models.build_model(tiny_config("qwen2", dual_chunk_attention_config=chunks)).max_positions == 480


def test_a_users_family_may_read_any_setting(monkeypatch):
    def build(hf_config):
        config = read_config(DecoderConfig, hf_config)
        rope = read_rope(hf_config, config.head_size)
        scale = hf_config["attention_multiplier"]
        return decoder_model(config, lambda i: decoder_layer(config, i, self_attention(config, i, rope, scale=scale)))

    config = tiny_config("llama", attention_multiplier=0.5, rope_scaling=YARN | {"own": 3})
    for model_type in ("llama", "own"):
        monkeypatch.setitem(models._FAMILIES, model_type, build)
        assert models.build_model(config | {"model_type": model_type}).layers[0].attention.spec.scale == 0.5
