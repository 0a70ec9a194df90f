"""Reads how a model pools from the files that sentence-transformers saves beside it."""

from treadle.checkpoint.sentence_transformers.recipe import read_recipe

__all__ = ["read_recipe"]
