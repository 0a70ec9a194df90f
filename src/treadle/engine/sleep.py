"""Pauses a whole engine, gives its memory back, and brings it back into service. Any thread may call it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, get_args

from treadle.engine.lifecycle import Lifecycle
from treadle.errors import ConfigError
from treadle.executor.infer_engine import InferEngine
from treadle.outputs import GenerationStatus

PauseMode = Literal["abort", "wait", "keep"]
_LEVELS = (0, 1, 2)
_TAGS = ("weights", "kv_cache", "scheduling")


class Sleep:
    """Puts an engine to sleep and wakes it. A pause is a sleep of level 0.

    Going to sleep takes two calls, `begin` and `finish`. Between them the caller waits for unfinished requests, either
    by stepping the engine or by awaiting the thread that does.
    """

    def __init__(self, lifecycle: Lifecycle, executors: Sequence[InferEngine]) -> None:
        """`executors` are the model and any draft model."""
        self._lifecycle = lifecycle
        self._core = lifecycle.core
        self._gate = lifecycle.core.roster.gate
        self._executors = executors
        self._sight = lifecycle.sight

    @property
    def is_asleep(self) -> bool:
        return self._gate.is_closed

    def begin(self, level: int, mode: PauseMode) -> Callable[[], bool]:
        """Makes new requests queue. Returns a function that says whether earlier ones still have to be waited for."""
        _require_one_of("level", level, _LEVELS)
        _require_one_of("mode", mode, get_args(PauseMode))
        core = self._core
        gate = self._gate
        with core.lock:
            core.require_open()
            gate.close()
            if mode != "wait":
                gate.freeze()
            tasks = core.roster.served_tasks()
            if mode == "abort":
                for task in tasks:
                    core.end(task, GenerationStatus.STOP)

        def is_draining() -> bool:
            # A request that its own handle has paused would never end.
            return not gate.is_frozen and any(
                task.status is GenerationStatus.RUNNING and not task.paused for task in tasks
            )

        return is_draining

    def finish(self, level: int, clear_cache: bool) -> None:
        """Waits for the step in progress, lets no other follow, and frees what the level asks for."""
        core = self._core
        # Freezing before the wait keeps further steps from going first. It is repeated after the wait, since another
        # thread may have resumed the engine meanwhile.
        self._gate.freeze()
        with core.step_lock:
            self._gate.freeze()
            if not (level or clear_cache):
                return
            with self._lifecycle.idle("sleep"):
                if level == 2:
                    core.roster.adapters.clear()
                for executor in self._executors if level else ():
                    executor.sleep(discard_weights=level == 2)
            # This waits for the tile that is being encoded, which leaving `idle` has just told the encoder to give up.
            if level == 2:
                self._sight.discard()

    def wake_up(self, tags: Iterable[str] | None) -> bool:
        """Returns whether the engine is serving again, which it is once it has both its weights and its cache."""
        tags = _TAGS if tags is None else [tags] if isinstance(tags, str) else list(tags) or _TAGS
        for tag in tags:
            _require_one_of("a tag", tag, _TAGS)
        self._core.require_open()
        if not self.is_asleep:
            return True
        with self._core.step_lock:
            for executor in self._executors:
                executor.wake_up(weights="weights" in tags, cache="kv_cache" in tags)
            if any(executor.residence.is_sleeping for executor in self._executors):
                return False
            self._sight.wake_up()
            self.resume()
        return True

    def resume(self) -> None:
        core = self._core
        core.require_open()
        if not self.is_asleep:
            return
        with core.step_lock:
            for executor in self._executors:
                executor.residence.require_ready()
            with core.lock:
                core.roster.open_gate()
        core.announce_change()


def _require_one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
