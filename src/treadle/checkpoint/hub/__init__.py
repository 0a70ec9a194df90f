"""Finds a model's files in a folder or on the Hugging Face Hub, and downloads only those that are needed."""

from treadle.checkpoint.hub.repository import Repository

__all__ = ["Repository"]
