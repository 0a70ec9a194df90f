"""A setting of an encoder's config.json is applied, or refused by name, or changes nothing."""

import json

import pytest

from tests.models.test_settings import field_names
from tests.pooling.tiny_families import ENCODER_CONFIGS, tiny_config
from treadle import CheckpointError, models
from treadle.pooling_recipe import PoolingRecipe

CLASSIFIER = PoolingRecipe(task="classify", has_classifier=True, labels=("a", "b"))
# For training and for other heads. The table of sinusoidal positions is stored like any other.
HARMLESS = {
    *("tie_word_embeddings", "decoder_bias", "sparse_prediction", "sparse_pred_ignore_index", "sinusoidal_pos_embds"),
    *("initializer_cutoff_factor", "deterministic_flash_attn", "cls_token_id", "sep_token_id"),
}


def saved_config(model_type, **changes):
    return json.loads(tiny_config(model_type).to_json_string()) | changes


def is_refused(config):
    try:
        models.build_model(config, pooling=CLASSIFIER)
    except CheckpointError:
        return True
    return False


def test_every_encoder_has_a_tiny_checkpoint():
    assert ENCODER_CONFIGS.keys() == models._ENCODERS.keys()


@pytest.mark.parametrize("model_type", ENCODER_CONFIGS)
def test_every_field_that_transformers_has_is_read_or_refused_or_harmless(model_type):
    config = saved_config(model_type)
    assert not is_refused(config)
    # The other is one that transformers does not read either.
    names = field_names(model_type, config) - HARMLESS - ({"layer_norm_eps"} if model_type == "modernbert" else set())
    assert not {name for name in names if "dropout" not in name and not is_refused(config | {name: "nonsense"})}


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "position_embedding_type", "alibi"),
        ("xlm-roberta", "position_embedding_type", "rotary"),
        ("bert", "feed_forward_type", "geglu"),
        ("bert", "alibi_starting_size", 512),
        ("bert", "is_decoder", True),
        ("roberta", "add_cross_attention", True),
        ("roberta", "attention_window", [512, 512]),
        ("modernbert", "is_causal", True),
        ("modernbert", "classifier_pooling", "max"),
        ("mpnet", "relative_attention_num_buckets", 16),
        ("bert", "auto_map", {"AutoModelForMaskedLM": "bert_layers.BertForMaskedLM"}),
        ("qwen2", "auto_map", {"AutoModel": "modeling_qwen.Qwen2Model"}),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name_unless_it_is_overridden(model_type, name, value):
    config = saved_config(model_type, **{name: value})
    with pytest.raises(CheckpointError, match=name):
        models.build_model(config, pooling=CLASSIFIER)
    assert not is_refused(models.with_overrides(config, {name: None}))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False, "use_cache": True}),
        ("xlm-roberta", {"position_embedding_type": "absolute", "output_past": True, "add_cross_attention": False}),
        ("roberta", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        ("modernbert", {"position_embedding_type": "sans_pos", "reference_compile": False}),
        ("qwen2", {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}, "is_causal": False}),
    ],
)
def test_a_setting_that_changes_nothing_is_accepted(model_type, settings):
    assert not is_refused(saved_config(model_type, **settings))
