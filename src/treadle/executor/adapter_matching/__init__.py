"""Checks a stored adapter against the model, and puts its updates into the model's terms."""

from treadle.executor.adapter_matching.matcher import AdapterMatcher

__all__ = ["AdapterMatcher"]
