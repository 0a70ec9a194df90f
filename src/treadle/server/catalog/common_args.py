"""Fits the arguments that were given for all models to each of them."""

from dataclasses import replace
from typing import Any

from treadle.checkpoint import open_checkpoint, repository_of
from treadle.executor.pooling_choice import choose_recipe
from treadle.models import build_model, with_overrides
from treadle.server.catalog.listed import ListedModel

_FOR_GENERATING = ("cache_eviction", "mmproj", "speculative_config")


def fit_common_args(model: ListedModel) -> None:
    """It fetches the model's small files. An argument that was given for this model alone is left as it is."""
    args, common = model.args, model.common_args
    if not common.intersection((*_FOR_GENERATING, "max_model_len", "chat_template", "default_chat_template_kwargs")):
        return
    checkpoint = open_checkpoint(repository_of(args))
    hf_config = with_overrides(checkpoint.config, args.hf_overrides)
    recipe = choose_recipe(checkpoint, hf_config, args)
    changes: dict[str, Any] = {}
    if recipe:
        changes = dict.fromkeys(common.intersection(_FOR_GENERATING))
        # A reranker would frame its pairs with these, and give other scores.
        if "chat_template" in common:
            model.settings = replace(model.settings, chat_template=None)
        if "default_chat_template_kwargs" in common:
            model.settings = replace(model.settings, chat_template_kwargs={})
    if "max_model_len" in common and (limit := args.context_limit):
        # A pooling model's own context is the length that it was trained on, even if it has more positions.
        own_recipe = recipe and choose_recipe(checkpoint, hf_config, args.replace(max_model_len=None))
        own_context = build_model(hf_config, None if recipe else limit, pooling=own_recipe).max_positions
        changes["max_model_len"] = min(limit, own_context)
    model.args = args.replace(**changes)
