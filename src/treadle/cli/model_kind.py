"""Tells what a model is for from its small files, so that the wrong command fails before any weights are fetched."""

import logging
from typing import Literal

from treadle.checkpoint import open_checkpoint, repository_of
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.pooling_choice import choose_recipe
from treadle.models import with_overrides

ModelKind = Literal["generate", "embed", "classify"]

logger = logging.getLogger("treadle")


class _SaidOnce(logging.Filter):
    """The load opens the checkpoint again, and would repeat its warnings. Mere notices are left to the load."""

    def __init__(self) -> None:
        self.is_noting = True
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if self.is_noting and record.levelno < logging.WARNING:
            return False
        is_new = record.getMessage() not in self._said
        if self.is_noting:
            self._said.add(record.getMessage())
        return is_new


def kind_of(args: EngineArgs) -> ModelKind:
    said_once = _SaidOnce()
    logger.addFilter(said_once)
    checkpoint = open_checkpoint(repository_of(args))
    recipe = choose_recipe(checkpoint, with_overrides(checkpoint.config, args.hf_overrides), args)
    said_once.is_noting = False
    # A model that scores by its answer generates too.
    return "generate" if recipe is None or recipe.answer_tokens else recipe.task


def require_generator(args: EngineArgs) -> None:
    kind = kind_of(args)
    if kind == "embed":
        raise ConfigError(f"{args.model} embeds, and does not generate text; `treadle embed` runs it")
    if kind == "classify":
        raise ConfigError(f"{args.model} classifies or scores, and does not generate text; `treadle serve` runs it")


def require_embedder(args: EngineArgs) -> None:
    kind = kind_of(args)
    if kind != "embed":
        ability = "generates text" if kind == "generate" else "classifies or scores"
        raise ConfigError(f"{args.model} {ability}, and was not made to embed; with --convert embed it would")
