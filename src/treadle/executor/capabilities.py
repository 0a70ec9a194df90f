"""What differs between the back ends, as the executor has to know it. It is known without importing torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from treadle.backends.cpu.backend import cache_bytes_per_token
from treadle.backends.cpu.states import state_slot_bytes
from treadle.backends.cpu.weights import packed_bytes
from treadle.config import CacheConfig, CacheFormat, DistConfig, WeightFormat
from treadle.errors import ConfigError
from treadle.executor.activations import native_activation_bytes, torch_activation_bytes
from treadle.models.model import Stage
from treadle.ops import AttentionSpec, StateSpec
from treadle.quant.choice import Formats
from treadle.quant.formats import FORMATS
from treadle.weights import Weight


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What one back end can do, and the memory that it takes to do it."""

    # Whether it computes with quantised weights. If not, it expands those of a checkpoint.
    has_quantised_weights: bool
    has_int8_cache: bool
    has_eviction: bool
    has_profile: bool
    # Whether it refuses an id or a position that is out of bounds by itself.
    checks_bounds: bool
    # The values of `dtype`, other than float32, for which it converts the weights.
    format_by_dtype: Mapping[str, WeightFormat] = field(default_factory=dict)
    # What it converts a GGUF file to unless told otherwise. None keeps the file's types.
    gguf_format: WeightFormat | None = None
    weight_bytes: Callable[[Sequence[Weight], Formats], int]
    cache_bytes_per_token: Callable[[Sequence[AttentionSpec], CacheFormat], int]
    state_slot_bytes: Callable[[Sequence[StateSpec], CacheFormat], int]
    # Takes a stage, the most tokens in a step, and the number of threads.
    activation_bytes: Callable[[Stage, int, int], int]
    # What a rank takes beside weights, cache and activations.
    overhead_bytes: int = 0

    def check(self, weight_format: WeightFormat | None, cache: CacheConfig) -> None:
        """Refuses what the back end cannot do."""
        if weight_format and FORMATS[weight_format].is_quantised and not self.has_quantised_weights:
            option = f"quantization={weight_format!r}"
        elif cache.eviction and not self.has_eviction:
            option = "cache_eviction"
        elif cache.kv_format == "q8" and not self.has_int8_cache:
            option = "kv_cache_dtype='int8'"
        elif cache.kv_format == "q8r" and not self.has_int8_cache:
            option = "kv_format='q8r'"
        else:
            return
        raise ConfigError(f"{option} needs the native back end, on the CPU")


_BY_NAME = {
    "native": Capabilities(
        has_quantised_weights=True,
        has_int8_cache=True,
        has_eviction=True,
        has_profile=True,
        checks_bounds=True,
        weight_bytes=packed_bytes,
        cache_bytes_per_token=cache_bytes_per_token,
        state_slot_bytes=state_slot_bytes,
        activation_bytes=native_activation_bytes,
    ),
    "torch": Capabilities(
        has_quantised_weights=False,
        has_int8_cache=False,
        has_eviction=False,
        has_profile=False,
        checks_bounds=False,
        format_by_dtype={"bfloat16": "bf16", "float16": "f16", "half": "f16"},
        # GGUF's F16 is only a way to store weights. Many models' activations need bf16's range.
        gguf_format="bf16",
        # Dense tensors are as large as the native layouts without their padding, so those sizes are a close bound.
        weight_bytes=packed_bytes,
        cache_bytes_per_token=cache_bytes_per_token,
        state_slot_bytes=state_slot_bytes,
        activation_bytes=torch_activation_bytes,
        # torch's libraries, and the temporaries of sampling on tensors.
        overhead_bytes=1 << 30,
    ),
}


def capabilities_of(config: DistConfig) -> Capabilities:
    """`settle_backend` must have replaced "auto"."""
    return _BY_NAME[config.backend]
