"""The torch back end: the same layers, run eagerly on any torch device."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from treadle.backends.mapped import mapped_table
from treadle.backends.peers import Peers
from treadle.backends.torch import attention
from treadle.backends.torch.adapters import RowAdapters, TensorAdapter, upload_adapter
from treadle.backends.torch.devices import release_memory
from treadle.backends.torch.ops import TorchOps
from treadle.backends.torch.step import Step, upload
from treadle.backends.torch.weights import DTYPES, TensorWeights
from treadle.cache_layout import CacheKind
from treadle.config import CacheConfig, WeightFormat
from treadle.ops import AttentionSpec, Bytes, Floats, ModelInputs, Network, SampledTokens, StateSpec
from treadle.weights import WeightUpdate

# Logit rows computed at a time.
_HEAD_ROWS = 64


def _attention_for(device: torch.device) -> ModuleType:
    """The module whose `attend` and `TILE_ROWS` this device uses. Only CUDA's imports Triton."""
    if device.type == "cuda":
        from treadle.backends.torch import triton_attention

        return triton_attention
    return attention


class TorchBackend:
    """Holds one rank's weights and caches as tensors on one device, and runs its steps."""

    def __init__(
        self, network: Network, weight_format: WeightFormat, num_threads: int, device: str, peers: Peers | None = None
    ) -> None:
        self.name = f"torch on {device}"
        self._network = network
        self._peers = peers
        self._num_threads = num_threads
        # A tensor's device has its number. A bare "cuda" would mean another GPU on another thread.
        self._device = torch.empty(0, device=device).device
        self._dtype = DTYPES[weight_format]
        self._attention = _attention_for(self._device)
        self.weights = TensorWeights(network.weights, self._dtype, self._device)
        ropes = filter(None, network.ropes)
        self._frequencies = {rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=device) for rope in ropes}
        self._caches: dict[AttentionSpec | StateSpec, torch.Tensor] = {}
        self._remembered_drafts: dict[StateSpec, torch.Tensor] = {}
        self._block_size = 0
        self._adapters: dict[int, TensorAdapter] = {}
        self.mapped = mapped_table(network.weights)

    def allocate_cache(self, config: CacheConfig) -> None:
        # The old cache goes first, since the device may not hold both.
        self._caches = {}
        self._block_size = config.block_size
        kv_dtype = DTYPES[config.kv_format or "f16"]
        for spec in self._network.attention_specs:
            num_slots = (config.blocks_for(spec.window) + spec.spare_blocks(config.block_size)) * config.block_size
            # The first axis is for keys and values.
            shape = (2, num_slots, spec.kv_heads, spec.head_size)
            self._caches[spec] = torch.empty(shape, dtype=kv_dtype, device=self._device)
        for state_spec in self._network.state_specs:
            state_shape = ((config.num_state_slots or 0) + state_spec.spare_slots, state_spec.state_floats)
            self._caches[state_spec] = torch.empty(state_shape, dtype=torch.float32, device=self._device)

    def copy_blocks(self, copies: Sequence[tuple[int, int]], windowed: bool) -> None:
        # They are done all at once, so a copy of a copy has to name the original.
        origins: dict[int, int] = {}
        for source, target in copies:
            origins[target] = origins.get(source, source)
        indices = upload({"targets": list(origins), "sources": list(origins.values())}, self._device)
        for spec in self._network.attention_specs:
            if bool(spec.window) == windowed:
                blocks = self._caches[spec].unflatten(1, (-1, self._block_size))
                blocks[:, indices["targets"]] = blocks[:, indices["sources"]]

    def entry_bytes(self, kind: CacheKind) -> int:
        return sum(part.shape[1] for part in self._parts_of(kind))

    def read_entries(self, kind: CacheKind, entries: Sequence[int]) -> Bytes:
        parts = [part[list(entries)] for part in self._parts_of(kind)]
        return torch.cat(parts, 1).cpu().numpy() if parts else np.empty((len(entries), 0), np.uint8)

    def write_entries(self, kind: CacheKind, entries: Sequence[int], rows: Bytes) -> None:
        parts = self._parts_of(kind)
        if parts:
            columns = torch.tensor(rows, device=self._device).split([part.shape[1] for part in parts], 1)
            for part, values in zip(parts, columns, strict=True):
                part[list(entries)] = values

    def _parts_of(self, kind: CacheKind) -> list[torch.Tensor]:
        """Each layer's keys and its values, or its states, as views of [entry, byte]."""
        if kind == "state":
            return [self._caches[spec].view(torch.uint8) for spec in self._network.state_specs]
        specs = [spec for spec in self._network.attention_specs if bool(spec.window) == (kind == "window")]
        planes = [plane for spec in specs for plane in self._caches[spec]]
        return [plane.view(len(plane) // self._block_size, -1).view(torch.uint8) for plane in planes]

    def set_adapter(self, slot: int, updates: Iterable[WeightUpdate] | None) -> None:
        self._adapters.pop(slot, None)
        if updates is not None:
            self._adapters[slot] = upload_adapter(updates, self._dtype, self._device)

    def forward(self, inputs: ModelInputs, pause: Callable[[], None] | None = None) -> SampledTokens | Floats | None:
        # torch keeps the thread count and the current device for each thread, and any thread may run a step.
        if self._device.type == "cpu":
            torch.set_num_threads(self._num_threads)
        with torch.accelerator.device_index(self._device.index), torch.inference_mode():
            step = Step(inputs, self._block_size, self._attention.TILE_ROWS, self._device)
            adapters = None if inputs.adapter_slots is None else RowAdapters(self._adapters, inputs.adapter_slots)
            ops = TorchOps(
                step=step,
                dtype=self._dtype,
                weights=self.weights,
                frequencies=self._frequencies,
                caches=self._caches,
                remembered_drafts=self._remembered_drafts,
                # Triton's kernel is causal.
                attend=attention.attend if "lookaheads" in step.tensors else self._attention.attend,
                peers=self._peers,
                mapped=self.mapped,
                pause=pause,
                adapters=adapters,
            )
            network = (self._network.guesser if inputs.for_predictor else None) or self._network
            rows = network.run_body(ops)
            if rows is None:
                return None
            count = len(step.tensors["logit_rows"])
            for first in range(0, count, _HEAD_ROWS):
                ops.head_rows = slice(first, min(first + _HEAD_ROWS, count))
                if adapters:
                    ops.adapters = adapters.of_rows(np.asarray(inputs.logit_rows)[ops.head_rows])
                network.run_head(ops, rows)
        return _joined(ops.results)

    def offload_weights(self, is_offloaded: bool) -> None:
        self.weights.move_to(torch.device("cpu") if is_offloaded else self._device)
        release_memory(self._device)

    def close(self) -> None:
        del self.weights, self._adapters, self._caches, self._remembered_drafts, self.mapped
        release_memory(self._device)

    def profile(self) -> dict[str, float]:
        return {}

    def multiply_adds(self) -> dict[str, int]:
        return {}


def _joined(results: list[Any]) -> SampledTokens | Floats | None:
    """The results of the head's runs, as one."""
    if not results:
        return None
    if isinstance(results[0], SampledTokens):
        return SampledTokens(*map(np.concatenate, zip(*results, strict=True)))
    return np.concatenate(results)
