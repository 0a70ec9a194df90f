"""Pauses a whole engine, gives its memory back, and brings it back into service. Any thread may call it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, get_args

from treadle.engine.core import EngineCore
from treadle.errors import ConfigError
from treadle.executor.infer_engine import InferEngine
from treadle.executor.sight import Sight
from treadle.outputs import GenerationStatus

PauseMode = Literal["abort", "wait", "keep"]
_LEVELS = (0, 1, 2)
_TAGS = ("weights", "kv_cache", "scheduling")


class Sleep:
    """A pause is a sleep of level 0. It takes two calls, between which the caller waits in its own way."""

    def __init__(self, core: EngineCore, executors: Sequence[InferEngine], sight: Sight) -> None:
        """`executors` are the model and any draft model."""
        self._core = core
        self._executors = executors
        self._sight = sight

    @property
    def is_asleep(self) -> bool:
        return self._core.gate.is_closed

    def begin(self, level: int, mode: PauseMode) -> Callable[[], bool]:
        """From now on new requests queue. What it returns says whether earlier ones still have to be waited for."""
        _require_one_of("level", level, _LEVELS)
        _require_one_of("mode", mode, get_args(PauseMode))
        core = self._core
        gate = core.gate
        with core.lock:
            core.require_open()
            gate.close()
            if mode != "wait":
                gate.freeze()
            tasks = core.served_tasks()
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
        """Waits for the step in progress, which is the last."""
        core = self._core
        # Before the wait, so that no step goes first, and after it, since another thread may have resumed the engine.
        core.gate.freeze()
        with core.between_steps():
            core.gate.freeze()
            if not (level or clear_cache):
                return
            with core.idle("sleep"):
                if level == 2:
                    core.empty_adapter_slots()
                for executor in self._executors if level else ():
                    executor.sleep(discard_weights=level == 2)
            # Only now has the tile in progress been given up.
            if level == 2:
                self._sight.discard()

    def wake_up(self, tags: Iterable[str] | None) -> bool:
        """Returns whether the engine is serving again, which it is once it has both its weights and its cache."""
        tags = _TAGS if tags is None else [tags] if isinstance(tags, str) else list(tags) or _TAGS
        for tag in tags:
            _require_one_of("a tag", tag, _TAGS)
        if not self.is_asleep:
            return True
        with self._core.between_steps():
            for executor in self._executors:
                executor.wake_up(weights="weights" in tags, cache="kv_cache" in tags)
            if any(executor.residence.is_sleeping for executor in self._executors):
                return False
            self._sight.wake_up()
            self.resume()
        return True

    def resume(self) -> None:
        if self.is_asleep:
            with self._core.between_steps():
                for executor in self._executors:
                    executor.residence.require_ready()
                self._core.resume()


def _require_one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
