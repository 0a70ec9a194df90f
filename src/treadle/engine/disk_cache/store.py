"""A folder behind a queue of writes, which a thread of its own works off."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence

from treadle.engine.disk_cache.folder import Folder, Write
from treadle.forks import hold_across_forks
from treadle.ops import Bytes

logger = logging.getLogger("treadle")

MAX_QUEUED_BYTES = 128 << 20
# What a write counts for beside its data, so that those without any are bounded too.
BYTES_PER_WRITE = 1024
# Streams finish a block in nearly every step, and a round of writing has a cost of its own. So a round waits this long
# for more to come, unless there are this many bytes.
_GATHER_SECONDS = 0.25
_GATHER_BYTES = 8 << 20


class Store:
    """What has been put can be read at once, from the queue if it has not reached the disk.

    The thread lives only while it has work, and is no daemon. So the interpreter waits for the writes before it exits.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        hold_across_forks(self, self._lock)
        # The batches in the order of their writing. One stays here until it has been written.
        self._batches: list[Mapping[str, Write]] = []
        self._queued_data: dict[str, Bytes] = {}
        self._num_queued_bytes = 0
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        # Whether the latest write has failed.
        self.is_failing = False
        self._has_warned = False

    @property
    def room(self) -> int:
        """The bytes that may still be put. Whoever finds any room may overdraw it by one piece, however large."""
        return MAX_QUEUED_BYTES - self._num_queued_bytes

    def has(self, name: str) -> bool:
        return name in self._queued_data or self.folder.has(name)

    def read(self, names: Sequence[str], rows: Bytes) -> int:
        """As `Folder.read`."""
        count = 0
        while count < len(names):
            data = self._queued_data.get(names[count])
            if data is not None:
                rows[count] = data
                count += 1
            elif num_read := self.folder.read(names[count:], rows[count:]):
                count += num_read
            else:
                break
        return count

    def put(self, writes: Mapping[str, Write]) -> None:
        with self._lock:
            self._batches.append(writes)
            self._queued_data.update({name: data for name, (data, _) in writes.items() if data is not None})
            self._num_queued_bytes += _size_of(writes)
        if self._num_queued_bytes >= min(_GATHER_BYTES, MAX_QUEUED_BYTES):
            self.hurry()

    def start(self, refill: Callable[[], bool]) -> None:
        """Sees that the queue is being written. Whenever it is empty, `refill` says whether more may have come."""
        with self._lock:
            # After a fork, the thread is not alive.
            if self._batches and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, args=(refill,), name="treadle-writer", daemon=False)
                # No thread may start once the interpreter is exiting. `drain` then does the work.
                with contextlib.suppress(RuntimeError):
                    self._thread.start()

    def hurry(self) -> None:
        """Ends the wait for more writes."""
        if self._batches:
            self._hurry.set()

    def drain(self) -> None:
        """Returns when the queue is empty. Nobody may put anything meanwhile."""
        self.hurry()
        while self._batches:
            thread = self._thread
            if thread and thread.is_alive():
                thread.join(0.002)
            else:
                self._write_queue()

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("the prefix cache cannot be saved in %s: %s", self.folder.path.parent, error)

    def _run(self, refill: Callable[[], bool]) -> None:
        while True:
            if self._batches:
                self._hurry.wait(_GATHER_SECONDS)
            self._hurry.clear()
            self._write_queue()
            if not refill():
                with self._lock:
                    if not self._batches:
                        self._thread = None
                        return

    def _write_queue(self) -> None:
        while batches := self._batches[:]:
            # A mark of use must not take the place of the data that it follows.
            writes = {
                name: Write(self._queued_data.get(name), used_at)
                for batch in batches
                for name, (_, used_at) in batch.items()
            }
            try:
                self.folder.write(writes)
                self.is_failing = False
            except OSError as error:
                self.is_failing = True
                self.warn(error)
            finally:
                with self._lock:
                    del self._batches[: len(batches)]
                    for name, write in writes.items():
                        if write.data is not None:
                            del self._queued_data[name]
                    self._num_queued_bytes -= sum(map(_size_of, batches))


def _size_of(writes: Mapping[str, Write]) -> int:
    return sum(BYTES_PER_WRITE + (0 if data is None else data.nbytes) for data, _ in writes.values())
