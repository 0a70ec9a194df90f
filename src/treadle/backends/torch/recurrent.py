"""Recurrent layers on tensors. A state is [slot, floats] in float32, laid out as its layer likes."""

from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from treadle.backends.torch.step import upload
from treadle.ops import DeltaSpec, ModelInputs

Tensor = torch.Tensor


class Runs:
    """One step's sequences, the longest first, so that those that have an nth row are the first few."""

    def __init__(self, inputs: ModelInputs, device: torch.device) -> None:
        counts, slots = np.diff(inputs.input_offsets), np.asarray(inputs.state_slots)
        order = np.argsort(-counts, kind="stable")
        places = np.repeat(np.argsort(order), counts)
        depths = np.arange(len(slots)) - np.repeat(inputs.input_offsets[:-1], counts)
        saved = np.flatnonzero((np.r_[depths[1:], 0] == 0) | (np.r_[slots[1:], 0] != slots))
        saved = saved[np.argsort(depths[saved], kind="stable")]
        arrays = {"first_rows": inputs.input_offsets[order], "past": np.asarray(inputs.past_state_slots)[order]}
        arrays |= {"places": places, "depths": depths, "saved_rows": saved, "saved_slots": slots[saved]}
        self._tensors = upload(arrays, device)
        # For each depth: how many sequences reach it, and which of the saved rows lie there.
        bounds = np.searchsorted(depths[saved], np.arange(counts.max() + 1)).tolist()
        self._depths = [
            (count, slice(*ends)) for count, ends in zip(np.bincount(depths).tolist(), pairwise(bounds), strict=True)
        ]

    def convolve(self, rows: Tensor, taps: Tensor, state: Tensor) -> Tensor:
        """`taps` is [channel, tap]. The state holds the last inputs, oldest first."""
        num_past, tensors = taps.shape[1] - 1, self._tensors
        known = torch.cat([rows.float(), self._before(state).view(-1, rows.shape[1])])
        back = torch.arange(-num_past, 1, device=rows.device)
        depths = tensors["depths"][:, None] + back
        own = torch.arange(len(rows), device=rows.device)[:, None] + back
        windows = known[torch.where(depths >= 0, own, len(rows) + (tensors["places"][:, None] + 1) * num_past + depths)]
        state[tensors["saved_slots"]] = windows[tensors["saved_rows"], 1:].flatten(1)
        return (windows * taps.T).sum(1)

    def delta_rule(self, mixed: Tensor, strength: Tensor, decay: Tensor, spec: DeltaSpec, state: Tensor) -> Tensor:
        """Token by token, and all sequences at once. Returns [row, head, value]."""
        width, tensors = spec.key_heads * spec.key_size, self._tensors
        queries, keys = (self._for_each_value_head(each, spec) for each in mixed[:, : 2 * width].chunk(2, 1))
        values = mixed[:, 2 * width :].view(-1, spec.value_heads, spec.value_size)
        matrices, output = (
            self._before(state).view(-1, spec.value_heads, spec.key_size, spec.value_size),
            torch.empty_like(values),
        )
        for depth, (count, saved) in enumerate(self._depths):
            rows, active = tensors["first_rows"][:count] + depth, matrices[:count]
            key = keys[rows, :, :, None]
            active *= decay[rows, :, None, None]
            active += key * ((values[rows] - (active * key).sum(2)) * strength[rows, :, None])[:, :, None]
            output[rows] = (active * queries[rows, :, :, None]).sum(2) * spec.key_size**-0.5
            if saved.stop > saved.start:
                state[tensors["saved_slots"][saved]] = matrices[
                    tensors["places"][tensors["saved_rows"][saved]]
                ].flatten(1)
        return output

    def _before(self, state: Tensor) -> Tensor:
        past = self._tensors["past"]
        return torch.where(past[:, None] >= 0, state[past.clamp(min=0)], 0)

    def _for_each_value_head(self, rows: Tensor, spec: DeltaSpec) -> Tensor:
        heads, repeats = rows.view(-1, spec.key_heads, spec.key_size), spec.value_heads // spec.key_heads
        heads = heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        return heads.repeat(1, repeats, 1) if spec.tiled else heads.repeat_interleave(repeats, 1)


def delta_factors(gates: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
    """How strongly each head writes, and how much of its state it keeps."""
    strength, step = gates.float().chunk(2, 1)
    return strength.sigmoid(), (-log_rates.float().exp() * functional.softplus(step + step_bias)).exp()
