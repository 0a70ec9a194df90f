"""Lets threads share the cores by taking turns. Two pools of spinning threads at once would slow each other badly."""

import os
import threading
from time import monotonic

# A long computation keeps the cores for as long as it waited for them, within these bounds. So it gets about half of
# the time, and a stream beside it never waits long.
_SHORTEST_TURN_SECONDS = 0.02
_LONGEST_TURN_SECONDS = 0.25


class Turns:
    """A lock that is granted in the order of asking, and whose holder can let the others go first."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process_id = os.getpid()
        self._changed = threading.Condition()
        # An ordered set of threads. The first has the turn.
        self._queue: dict[int, None] = {}
        self._turn_end = 0.0

    @property
    def is_held_here(self) -> bool:
        """A thread that is in the queue, and is not waiting, has the turn."""
        return threading.get_ident() in self._queue

    def take(self) -> None:
        """Waits for the thread's turn. `leave` has to follow, even if this is interrupted."""
        start = monotonic()
        thread = threading.get_ident()
        with self._condition():
            self._queue.setdefault(thread)
            while next(iter(self._queue)) != thread:
                self._changed.wait()
                # A signal's handler may have left the queue on this thread's behalf.
                self._queue.setdefault(thread)
        now = monotonic()
        self._turn_end = now + min(max(now - start, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)

    def leave(self) -> None:
        """Gives up the thread's turn or its place in the queue, if it has either."""
        with self._condition():
            self._queue.pop(threading.get_ident(), None)
            self._changed.notify_all()

    def offer(self) -> None:
        """For the holder to call often. If its time is up, it waits until those who are waiting have had a turn."""
        if len(self._queue) > 1 and monotonic() >= self._turn_end:
            self.leave()
            self.take()

    def _condition(self) -> threading.Condition:
        # A forked child has none of the threads that were in the queue.
        if self._process_id != os.getpid():
            self._reset()
        return self._changed
