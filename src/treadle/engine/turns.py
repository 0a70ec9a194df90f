"""Lets threads share the cores by taking turns. Two pools of spinning threads at once would slow each other badly."""

import os
import threading
from collections import deque
from time import monotonic

# A long computation keeps the cores for as long as it waited for them, within these bounds. So it gets about half of
# the time, and a stream beside it never waits long.
_SHORTEST_TURN_SECONDS = 0.04
_LONGEST_TURN_SECONDS = 0.25


class Turns:
    """A lock that is granted in the order of asking, and whose holder can let the others go first."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process_id = os.getpid()
        self._changed = threading.Condition()
        # The first of these threads has the turn.
        self._queue: deque[int] = deque()
        self._turn_end = 0.0

    def __enter__(self) -> None:
        # A forked child has none of the threads that were in the queue.
        if self._process_id != os.getpid():
            self._reset()
        start = monotonic()
        thread = threading.get_ident()
        try:
            with self._changed:
                self._queue.append(thread)
                while self._queue[0] != thread:
                    self._changed.wait()
        except BaseException:
            self.__exit__()
            raise
        now = monotonic()
        self._turn_end = now + min(max(now - start, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        with self._changed:
            if thread in self._queue:
                self._queue.remove(thread)
            self._changed.notify_all()

    def offer(self) -> None:
        """For the holder to call often. If its time is up, it waits until those who are waiting have had a turn."""
        if len(self._queue) > 1 and monotonic() >= self._turn_end:
            self.__exit__()
            self.__enter__()
