"""The precision and the size of recurrent layers' states on the native back end."""

from collections.abc import Sequence

from treadle.backends.cpu import _native
from treadle.config import CacheConfig, CacheFormat
from treadle.ops import DeltaSpec, StateSpec

_FLOAT32_BYTES = 4


def delta_shape(spec: DeltaSpec) -> _native.DeltaShape:
    return _native.DeltaShape(spec.key_heads, spec.value_heads, spec.key_size, spec.value_size, spec.tiled)


def state_slot_bytes(specs: Sequence[StateSpec], kv_format: CacheFormat) -> int:
    return _FLOAT32_BYTES * sum(_slot_floats(spec, _is_quantised(kv_format)) for spec in specs)


def allocate_state(spec: StateSpec, config: CacheConfig) -> _native.State:
    quantised = _is_quantised(config.kv_format or "f16")
    return _native.State((config.num_state_slots or 0) + spec.spare_slots, _slot_floats(spec, quantised), quantised)


def _is_quantised(kv_format: CacheFormat) -> bool:
    """The delta rule keeps its matrices in integers only if attention does so with its keys and values."""
    return kv_format not in ("f32", "f16")


def _slot_floats(spec: StateSpec, quantised: bool) -> int:
    if isinstance(spec, DeltaSpec):
        return delta_shape(spec).slot_floats(spec.taps.inputs or 1, quantised)
    return spec.state_floats
