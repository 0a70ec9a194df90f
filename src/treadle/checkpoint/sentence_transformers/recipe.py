"""Puts the modules and the settings of the whole model together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.checkpoint.classifiers import classifier_recipe, is_classifier
from treadle.checkpoint.sentence_transformers.head import (
    misplaced,
    read_answering_head,
    read_pooling_head,
    require_first,
)
from treadle.checkpoint.sentence_transformers.modules import MODEL_SETTINGS, MODULES, read_modules
from treadle.checkpoint.sentence_transformers.settings import Settings
from treadle.checkpoint.sentence_transformers.transformer import default_length, read_transformer
from treadle.pooling_recipe import FinalActivation, PoolingRecipe

_GIVES_SCORES = {"SentenceTransformer": False, "CrossEncoder": True}
_SCORE_ACTIVATIONS: dict[str, FinalActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
# Cross-encoders from before modules.json have only one of these, in config.json.
_OWN_KEY = "sentence_transformers"
_OLDEST_KEY = "sbert_ce_default_activation_function"


def read_recipe(folder: Path, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
    """None if the library has left no trace in the folder."""
    config = Settings(hf_config, folder / "config.json")
    # Dropout only acts in training.
    modules = [module for module in read_modules(folder) if module.kind != "Dropout"]
    if not (folder / MODULES).exists():
        if not (is_classifier(hf_config) and (_OWN_KEY in hf_config or _OLDEST_KEY in hf_config)):
            return None
        recipe = replace(classifier_recipe(hf_config), max_length=default_length(folder, hf_config))
        return replace(recipe, activation=_activation_in(config, recipe))

    model = Settings.read(folder / MODEL_SETTINGS)
    gives_scores = bool(model.choice("model_type", _GIVES_SCORES))
    first, *head = require_first(folder, modules, "Transformer")
    if first.folder:
        raise misplaced(folder, first, f"in the folder {first.folder}")
    transformer = read_transformer(folder, hf_config)
    if transformer.output == "token_embeddings":
        recipe = read_pooling_head(folder, head, gives_scores)
    elif transformer.output == "causal_logits":
        recipe = read_answering_head(folder, head)
    elif head:
        raise misplaced(folder, head[0], "after a classifier")
    else:
        recipe = classifier_recipe(hf_config)

    recipe = _with_prompts(recipe, model)
    recipe = replace(recipe, max_length=transformer.max_length, lowers_case=transformer.lowers_case)
    if recipe.task == "embed":
        return replace(recipe, max_dimensions=model.number("truncate_dim"))
    activation = model.torch_module("activation_fn", _SCORE_ACTIVATIONS) or _activation_in(config, recipe)
    return replace(
        recipe,
        activation=activation,
        uses_chat_template=transformer.uses_chat_template,
        adds_generation_prompt=transformer.adds_generation_prompt,
    )


def _activation_in(config: Settings, recipe: PoolingRecipe) -> FinalActivation:
    """Unlike transformers, the library gives the logits of several classes as they are."""
    return (
        config.nested(_OWN_KEY).torch_module("activation_fn", _SCORE_ACTIVATIONS)
        or config.torch_module(_OLDEST_KEY, _SCORE_ACTIVATIONS)
        or ("sigmoid" if len(recipe.labels) == 1 else "none")
    )


def _with_prompts(recipe: PoolingRecipe, model: Settings) -> PoolingRecipe:
    texts = model.nested("prompts")
    prompts = {name: texts.get(name, str) or "" for name in model.get("prompts", dict) or {}}
    default_name = model.get("default_prompt_name", str)
    if default_name is not None and default_name not in prompts:
        raise model.unusable("default_prompt_name")
    return replace(recipe, prompts=tuple(prompts.items()), default_prompt_name=default_name)
