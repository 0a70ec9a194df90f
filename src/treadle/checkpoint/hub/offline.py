"""Keeps the whole process from asking the Hub, once it has fetched all that it should."""

from collections.abc import Iterator
from contextlib import contextmanager

_reasons: list[str] = []


@contextmanager
def staying_offline(reason: str) -> Iterator[None]:
    """Cached models open as they do under HF_HUB_OFFLINE."""
    _reasons.append(reason)
    try:
        yield
    finally:
        _reasons.remove(reason)


def why_offline() -> str | None:
    return next(iter(_reasons), None)
