"""Lets SIGTERM end a command in order, so that the writes of the prefix cache are finished."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TERMINATED = 128 + signal.SIGTERM


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """A running server has a handler of its own."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        # The process is on its way out already, and only the writes are left.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
