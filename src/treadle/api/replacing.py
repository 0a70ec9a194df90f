"""Replaces weights, all of them or none."""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from treadle.engine.core import EngineCore
from treadle.executor.new_weights import NamedTensors, NewTensor, SpareNames, checked_tensors
from treadle.executor.parameters import Parameter
from treadle.executor.ranks.base import Lane
from treadle.executor.sight import Sight

_ACTION = "load weights"


def replace_weights(core: EngineCore, sight: Sight, weights: NamedTensors) -> None:
    # Before a generator is used up. It then runs without any lock, so it may take long, or call the engine.
    core.require_idle(_ACTION)
    executor = core.executor
    is_spare = SpareNames(executor.plan.whole.model, executor.parameters, sees=lambda: not sight.why_blind())
    tensors = checked_tensors(weights, lambda name: executor.parameters.get(name) or sight.find_param(name), is_spare)
    with core.between_steps():
        executor.wake_up(weights=True, cache=False)
        sight.wake_up()
    _run_uninterrupted(partial(_write, core, sight, tensors))


def _write(core: EngineCore, sight: Sight, unwritten: dict[Parameter, NewTensor]) -> None:
    executor = core.executor
    with core.idle(_ACTION):
        executor.residence.require_weights()
        try:
            for parameter in list(unwritten):
                name, values = unwritten[parameter]
                if name in executor.parameters:
                    executor.load_param(name, values)
                else:
                    sight.load_param(name, values)
                    executor.residence.note_given(parameter.source.name)
                del unwritten[parameter]
        # Such as for lack of memory. The old values are gone, so nothing may be answered until the rest has come.
        except BaseException:
            core.gate.freeze()
            executor.residence.note_lost([each.source.name for each in unwritten], "writing the weights failed midway")
            raise


def _run_uninterrupted(work: Callable[[], None]) -> None:
    """Ctrl-C, or whatever else a signal's handler raises, comes once the work is done.

    Handlers run only on the main thread, so the work gets a thread of its own.
    """
    lane = Lane("treadle-weights")
    interruption = None
    try:
        future = lane.submit(work)
        while not future.done():
            try:
                wait([future])
            except BaseException as error:
                interruption = error
    finally:
        lane.close()
    future.result()
    if interruption:
        raise interruption
