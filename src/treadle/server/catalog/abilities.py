"""What a model can be asked for, which is known before it is loaded."""

from typing import Literal

from treadle.pooling_recipe import PoolingRecipe

Ability = Literal["generate", "embed", "score", "classify"]

_ROUTES: dict[Ability, list[str]] = {
    "generate": ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"],
    "embed": ["/v1/embeddings"],
    "score": ["/v1/rerank", "/score"],
    "classify": ["/classify"],
}


def abilities_of(recipe: PoolingRecipe | None) -> list[Ability]:
    """An embedder scores by cosine, and a reranker that answers yes or no generates too."""
    if recipe is None:
        return ["generate"]
    abilities: list[Ability] = [] if recipe.has_pooler else ["generate"]
    if recipe.task == "embed":
        return [*abilities, "embed", "score"]
    return [*abilities, "score", "classify"] if len(recipe.labels) == 1 else [*abilities, "classify"]


def routes_for(abilities: list[Ability]) -> list[str]:
    return [route for ability in abilities for route in _ROUTES[ability]]


def is_made_for(ability: Ability, abilities: list[Ability]) -> bool:
    """Whether it is what the model was trained to do, and not only something that it can."""
    if ability == "score":
        return "score" in abilities and "embed" not in abilities
    if ability in ("generate", "classify"):
        return ability in abilities and "score" not in abilities
    return ability in abilities
