"""The RAM that the live engines of this process have planned for.

The system cannot tell: a cache takes memory only as it fills, so a new engine would find that memory free.
"""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager

from treadle.system import processes


class Claim:
    """One model's entry in the ledger. A model and its draft model have the same `engine`, which is any object."""

    def __init__(self, engine: object) -> None:
        self.engine = engine

    def held_by_other_engines(self) -> dict[str, int]:
        """In bytes, by host."""
        totals: Counter[str] = Counter()
        for claim, bytes_by_host in _claims.copy().items():
            if claim.engine is not self.engine:
                totals.update(bytes_by_host)
        return dict(totals)

    def hold(self, bytes_by_host: Mapping[str, int]) -> None:
        """Replaces what it held before."""
        _claims[self] = bytes_by_host

    def release(self) -> None:
        """It takes no lock, since the garbage collector may call it on any thread at any time."""
        _claims.pop(self, None)


def planning() -> AbstractContextManager[object]:
    """Held from reading the ledger to writing it, so that two threads do not plan for the same memory."""
    return _lock


def _replace_lock() -> None:
    """A forked child keeps the engines and so their claims, but not the thread that may have held the lock."""
    global _lock
    _lock = threading.RLock()


_claims: dict[Claim, Mapping[str, int]] = {}
_lock = threading.RLock()
processes.register_at_fork(after_in_child=_replace_lock)
