"""The torch back end: the same layers, run eagerly on any torch device."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from treadle.backends.mapped import mapped_table
from treadle.backends.peers import Peers
from treadle.backends.torch.devices import release_memory
from treadle.backends.torch.ops import TorchOps
from treadle.backends.torch.step import Step, upload
from treadle.backends.torch.weights import DTYPES, TensorWeights
from treadle.config import CacheConfig, WeightFormat
from treadle.ops import AttentionSpec, Floats, ModelInputs, Network, SampledTokens, StateSpec

# Logit rows computed at a time.
_HEAD_ROWS = 64


class TorchBackend:
    def __init__(
        self, network: Network, weight_format: WeightFormat, num_threads: int, device: str, peers: Peers | None = None
    ) -> None:
        self.name = f"torch on {device}"
        self._network, self._peers, self._num_threads = network, peers, num_threads
        # Without its number, "cuda" would mean another GPU on another thread.
        self._device, self._dtype = torch.empty(0, device=device).device, DTYPES[weight_format]
        self._attention = import_module(f"{__package__}.{'triton_' * (self._device.type == 'cuda')}attention")
        self.weights = TensorWeights(network.weights, self._dtype, self._device)
        ropes = {spec.rope for spec in network.attention_specs if spec.rope}
        self._frequencies = {rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=device) for rope in ropes}
        self._caches: dict[AttentionSpec | StateSpec, torch.Tensor] = {}
        self._block_size, self.mapped = 0, mapped_table(network.weights)

    def allocate_cache(self, config: CacheConfig) -> None:
        # The old cache goes first, since the device may not hold both.
        self._caches, self._block_size = {}, config.block_size
        for spec in self._network.attention_specs:
            shape = 2, config.blocks_for(spec.window) * config.block_size, spec.kv_heads, spec.head_size
            self._caches[spec] = torch.empty(shape, dtype=DTYPES[config.kv_format or "f16"], device=self._device)
        for recurrent in self._network.state_specs:
            slots = config.num_state_slots or 0, recurrent.state_floats
            self._caches[recurrent] = torch.empty(slots, dtype=torch.float32, device=self._device)

    def copy_blocks(self, copies: Sequence[tuple[int, int]], windowed: bool) -> None:
        # They are done all at once, so a copy of a copy has to name the original.
        origins: dict[int, int] = {}
        for source, target in copies:
            origins[target] = origins.get(source, source)
        targets, sources = upload({"targets": list(origins), "sources": list(origins.values())}, self._device).values()
        for cache in (self._caches[spec] for spec in self._network.attention_specs if bool(spec.window) == windowed):
            blocks = cache.unflatten(1, (-1, self._block_size))
            blocks[:, targets] = blocks[:, sources]

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats | None:
        # Both belong to the calling thread, and that may change from step to step.
        if self._device.type == "cpu":
            torch.set_num_threads(self._num_threads)
        with torch.accelerator.device_index(self._device.index), torch.inference_mode():
            step = Step(inputs, self._block_size, self._attention.TILE_ROWS, self._device)
            ops = TorchOps(
                step,
                self._dtype,
                self.weights,
                self._frequencies,
                self._caches,
                self._attention.attend,
                self._peers,
                self.mapped,
            )
            if (rows := self._network.run_body(ops)) is None:
                return None
            count = len(step.tensors["logit_rows"])
            for first in range(0, count, _HEAD_ROWS):
                ops.head_rows = slice(first, min(first + _HEAD_ROWS, count))
                self._network.run_head(ops, rows)
        return _joined(ops.results)

    def close(self) -> None:
        del self.weights, self._caches, self.mapped
        release_memory(self._device)

    def profile(self) -> dict[str, float]:
        return {}


def _joined(results: list[Any]) -> SampledTokens | Floats | None:
    if not results:
        return None
    if isinstance(results[0], SampledTokens):
        return SampledTokens(*map(np.concatenate, zip(*results, strict=True)))
    return np.concatenate(results)
