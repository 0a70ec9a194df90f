"""The threads that models compute on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.backends.cpu import _native
from treadle.backends.cpu.backend import choose_isa
from treadle.errors import EngineStateError
from treadle.executor.turns import Turns


class Cores:
    """One pool of threads, and the turns at it. An engine has its own, unless a server gives the same to several."""

    def __init__(self, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self.turns = Turns()
        # Any thread may set this, to cut short the loads in progress. Steps have their turns already, and go on.
        self.refuses_loads = False
        # Models that ask for different numbers of threads cannot have the same pool, but they still take turns.
        self._devices: dict[int, _native.Device] = {}
        self._lock = threading.Lock()

    def device(self, num_threads: int) -> _native.Device:
        with self._lock:
            if num_threads not in self._devices:
                self._devices[num_threads] = _native.Device(choose_isa(), num_threads)
            return self._devices[num_threads]

    @contextmanager
    def turn(self) -> Iterator[Callable[[], None] | None]:
        """Holds the turn, if the cores are shared. A long computation calls what it yields, to let others in."""
        if not self.is_shared:
            yield None
        elif self.turns.is_held_here:
            yield self.turns.offer
        elif self.refuses_loads:
            raise EngineStateError("the server is shutting down")
        else:
            try:
                self.turns.take()
                yield self.turns.offer
            finally:
                self.turns.leave()

    def release(self) -> None:
        """Called when an engine closes. The threads end with the last back end that has them."""
        if not self.is_shared:
            self._devices.clear()
