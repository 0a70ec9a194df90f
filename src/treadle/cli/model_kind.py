"""Tells what a model is for from its small files, so that the wrong command fails before any weights are fetched."""

from typing import Literal

from treadle.api.loading import load_request_for
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.loader import LoadRequest

ModelKind = Literal["generate", "embed", "classify"]


def kind_of(request: LoadRequest) -> ModelKind:
    recipe = request.options.demand.pooling
    # A model that scores by its answer generates too.
    return "generate" if recipe is None or recipe.answer_tokens else recipe.task


def require_generator(args: EngineArgs) -> LoadRequest:
    """Give the result to `LLMEngine`, which then need not open the checkpoint again."""
    request = load_request_for(args)
    kind = kind_of(request)
    if kind == "embed":
        raise ConfigError(f"{args.model} embeds, and does not generate text; `treadle embed` runs it")
    if kind == "classify":
        raise ConfigError(f"{args.model} classifies or scores, and does not generate text; `treadle serve` runs it")
    return request


def require_embedder(args: EngineArgs) -> LoadRequest:
    """Give the result to `LLMEngine`, which then need not open the checkpoint again."""
    request = load_request_for(args)
    kind = kind_of(request)
    if kind != "embed":
        ability = "generates text" if kind == "generate" else "classifies or scores"
        raise ConfigError(f"{args.model} {ability}, and was not made to embed; with --convert embed it would")
    return request
