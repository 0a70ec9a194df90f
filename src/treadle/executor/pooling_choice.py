"""Decides whether a model generates or pools, and how: from its checkpoint, and then from the engine's arguments."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.classifiers import answering_recipe, architecture_ending, classifier_recipe, is_classifier
from treadle.checkpoint.hub import Repository
from treadle.config import EngineArgs
from treadle.errors import CheckpointError, ConfigError
from treadle.models import is_encoder, is_own_family, text_config
from treadle.models.pooling import sees_both_ways
from treadle.ops import PoolingMode
from treadle.pooling_recipe import PoolingRecipe

logger = logging.getLogger("treadle")

_MODES: dict[str, PoolingMode] = {"CLS": "first", "MEAN": "mean", "LAST": "last"}
# The endings of classes whose head gives something other than a text or one vector.
_OTHER_HEADS = (
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForRewardModeling",
    "RewardModel",
)
# Other names that end in "Model" are those of a model without a head.
_GENERATING_MODELS = ("LMHeadModel", "ChatModel")


def choose_recipe(checkpoint: Checkpoint, hf_config: Mapping[str, Any], args: EngineArgs) -> PoolingRecipe | None:
    """None is a model that only generates."""
    pooler = args.pooler()
    is_converted = args.convert in ("embed", "classify")
    if args.runner == "generate":
        if is_converted or pooler is not None:
            raise ConfigError("runner='generate' cannot go with convert or pooler_config, which are for pooling")
        return None

    is_asked_to_pool = is_converted or pooler is not None or args.runner == "pooling"
    can_generate = not (is_encoder(hf_config) or is_classifier(hf_config) or _has_no_head(hf_config))
    answer_tokens = _answer_tokens(hf_config, has_head=is_classifier(checkpoint.config))
    if isinstance(checkpoint, Repository) and (is_asked_to_pool or answer_tokens or not can_generate):
        is_embedder = not (is_classifier(hf_config) or answer_tokens or args.convert == "classify")
        checkpoint.fetch_pooling_files(is_embedder)
    try:
        recipe = checkpoint.declared_pooling(hf_config)
    except CheckpointError as error:
        if is_asked_to_pool or not can_generate:
            raise
        raise CheckpointError(f"{error}; with runner='generate' (--runner generate) it would only generate") from error

    if answer_tokens and recipe and recipe.answer_tokens:
        recipe = replace(recipe, answer_tokens=answer_tokens)
    # The head in a reranker's GGUF file is made of those tokens' rows, and the file may have no other.
    elif answer_tokens and not (recipe and recipe.has_classifier and recipe.labels == answer_tokens[:1]):
        recipe = answering_recipe(*answer_tokens)
    elif recipe is None and is_classifier(hf_config):
        recipe = classifier_recipe(hf_config)
    elif recipe is None and args.convert != "embed" and (other := architecture_ending(hf_config, *_OTHER_HEADS)):
        raise CheckpointError(
            f"the checkpoint is a {other:.99}, whose head is not supported;"
            " with convert='embed' (--convert embed) it would embed, without that head"
        )

    if args.convert == "classify":
        recipe = _as_classifier(recipe, can_generate)
    elif args.convert == "embed" and recipe and recipe.task != "embed":
        recipe = None
    if recipe is None and can_generate and not is_asked_to_pool:
        return None
    if recipe is None and can_generate and args.convert == "none":
        raise ConfigError("this model generates, so to pool it needs convert='embed' or 'classify', and not 'none'")
    if recipe and recipe.max_length and args.context_limit:
        recipe = replace(recipe, max_length=args.context_limit)
    return _with_mode(recipe, pooler.mode if pooler else None, hf_config)


def _has_no_head(hf_config: Mapping[str, Any]) -> bool:
    """As a Qwen3Model has none, unless it is causal and its embedding serves as one."""
    is_bare = architecture_ending(hf_config, "Model") and not architecture_ending(hf_config, *_GENERATING_MODELS)
    # The names of a registered family's classes may mean anything.
    if not (is_bare and is_own_family(hf_config)):
        return False
    config = text_config(hf_config)
    return sees_both_ways(config) or config.get("tie_word_embeddings") is False


def _answer_tokens(hf_config: Mapping[str, Any], has_head: bool) -> tuple[str, str] | None:
    """The yes and the no in vLLM's `classifier_from_token`, which has the no first."""
    tokens, method = hf_config.get("classifier_from_token"), hf_config.get("method")
    is_original = hf_config.get("is_original_qwen3_reranker")
    # A checkpoint whose head was made of those tokens may still name them.
    if not is_original and (tokens is None or (has_head and method is None)):
        return None
    if not is_original and method not in (None, "from_2_way_softmax"):
        raise ConfigError(f"classifier_from_token's method can only be 'from_2_way_softmax', not {method!r:.99}")
    if not (isinstance(tokens, list | tuple) and len(tokens) == 2 and all(isinstance(each, str) for each in tokens)):
        raise ConfigError(f"classifier_from_token must be two tokens, such as ['no', 'yes'], not {tokens!r:.99}")
    if is_encoder(hf_config):
        raise ConfigError("classifier_from_token needs a model that generates, and this one is an encoder")
    return tokens[1], tokens[0]


def _as_classifier(recipe: PoolingRecipe | None, can_generate: bool) -> PoolingRecipe:
    if recipe and recipe.task != "classify":
        raise ConfigError("convert='classify' needs a head for classifying, and this model is an embedder")
    if not (recipe or can_generate):
        raise ConfigError("convert='classify' needs a head for classifying, and this checkpoint has none")
    return recipe or answering_recipe("yes", "no")


def _with_mode(recipe: PoolingRecipe | None, mode: str | None, hf_config: Mapping[str, Any]) -> PoolingRecipe:
    """Without a recipe, the model embeds as it does in vLLM."""
    if recipe is None:
        if mode is None:
            mode = "CLS" if is_encoder(hf_config) else "LAST"
            logger.info("the model's files do not say how it embeds, so pooler_config's pooling_type is %s", mode)
        return PoolingRecipe(task="embed", modes=(_MODES[mode],), activation="normalise")
    if mode and not recipe.modes:
        # vLLM's configurations often spell out what the head does in any case.
        if mode == "LAST" and not is_encoder(hf_config):
            return recipe
        raise ConfigError("pooler_config's pooling_type cannot change how a classifier's own head pools")
    return replace(recipe, modes=(_MODES[mode],)) if mode else recipe
