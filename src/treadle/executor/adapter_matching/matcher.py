"""The steps from a `StoredAdapter` to an `Adapter`."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np

from treadle.checkpoint.adapters.stored import StoredAdapter, StoredUpdate
from treadle.errors import CheckpointError
from treadle.executor.adapter_matching import origin
from treadle.executor.adapter_matching.copies import require_equal_copies
from treadle.executor.adapter_matching.orders import in_model_terms
from treadle.executor.adapter_matching.targets import OtherBaseError, Targets, is_for_vision
from treadle.executor.adapters import Adapter, TensorUpdate
from treadle.executor.loader import LoadRequest
from treadle.executor.parameters import Parameter
from treadle.models.model import Model
from treadle.values import to_floats

logger = logging.getLogger("treadle")


class AdapterMatcher:
    """Fits adapters to one model, of which `parameters` has the whole. Any thread may call it."""

    def __init__(self, model: Model, parameters: Mapping[str, Parameter], request: LoadRequest) -> None:
        self._targets = Targets(model, parameters)
        self._request = request
        # Each is logged once, since a training loop brings a new adapter for the same base at every step.
        self._warnings: set[str] = set()

    def match(self, stored: StoredAdapter, max_rank: int) -> Adapter:
        if not stored.updates:
            raise CheckpointError("it has no LoRA tensors")
        targets, request = self._targets, self._request
        try:
            origin.require_same_kind(stored, targets.model, request.hf_config)
            applied = [each for each in stored.updates if not targets.is_passed_over(each.tensor_name)]
            updates = [
                update for each in in_model_terms(applied, stored.architecture, targets) for update in targets.fit(each)
            ]
            warning = origin.warning_of_other_base(stored.origin, updates, targets.parameters, request.checkpoint)
            require_equal_copies(stored.copies, targets, request)
        except OtherBaseError as error:
            made_for = f"{stored.origin.name!r}" if stored.origin.name else "another base"
            raise CheckpointError(f"{error}; it was made for {made_for}") from None
        updates.sort(key=_place_of)
        vision_updates = sorted(filter(_changes_vision, stored.updates), key=lambda each: each.tensor_name)
        unfitted = [
            TensorUpdate(each.tensor_name, each.use, 0, 0, each.reducing, each.expanding, each.scale)
            for each in vision_updates
        ]
        _check(updates + unfitted, max_rank)
        if warning and warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)
        return Adapter(tuple(updates), _digest(updates + unfitted), tuple(vision_updates))


def _place_of(update: TensorUpdate) -> tuple[str, str, int, int]:
    return update.name, update.use, update.expert, update.first_row


def _check(updates: list[TensorUpdate], max_rank: int) -> None:
    for first, second in pairwise(updates):
        is_same_matrix = (first.name, first.use, first.expert) == (second.name, second.use, second.expert)
        if is_same_matrix and first.first_row + len(first.expanding) > second.first_row:
            raise CheckpointError(f"it updates {first.name} twice, under two names")
    for update in updates:
        if (rank := len(update.reducing)) > max_rank:
            raise CheckpointError(f"it has the rank {rank} for {update.name}, and max_lora_rank is {max_rank}")
        with np.errstate(all="ignore"):
            halves = (to_floats(update.reducing), to_floats(update.expanding) * np.float32(update.scale))
        if not all(np.isfinite(half).all() for half in halves):
            raise CheckpointError(f"its update of {update.name} has values that are not finite")


def _digest(updates: Iterable[TensorUpdate]) -> bytes:
    hasher = hashlib.sha256()
    for update in updates:
        halves = (update.reducing, update.expanding)
        types = [(half.shape, half.dtype) for half in halves]
        hasher.update(repr((_place_of(update), update.scale, types)).encode())
        for half in halves:
            hasher.update(half.tobytes())
    return hasher.digest()


def _changes_vision(update: StoredUpdate) -> bool:
    """Training on text alone leaves one half of each such update at zero."""
    halves = (update.reducing, update.expanding)
    return is_for_vision(update.tensor_name) and all(to_floats(half).any() for half in halves)
