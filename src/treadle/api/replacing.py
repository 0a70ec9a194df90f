"""Replaces weights, all of them or none."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from treadle.engine.lifecycle import Lifecycle
from treadle.executor.new_weights import NamedTensors, NewTensor, SpareNames, checked_tensors
from treadle.executor.parameters import Parameter
from treadle.executor.ranks.base import Lane
from treadle.models.model import Model, find_all
from treadle.ops import DeltaSpec

logger = logging.getLogger("treadle")

_ACTION = "load weights"


def replace_weights(lifecycle: Lifecycle, weights: NamedTensors) -> None:
    core, sight = lifecycle.core, lifecycle.sight
    core.require_open()
    # Before a generator is used up. It then runs without any lock, so it may take long, or call the engine.
    lifecycle.require_idle(_ACTION)
    executor = core.executor
    is_spare = SpareNames(executor.plan.whole.model, executor.parameters, sees=lambda: not sight.why_blind())
    tensors = checked_tensors(weights, lambda name: executor.parameters.get(name) or sight.find_param(name), is_spare)
    _warn_of_tiled_heads(executor.plan.whole.model, [tensor.name for tensor in tensors.values()])
    with core.step_lock:
        executor.wake_up(weights=True, cache=False)
        sight.wake_up()
    _run_uninterrupted(partial(_write, lifecycle, tensors))


def _warn_of_tiled_heads(model: Model, names: list[str]) -> None:
    """Both orders have the same shape, so the wrong one cannot be refused."""
    if any(spec.tiled for spec in find_all(DeltaSpec, model.layers)) and any(".linear_attn." in each for each in names):
        logger.warning(
            "this model takes linear_attn tensors with their value heads in GGUF's order; "
            "those from transformers give wrong answers, so load the model from safetensors for them"
        )


def _write(lifecycle: Lifecycle, unwritten: dict[Parameter, NewTensor]) -> None:
    executor = lifecycle.core.executor
    with lifecycle.idle(_ACTION):
        executor.residence.require_weights()
        try:
            for parameter in list(unwritten):
                name, values = unwritten[parameter]
                if name in executor.parameters:
                    executor.load_param(name, values)
                else:
                    lifecycle.sight.load_param(name, values)
                    executor.residence.note_given(parameter.source.name)
                del unwritten[parameter]
        # Such as for lack of memory. The old values are gone, so nothing may be answered until the rest has come.
        except BaseException:
            lifecycle.core.roster.gate.freeze()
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
