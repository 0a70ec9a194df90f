"""Bounds the bytes of conversations in memory. One with images is large, and is kept until its answer ends."""

import contextlib
import threading
from collections.abc import Iterator

from starlette.types import Scope

from treadle.server.errors import ApiError

# So much of each body is not counted, so that large ones never turn a small one away.
_FREE_BYTES = 1 << 20
_HOLD = "treadle.hold"


class HeldBodies:
    """Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes_by_hold: dict[Hold, int] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def holding(self, scope: Scope) -> Iterator["Hold"]:
        hold = scope[_HOLD] = Hold(self)
        try:
            yield hold
        finally:
            with self._lock:
                self._bytes_by_hold.pop(hold, None)

    def set_share(self, hold: "Hold", num_bytes: int) -> None:
        with self._lock:
            self._bytes_by_hold.pop(hold, None)
            # A request that is alone always has room, or it could never be answered.
            if self._bytes_by_hold and sum(self._bytes_by_hold.values()) + num_bytes > self._max_bytes:
                message = f"large requests already take the {self._max_bytes >> 20} MiB that the server has for them"
                raise ApiError(429, message, headers={"Retry-After": "1"})
            self._bytes_by_hold[hold] = num_bytes


class Hold:
    """One request's share. Bytes count as they arrive, so a client that only announces a large body takes no room."""

    def __init__(self, bodies: HeldBodies) -> None:
        self._bodies = bodies
        self._num_bytes = 0

    def add(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > _FREE_BYTES:
            self._bodies.set_share(self, self._num_bytes - _FREE_BYTES)


def hold_of(scope: Scope) -> Hold:
    hold: Hold = scope[_HOLD]
    return hold
