"""Lets SIGTERM end a command in order, so that the writes of the prefix cache are finished."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.system import processes

_TERMINATED = 128 + processes.STOP_SIGNAL


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """A running server has a handler of its own."""
    signal.signal(processes.STOP_SIGNAL, lambda *_: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        # The process is on its way out already, and only the writes are left.
        signal.signal(processes.STOP_SIGNAL, signal.SIG_IGN)
