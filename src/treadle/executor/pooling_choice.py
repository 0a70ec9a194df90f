"""Decides whether a model generates or pools, and how: from its checkpoint, and then from the engine's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.classifiers import classifier_recipe, is_classifier
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.models import is_encoder
from treadle.ops import PoolingMode
from treadle.pooling_recipe import PoolingRecipe

_MODES: dict[str, PoolingMode] = {"CLS": "first", "MEAN": "mean", "LAST": "last"}


def choose_recipe(checkpoint: Checkpoint, hf_config: Mapping[str, Any], args: EngineArgs) -> PoolingRecipe | None:
    """None is a model that only generates."""
    pooler = args.pooler()
    is_asked_for = args.convert in ("embed", "classify") or pooler is not None
    if args.runner == "generate":
        if is_asked_for:
            raise ConfigError("runner='generate' cannot go with convert or pooler_config, which are for pooling")
        return None

    recipe = checkpoint.declared_pooling(hf_config)
    if recipe is None and (is_classifier(hf_config) or args.convert == "classify"):
        recipe = classifier_recipe(hf_config) if is_classifier(hf_config) else _answering_recipe(hf_config)
    if args.convert == "classify" and recipe and recipe.task != "classify":
        raise ConfigError("convert='classify' needs a head for classifying, and this model is an embedder")
    if args.convert == "embed" and recipe and recipe.task != "embed":
        recipe = None
    if recipe is None:
        if not (is_asked_for or args.runner == "pooling" or is_encoder(hf_config)):
            return None
        # These are vLLM's defaults.
        recipe = PoolingRecipe(
            task="embed", modes=("first" if is_encoder(hf_config) else "last",), activation="normalise"
        )

    if pooler and pooler.mode:
        if not recipe.modes:
            raise ConfigError("pooler_config's pooling_type cannot change how a classifier's own head pools")
        recipe = replace(recipe, modes=(_MODES[pooler.mode],))
    return recipe


def _answering_recipe(hf_config: Mapping[str, Any]) -> PoolingRecipe:
    """A decoder without a head for classifying is asked, and scores by how much likelier its yes is than its no."""
    if is_encoder(hf_config):
        raise ConfigError("convert='classify' needs a head for classifying, and this checkpoint has none")
    return PoolingRecipe(task="classify", answer_tokens=("yes", "no"), labels=("yes",), activation="sigmoid")
