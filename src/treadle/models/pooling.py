"""Makes a pooling model of what a family has built."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from treadle.errors import CheckpointError
from treadle.models.layers import layer_norm
from treadle.models.model import Model, Stage
from treadle.models.pooler import Dense, Pooler, dense
from treadle.ops import AttentionSpec, Norm
from treadle.pooling_recipe import DenseStep, PoolingRecipe
from treadle.weights import Weight

# Under this key a family finds the number of classes, if it is to build its head for classifying.
LABELS_KEY = "treadle_num_labels"
# The settings by which a decoder's checkpoint says that its tokens see each other in both directions.
BIDIRECTIONAL_SETTINGS = {"is_causal": False, "use_bidirectional_attention": True}
# torch's default, which sentence-transformers' module has.
_NORM_EPSILON = 1e-5


def sees_both_ways(hf_config: Mapping[str, Any]) -> bool:
    """Whether a decoder's configuration turns its causal mask off."""
    return any(hf_config.get(name) is value for name, value in BIDIRECTIONAL_SETTINGS.items())


def with_pooling(model: Model, recipe: PoolingRecipe, hf_config: Mapping[str, Any]) -> Model:
    pooler = model.pooler or _pooler(recipe, model.width, hf_config)
    model = replace(model, pooler=pooler)
    is_bidirectional = sees_both_ways(hf_config)
    whole = Stage(model, range(len(model.layers)))
    # Only pooling by the last token can skip a cached prefix. Other modes need its outputs, which no cache holds.
    if not whole.has_cache or (pooler.modes == ("last",) and not is_bidirectional):
        return model
    if whole.state_specs:
        raise CheckpointError("a model with recurrent layers can only be pooled causally, by its last token")
    return replace(model, layers=_without_cache(model.layers, is_bidirectional))


def _pooler(recipe: PoolingRecipe, width: int, hf_config: Mapping[str, Any]) -> Pooler:
    # All of transformers' decoders classify in this way.
    if recipe.has_classifier:
        return Pooler(
            ("last",), (dense("score", len(recipe.labels), width, bias=False),), hf_config.get("pad_token_id")
        )
    width *= len(recipe.modes)
    steps: list[Dense | Norm] = []
    for step in recipe.steps:
        if isinstance(step, DenseStep):
            steps.append(dense(step.module, step.outputs, width, step.activation, bias=step.has_bias))
            width = step.outputs
        else:
            steps.append(layer_norm(step.module, width, _NORM_EPSILON))
    return Pooler(recipe.modes, tuple(steps))


def _without_cache(node: Any, is_bidirectional: bool) -> Any:
    """A copy of any part of a model. It has the same weights."""
    if isinstance(node, AttentionSpec):
        if node.kv_source or node.sinks:
            raise CheckpointError("a model with shared caches or sinks can only be pooled causally, by its last token")
        # In both directions, transformers does not count a query's own position as part of its window.
        window = node.window + 1 if node.window and is_bidirectional else node.window
        return replace(node, window=window, is_cached=False, is_bidirectional=is_bidirectional)
    if isinstance(node, tuple):
        return tuple(_without_cache(child, is_bidirectional) for child in node)
    if is_dataclass(node) and not isinstance(node, type | Weight):
        children = {each.name: _without_cache(getattr(node, each.name), is_bidirectional) for each in fields(node)}
        return replace(node, **children)
    return node
