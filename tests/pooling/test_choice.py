"""Which kind of model a checkpoint is taken for, when it has none of sentence-transformers' files."""

import json

import pytest

from treadle import CheckpointError, ConfigError, EngineArgs
from treadle.checkpoint.hub import Repository
from treadle.executor.pooling_choice import choose_recipe
from treadle.models import with_overrides

# As vLLM's example for Qwen3-Reranker has them.
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
NO_AND_YES = {"classifier_from_token": ["No", "Yes"]}


@pytest.fixture
def kind(tmp_path):
    def kind(architecture, settings, **options):
        model_type = "bert" if architecture.startswith("Bert") else "qwen3"
        config = {"model_type": model_type, "architectures": [architecture], **settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        args = EngineArgs(str(tmp_path), **options)
        recipe = choose_recipe(Repository(str(tmp_path)), with_overrides(config, args.hf_overrides), args)
        return recipe and (recipe.answer_tokens or recipe.modes or "head")

    return kind


@pytest.mark.parametrize(
    ("architecture", "settings", "options", "expected"),
    [
        ("Qwen3ForCausalLM", {}, {}, None),
        ("Qwen3ForCausalLM", {}, {"runner": "pooling"}, ("last",)),
        ("Qwen3ForCausalLM", {}, {"convert": "classify"}, ("yes", "no")),
        ("Qwen3ForCausalLM", {}, {"task": "score", "convert": "classify"}, ("yes", "no")),
        ("Qwen3ForCausalLM", {}, {"task": "classify", "convert": "auto"}, ("yes", "no")),
        ("BertModel", {}, {"override_pooler_config": {"pooling_type": "MEAN"}}, ("mean",)),
        ("Qwen3ForCausalLM", {}, {"runner": "pooling", "hf_overrides": RERANKER}, ("yes", "no")),
        ("Qwen3ForCausalLM", {}, {"hf_overrides": NO_AND_YES | {"method": "from_2_way_softmax"}}, ("Yes", "No")),
        ("Qwen3ForSequenceClassification", NO_AND_YES, {"pooler_config": {"pooling_type": "LAST"}}, "head"),
        ("Qwen3ForSequenceClassification", {}, {"convert": "embed"}, ("last",)),
        ("Qwen3Model", {"tie_word_embeddings": False}, {}, ("last",)),
        ("Qwen3Model", {"tie_word_embeddings": True, "is_causal": False}, {}, ("last",)),
        # The first release generated with these.
        ("Qwen3Model", {"tie_word_embeddings": True}, {}, None),
        ("Qwen3Model", {"tie_word_embeddings": False}, {"task": "generate"}, None),
        ("Qwen3LMHeadModel", {"tie_word_embeddings": False}, {}, None),
        ("BertForMaskedLM", {"sbert_ce_default_activation_function": "torch.nn.Identity"}, {}, ("first",)),
        ("BertForTokenClassification", {}, {"convert": "embed"}, ("first",)),
    ],
)
def test_the_kind_follows_the_architecture_and_the_arguments(kind, architecture, settings, options, expected):
    assert kind(architecture, settings, **options) == expected


@pytest.mark.parametrize("options", [{}, {"runner": "pooling"}, {"convert": "classify"}])
@pytest.mark.parametrize(
    "architecture", ["BertForTokenClassification", "BertForQuestionAnswering", "Qwen3ForTokenClassification"]
)
def test_a_head_of_another_kind_is_not_dropped_unasked(kind, architecture, options):
    with pytest.raises(CheckpointError, match=f"{architecture}, whose head is not supported"):
        kind(architecture, {}, **options)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("Qwen3ForCausalLM", {"runner": "pooling", "convert": "none"}, "needs convert='embed'"),
        ("Qwen3ForCausalLM", {"hf_overrides": NO_AND_YES | {"method": "no_post_processing"}}, "no_post_processing"),
        ("Qwen3ForCausalLM", {"hf_overrides": {"classifier_from_token": ["Yes"]}}, "must be two tokens"),
        ("BertModel", {"hf_overrides": NO_AND_YES}, "is an encoder"),
        ("BertModel", {"convert": "classify"}, "has none"),
    ],
)
def test_arguments_that_cannot_be_followed_are_refused(kind, architecture, options, message):
    with pytest.raises(ConfigError, match=message):
        kind(architecture, {}, **options)
