"""The native back end: packed weights, a KV cache, and a plan that one call replays for each step."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.cpu import _native
from treadle.backends.cpu.adapters import pack_adapter
from treadle.backends.cpu.recorder import Recorder
from treadle.backends.cpu.states import allocate_state
from treadle.backends.cpu.weights import PackedWeights
from treadle.backends.mapped import mapped_table
from treadle.cache_layout import CacheKind
from treadle.config import CacheConfig, CacheFormat
from treadle.errors import ConfigError
from treadle.ops import SCORED_TOKEN, AttentionScores, AttentionSpec, Bytes, Floats, ModelInputs, Network, SampledTokens
from treadle.quant.choice import Formats, has_quantised_matrices
from treadle.weights import WeightUpdate

if TYPE_CHECKING:
    from treadle.backends.peers import Peers

# A pipeline stage hands two arrays to the next: the rows and their residual.
_HANDOVER_PARTS = 2


def choose_isa() -> str:
    supported = _native.supported_isas()
    isa = os.environ.get("TREADLE_ISA") or supported[-1]
    if isa not in supported:
        raise ConfigError(f"TREADLE_ISA={isa} cannot run on this CPU; choose from {', '.join(supported)}")
    return isa


def cache_bytes_per_token(specs: Sequence[AttentionSpec], kv_format: CacheFormat) -> int:
    native_format = _native.CacheFormat[kv_format]
    return sum(_native.Cache.bytes_per_slot(native_format, spec.kv_heads, spec.head_size) for spec in specs)


def measure_peaks(weight_format: str, num_threads: int) -> tuple[float, float]:
    """The most bytes that this machine reads in a second, and the most multiply-adds in this format."""
    device = _native.Device(choose_isa(), num_threads)
    return device.bytes_read_per_second(), device.multiply_adds_per_second(_native.Format[weight_format])


class CpuBackend:
    """The `Backend` of a rank that runs on the native kernels."""

    def __init__(
        self,
        network: Network,
        formats: Formats,
        device: _native.Device,
        membership: tuple[_native.Team, int] | None = None,
        peers: "Peers | None" = None,
    ) -> None:
        """`membership` is the team of ranks in this process, and this one's rank. `peers` reaches other stages."""
        self.name = choose_isa()
        self._device = device
        team, rank = membership or (None, None)
        self.weights = PackedWeights(device, network.weights, formats)
        self._plan = _native.Plan(device, team, rank or 0)
        recorder = self._record(self._plan, network, rank)
        self._guesser = network.guesser
        self._guessing_plan = _native.Plan(device, team, rank or 0)
        if self._guesser:
            self._record(self._guessing_plan, self._guesser, rank)
        self._received_width = recorder.received_width
        self._sent_width = recorder.sent_width
        self._samples = recorder.samples
        self._peers = peers
        self._attention_specs = network.attention_specs
        self._state_specs = network.state_specs
        self.mapped = mapped_table(network.weights)
        self._caches: list[_native.Cache] = []
        self._memory = self._guessing_memory = _native.Memory([], [], 0)
        self._memory_by_kind: dict[CacheKind, _native.Memory] = {}
        self._block_size = 0
        self._adapters: list[_native.Adapter | None] = []
        # Reading them is most of what adapters cost. Beside such weights, their rounding does not count.
        self._has_bf16_adapters = formats.default == "bf16" or has_quantised_matrices(list(network.weights), formats)

    def allocate_cache(self, config: CacheConfig) -> None:
        kv_format = _native.CacheFormat[config.kv_format or "f16"]
        self._caches = [
            _native.Cache(
                format=kv_format,
                num_slots=(config.blocks_for(spec.window) + spec.spare_blocks(config.block_size)) * config.block_size,
                heads=spec.kv_heads,
                head_size=spec.head_size,
                window=spec.window or 0,
            )
            for spec in self._attention_specs
        ]
        states = [allocate_state(spec, config) for spec in self._state_specs]
        self._memory = _native.Memory(self._caches, states, config.block_size, kv_format)
        self._memory.adapters = self._adapters
        layers = list(zip(self._attention_specs, self._caches, strict=True))
        self._memory_by_kind = {
            "full": _native.Memory([cache for spec, cache in layers if not spec.window], [], config.block_size),
            "window": _native.Memory([cache for spec, cache in layers if spec.window], [], config.block_size),
            "state": _native.Memory([], states, config.block_size),
        }
        self._block_size = config.block_size
        if self._guesser:
            self._guessing_memory = _native.Memory(
                [self._caches[self._attention_specs.index(spec)] for spec in self._guesser.attention_specs],
                [states[self._state_specs.index(spec)] for spec in self._guesser.state_specs],
                config.block_size,
            )

    def copy_blocks(self, copies: Sequence[tuple[int, int]], windowed: bool) -> None:
        size = self._block_size
        for spec, cache in zip(self._attention_specs, self._caches, strict=True):
            if bool(spec.window) == windowed:
                for source, target in copies:
                    cache.copy(source * size, target * size, size)

    def entry_bytes(self, kind: CacheKind) -> int:
        return self._memory_by_kind[kind].entry_bytes

    def read_entries(self, kind: CacheKind, entries: Sequence[int]) -> Bytes:
        rows = np.empty((len(entries), self.entry_bytes(kind)), np.uint8)
        self._memory_by_kind[kind].read_entries(self._device, entries, rows)
        return rows

    def write_entries(self, kind: CacheKind, entries: Sequence[int], rows: Bytes) -> None:
        self._memory_by_kind[kind].write_entries(self._device, entries, rows)

    def set_adapter(self, slot: int, updates: Iterable[WeightUpdate] | None) -> None:
        self._adapters += [None] * (slot + 1 - len(self._adapters))
        self._adapters[slot] = None if updates is None else pack_adapter(updates, self.weights, self._has_bf16_adapters)
        self._memory.adapters = self._adapters

    def forward(self, inputs: ModelInputs, pause: Callable[[], None] | None = None) -> SampledTokens | Floats | None:
        if self._peers is None:
            return self._run(inputs, None, pause)
        width = self._received_width or self._sent_width
        handover = np.empty((_HANDOVER_PARTS, len(inputs.input_ids), width), np.float32)
        if self._received_width:
            self._peers.receive(handover)
        result = self._run(inputs, handover, pause)
        if self._sent_width:
            self._peers.send(handover)
        return result

    def attention_received(self) -> AttentionScores:
        return self._plan.attention_received()

    def close(self) -> None:
        del (
            self._device,
            self.weights,
            self._plan,
            self._adapters,
            self._caches,
            self._memory,
            self._memory_by_kind,
            self._guessing_plan,
            self._guessing_memory,
            self.mapped,
        )

    def profile(self) -> dict[str, float]:
        return self._plan.profile().seconds

    def multiply_adds(self) -> dict[str, int]:
        return self._plan.profile().multiply_adds

    def _record(self, plan: _native.Plan, network: Network, rank: int | None) -> Recorder:
        recorder = Recorder(plan, self.weights, network, rank)
        rows = network.run_body(recorder)
        if rows is not None:
            network.run_head(recorder, rows)
        recorder.finish()
        return recorder

    def _run(
        self, inputs: ModelInputs, handover: Floats | None, pause: Callable[[], None] | None
    ) -> SampledTokens | Floats | None:
        plan, memory = (
            (self._guessing_plan, self._guessing_memory) if inputs.for_predictor else (self._plan, self._memory)
        )
        # On the main thread, Ctrl-C ends a step between two kernels.
        check_signals = threading.current_thread() is threading.main_thread()
        looked_up = self.mapped.rows(inputs.input_ids) if self.mapped else None
        if inputs.sampling is None or not self._samples:
            logits = plan.run_to_logits(inputs, memory, check_signals, handover, looked_up, pause)
            return logits if self._samples else None
        results = plan.run_to_tokens(inputs, memory, check_signals, handover, looked_up, pause)
        return SampledTokens(*(np.frombuffer(tokens, SCORED_TOKEN) for tokens in results))
