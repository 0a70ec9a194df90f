"""Has images encoded ahead of the steps that need them, on a thread that takes turns with those steps.

A tile is encoded only once the prefix cache has been found not to have its tokens. Meanwhile a request gets the tokens
before that tile, and then sits out steps. Tiles are shared out as a step's tokens are: every other one goes to the
request that lacks least, and the rest go in order. So a large image neither holds up a small one nor waits for ever.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from treadle.engine.observer import EngineStats
from treadle.engine.scheduler import Scheduler
from treadle.errors import EngineStateError, InvalidRequestError
from treadle.executor.adapters import Adapter
from treadle.executor.sight import Sight
from treadle.executor.turns import Turns
from treadle.images.spans import EncodedImages, ImageSpan, Tile
from treadle.ops import Floats
from treadle.sequence import PriorityKey
from treadle.tasks.task import Task

logger = logging.getLogger("treadle")

# Tiles are encoded up to this many tokens ahead of a sequence, which bounds the vectors that a request holds.
_TOKENS_AHEAD = 2048

# A request's `CacheScope.salt` and `private_to`, its adapter's `vision_digest`, and a tile's key.
_Key = tuple[str | None, int | None, bytes | None, bytes]


class _UnwantedError(Exception):
    """Every request that wanted the tile has ended."""


class ImageFeed:
    """The images of one engine. Its methods need the engine's lock."""

    def __init__(
        self,
        sight: Sight,
        turns: Turns,
        lock: AbstractContextManager[Any],
        stats: EngineStats,
        wake: Callable[[], None],
    ) -> None:
        self._sight = sight
        self._turns = turns
        self._lock = lock
        self._stats = stats
        self._wake = wake
        self._images: dict[Task, EncodedImages] = {}
        # The spans that each task lacks, in order.
        self._wanted: dict[Task, list[ImageSpan]] = {}
        self._failures: dict[Task, str] = {}
        # For an image that comes again after other text, or whose blocks were reclaimed.
        self._kept: OrderedDict[_Key, Floats] = OrderedDict()
        self._kept_bytes = 0
        # It alternates with each tile: whether the request that lacks the fewest tokens goes first.
        self._favours_shortest = False
        self._is_abandoned = False
        self._thread: threading.Thread | None = None
        # The tile that is being encoded, and whether any request still wants it.
        self._current_key: _Key | None = None
        self._is_current_wanted = False

    def __bool__(self) -> bool:
        """Whether any unfinished request has an image."""
        return bool(self._images)

    @property
    def is_anyone_waiting(self) -> bool:
        return bool(self._failures) or any(task.awaits_image for task in self._images)

    def add(self, task: Task) -> None:
        if images := task.live[0].images:
            self._images[task] = images

    def remove(self, task: Task) -> None:
        self._wanted.pop(task, None)
        self._failures.pop(task, None)
        if images := self._images.pop(task, None):
            images.vectors.clear()
            self._note_wants()
            # With prefix caching off, no other request could find them.
            if task.request.cache_scope.private_to is not None:
                for span in images.prompt.spans:
                    self._drop(_key_of(task, span))

    def abandon(self) -> None:
        """Stops the thread once the engine is gone. It takes no lock, since the garbage collector calls it."""
        self._is_abandoned = True

    def forget(self) -> None:
        """Drops all vectors, even of the tile being encoded, since the encoder's weights may have changed."""
        for images in self._images.values():
            images.vectors.clear()
        self._wanted = {}
        self._current_key = None
        self._is_current_wanted = False
        self._kept.clear()
        self._kept_bytes = 0

    def take_failures(self) -> list[tuple[Task, str]]:
        failures, self._failures = self._failures, {}
        return list(failures.items())

    def prepare(self, scheduler: Scheduler[Task]) -> None:
        """Just before a step is scheduled: gives the running tasks the vectors that there are, and orders the rest."""
        self._wanted = {}
        for task in self._images:
            task.awaits_image = False
        for task in scheduler.contenders():
            if images := self._images.get(task):
                self._prepare_task(task, images, scheduler)
        self._note_wants()
        # After a fork, the thread is not alive.
        if self._wanted and not (self._thread and self._thread.is_alive()):
            self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="treadle-images", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            self._failures |= dict.fromkeys(self._wanted, _cause_of(error))
            self._wake()

    def _prepare_task(self, task: Task, images: EncodedImages, scheduler: Scheduler[Task]) -> None:
        behind = [sequence for sequence in task.live if sequence.cache.num_tokens < images.prompt.end]
        if not behind:
            images.vectors.clear()
            return
        if task.is_restoring or (task.was_preempted and not scheduler.fits(task)):
            return
        for sequence in behind:
            scheduler.reuse_prefix(task, sequence)
        starts = sorted({sequence.cache.num_tokens for sequence in behind})
        held, images.vectors = images.vectors, {}
        for start in starts:
            for span in images.prompt.overlapping(start, start + _TOKENS_AHEAD):
                vectors = held[span] if span in held else self._recall(_key_of(task, span))
                if vectors is None:
                    self._wanted.setdefault(task, []).append(span)
                else:
                    images.vectors[span] = vectors
        task.awaits_image = not all(images.fit_chunk(start, 1) for start in starts)

    def _note_wants(self) -> None:
        wanted_keys = (_key_of(task, span) for task, spans in self._wanted.items() for span in spans)
        self._is_current_wanted = any(key == self._current_key for key in wanted_keys)

    def _recall(self, key: _Key) -> Floats | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def _keep(self, key: _Key, vectors: Floats) -> None:
        self._drop(key)
        self._kept[key] = vectors
        self._kept_bytes += vectors.nbytes
        while self._kept_bytes > self._sight.cache_bytes:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: _Key) -> None:
        if key in self._kept:
            self._kept_bytes -= self._kept.pop(key).nbytes

    # The encoder's thread. It ends when nothing is wanted.

    def _run(self) -> None:
        while work := self._take_next():
            key, tile, adapter = work
            try:
                self._deliver(key, self._encode(tile, adapter))
            except _UnwantedError:
                pass
            except Exception as error:
                if not isinstance(error, EngineStateError | InvalidRequestError):
                    logger.exception("an image could not be encoded")
                self._deliver(key, _cause_of(error))

    def _take_next(self) -> tuple[_Key, Tile, Adapter | None] | None:
        with self._lock:
            # If Ctrl-C came while this thread was being started, there may be another by now.
            if self._thread is not threading.current_thread():
                return None
            if not self._wanted or self._is_abandoned:
                self._thread = self._current_key = None
                return None
            self._favours_shortest = not self._favours_shortest
            task = min(self._wanted, key=self._order_of)
            span = self._wanted[task][0]
            self._current_key = _key_of(task, span)
            self._is_current_wanted = True
            return self._current_key, span.tile, task.request.adapter

    def _order_of(self, task: Task) -> tuple[int, int, PriorityKey]:
        num_lacking = sum(span.tile.num_tokens for span in self._wanted[task])
        return task.request.priority, num_lacking if self._favours_shortest else 0, task.priority_key

    def _encode(self, tile: Tile, adapter: Adapter | None) -> Floats:
        pixels = self._sight.pixels_of(tile)
        try:
            self._turns.take()
            self._require_wanted()
            return self._sight.encode(pixels, self._pause, adapter)
        finally:
            self._turns.leave()

    def _pause(self) -> None:
        self._turns.offer()
        self._require_wanted()

    def _require_wanted(self) -> None:
        if self._is_abandoned or not self._is_current_wanted:
            raise _UnwantedError

    def _deliver(self, key: _Key, result: Floats | str) -> None:
        """Gives every task that wants the tile its vectors, or the cause of its failure."""
        with self._lock:
            if key != self._current_key:
                return
            if not isinstance(result, str):
                self._keep(key, result)
                self._stats.num_encoded_tiles += 1
            for task, spans in list(self._wanted.items()):
                for span in [each for each in spans if _key_of(task, each) == key]:
                    spans.remove(span)
                    if isinstance(result, str):
                        self._failures[task] = result
                    else:
                        self._images[task].vectors[span] = result
                if not spans or task in self._failures:
                    del self._wanted[task]
        self._wake()


def _key_of(task: Task, span: ImageSpan) -> _Key:
    scope, adapter = task.request.cache_scope, task.request.adapter
    return scope.salt, scope.private_to, adapter.vision_digest if adapter else None, span.tile.key


def _cause_of(error: Exception) -> str:
    return f"an image could not be encoded: {type(error).__name__}: {error}"
