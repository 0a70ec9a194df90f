"""The native back end: packed weights, a KV cache, and a plan that one call replays for each step."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from treadle.backends.cpu import _native
from treadle.backends.cpu.recorder import Recorder, Symbol
from treadle.backends.cpu.weights import PackedWeights
from treadle.config import CacheFormat, WeightFormat
from treadle.errors import ConfigError
from treadle.ops import SCORED_TOKEN, AttentionSpec, Floats, ModelInputs, Ops, SampledTokens
from treadle.weights import Weight


def choose_isa() -> str:
    supported = _native.supported_isas()
    isa = os.environ.get("TREADLE_ISA") or supported[-1]
    if isa not in supported:
        raise ConfigError(f"TREADLE_ISA={isa} cannot run on this CPU; choose from {', '.join(supported)}")
    return isa


def cache_bytes_per_token(specs: Sequence[AttentionSpec], kv_format: CacheFormat) -> int:
    return sum(_native.Cache.bytes_per_slot(_native.Format[kv_format], spec.kv_heads, spec.head_size) for spec in specs)


def measure_peaks(weight_format: WeightFormat, num_threads: int) -> tuple[float, float]:
    """The most bytes that this machine reads in a second, and the most multiply-adds in this format."""
    device = _native.Device(choose_isa(), num_threads)
    return device.bytes_read_per_second(), device.multiply_adds_per_second(_native.Format[weight_format])


class CpuBackend:
    def __init__(
        self,
        forward: Callable[[Ops[Symbol]], None],
        weights: Sequence[Weight],
        specs: Sequence[AttentionSpec],
        weight_format: WeightFormat,
        num_threads: int,
    ) -> None:
        self.isa = choose_isa()
        device = _native.Device(self.isa, num_threads)
        self.weights = PackedWeights(device, weights, weight_format)
        recorder = Recorder(device, self.weights, specs)
        forward(recorder)
        self._plan = recorder.finish()
        self._specs = specs
        self._caches: list[_native.Cache] = []
        self._block_size = 0

    def allocate_cache(self, kv_format: CacheFormat, num_blocks: int, block_size: int) -> None:
        layout = _native.Format[kv_format], num_blocks * block_size
        self._caches = [_native.Cache(*layout, spec.kv_heads, spec.head_size) for spec in self._specs]
        self._block_size = block_size

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        size = self._block_size
        for source, target in copies:
            for cache in self._caches:
                cache.copy(source * size, target * size, size)

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats:
        # On the main thread, Ctrl-C ends a step between two kernels.
        arguments = inputs, self._caches, self._block_size, threading.current_thread() is threading.main_thread()
        if inputs.sampling is None:
            return self._plan.run_to_logits(*arguments)
        return SampledTokens(*(np.frombuffer(tokens, SCORED_TOKEN) for tokens in self._plan.run_to_tokens(*arguments)))

    def profile(self) -> _native.Profile:
        return self._plan.profile()
