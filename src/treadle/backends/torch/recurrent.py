"""Recurrent layers on tensors. A state is [slot, floats] in float32, laid out as its layer likes."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from treadle.backends.torch.step import upload
from treadle.ops import DRAFT_PLACES, DeltaSpec, Ints, ModelInputs, StateSpec

Tensor = torch.Tensor

# Keeps the length of a query or a key above zero, when it is divided by that.
_LENGTH_EPSILON = 1e-6


class Recurrence:
    """Runs recurrent layers over one step's sequences, and saves their states.

    A row's depth is its index among its sequence's new rows. The sequences are put in order of their number of new
    rows, the longest first, so that those that reach a depth are always the first few.
    """

    def __init__(self, offsets: Ints, past_slots: Ints, slots: Ints, device: torch.device) -> None:
        """The arrays are as in `ModelInputs`, but the state after a row whose slot is negative is not saved."""
        counts = np.diff(offsets)
        order = np.argsort(-counts, kind="stable")
        # For each row: its sequence's place in that order, and its depth.
        places = np.repeat(np.argsort(order), counts)
        depths = np.arange(len(slots)) - np.repeat(offsets[:-1], counts)
        # The state after a row is saved, unless the sequence's next row would overwrite it.
        ends_sequence = np.append(depths[1:], np.int32(0)) == 0
        leaves_slot = np.append(slots[1:], np.int32(0)) != slots
        saved_rows = np.flatnonzero((ends_sequence | leaves_slot) & (slots >= 0))
        saved_rows = saved_rows[np.argsort(depths[saved_rows], kind="stable")]
        arrays = {
            "first_rows": offsets[order],
            "past_slots": past_slots[order],
            "places": places,
            "depths": depths,
            "saved_rows": saved_rows,
            "saved_slots": slots[saved_rows],
        }
        self._tensors = upload(arrays, device)
        # For each depth: how many sequences reach it, and which of the saved rows lie there.
        self._num_active: list[int] = np.bincount(depths).tolist()
        bounds = np.searchsorted(depths[saved_rows], np.arange(counts.max() + 1)).tolist()
        self._saved_at = [slice(start, stop) for start, stop in pairwise(bounds)]

    def convolve(self, rows: Tensor, taps: Tensor, state: Tensor) -> Tensor:
        """`taps` is [channel, tap]. The state holds the last inputs, oldest first."""
        tensors = self._tensors
        num_past = taps.shape[1] - 1
        # All that a tap can read: the new rows, and then `num_past` earlier inputs for each sequence.
        inputs = torch.cat([rows.float(), self._past(state).view(-1, rows.shape[1])])
        # As [row, tap]: the depth that a tap reads, and where that is in `inputs`. A negative depth is in the past.
        shifts = torch.arange(-num_past, 1, device=rows.device)
        depths = tensors["depths"][:, None] + shifts
        among_new = torch.arange(len(rows), device=rows.device)[:, None] + shifts
        end_of_past = len(rows) + (tensors["places"][:, None] + 1) * num_past
        windows = inputs[torch.where(depths >= 0, among_new, end_of_past + depths)]
        state[tensors["saved_slots"]] = windows[tensors["saved_rows"], 1:].flatten(1)
        return (windows * taps.T).sum(1)

    def delta_rule(self, qkv: Tensor, strength: Tensor, decay: Tensor, spec: DeltaSpec, state: Tensor) -> Tensor:
        """Goes depth by depth, with all sequences at once. Returns [row, head, value]."""
        tensors = self._tensors
        key_width = spec.key_heads * spec.key_size
        queries, keys, values = qkv.tensor_split([key_width, 2 * key_width], 1)
        queries = _for_each_value_head(queries, spec)
        keys = _for_each_value_head(keys, spec)
        values = values.view(-1, spec.value_heads, spec.value_size)
        matrices = self._past(state).view(-1, spec.value_heads, spec.key_size, spec.value_size)
        output = torch.empty_like(values)
        for depth, (num_active, saved) in enumerate(zip(self._num_active, self._saved_at, strict=True)):
            rows = tensors["first_rows"][:num_active] + depth
            active = matrices[:num_active]
            key = keys[rows, :, :, None]
            active *= decay[rows, :, None, None]
            # What the matrix recalls for this key is moved towards the value.
            recalled = (active * key).sum(2)
            correction = (values[rows] - recalled) * strength[rows, :, None]
            active += key * correction[:, :, None]
            output[rows] = (active * queries[rows, :, :, None]).sum(2) * spec.key_size**-0.5
            if saved.stop > saved.start:
                places = tensors["places"][tensors["saved_rows"][saved]]
                state[tensors["saved_slots"][saved]] = matrices[places].flatten(1)
        return output

    def _past(self, state: Tensor) -> Tensor:
        """A copy of each sequence's state before the step. A slot of -1 gives zeros."""
        slots = self._tensors["past_slots"]
        return torch.where(slots[:, None] >= 0, state[slots.clamp(min=0)], 0)


class RecurrentStep:
    """Takes recurrent layers through one step: first over the drafts that it keeps, and then over its own rows."""

    def __init__(self, inputs: ModelInputs, remembered: dict[StateSpec, Tensor], device: torch.device) -> None:
        """`remembered` outlives the step. It has each layer's inputs of drafts, as [place, floats]."""
        self._remembered = remembered
        slots = np.asarray(inputs.state_slots)
        self._drafts = None
        if inputs.draft_places is not None:
            places = np.asarray(inputs.draft_places)
            slots = np.where(places >= 0, -1, slots)
            self._drafts = upload({"rows": np.flatnonzero(places >= 0), "places": places[places >= 0]}, device)
        self._own = Recurrence(inputs.input_offsets, np.asarray(inputs.past_state_slots), slots, device)
        self._kept = None
        if inputs.kept_drafts is not None and len(inputs.kept_drafts):
            kept_slots, first_places, counts = np.asarray(inputs.kept_drafts).T
            offsets = np.append(0, np.cumsum(counts))
            self._kept = Recurrence(offsets, kept_slots, np.repeat(kept_slots, counts), device)
            places = np.arange(offsets[-1]) + np.repeat(first_places - offsets[:-1], counts)
            self._kept_places = upload({"places": places}, device)["places"]

    def run(self, spec: StateSpec, rows: Tensor, layer: Callable[[Recurrence, Tensor], Tensor]) -> Tensor:
        """`layer` advances the states over some rows of inputs, and returns their outputs."""
        if (self._kept or self._drafts) and spec not in self._remembered:
            self._remembered[spec] = rows.new_zeros((DRAFT_PLACES, spec.input_floats))
        if self._kept:
            layer(self._kept, self._remembered[spec][self._kept_places])
        if self._drafts:
            self._remembered[spec][self._drafts["places"]] = rows[self._drafts["rows"]]
        return layer(self._own, rows)


def _for_each_value_head(rows: Tensor, spec: DeltaSpec) -> Tensor:
    """Scales each head of queries or keys to length 1, and repeats it for the value heads that read it."""
    heads = rows.view(-1, spec.key_heads, spec.key_size)
    heads = heads * (heads.square().sum(2, keepdim=True) + _LENGTH_EPSILON).rsqrt()
    repeats = spec.value_heads // spec.key_heads
    return heads.repeat(1, repeats, 1) if spec.tiled else heads.repeat_interleave(repeats, 1)


def delta_factors(gates: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
    """How strongly each head writes, and how much of its state it keeps."""
    strength, step = gates.float().chunk(2, 1)
    log_decay = -log_rates.float().exp() * functional.softplus(step + step_bias)
    return strength.sigmoid(), log_decay.exp()
