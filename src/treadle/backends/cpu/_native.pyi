"""The types of csrc/bindings.cpp. The headers in csrc describe each class."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from treadle.ops import AttentionScores, Floats, ModelInputs

GROUP_SIZE: int
GROUP_THREADS: int
PANEL_ROWS: int

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4
    q8_0 = 5
    q4_0 = 6
    q5_0 = 7
    q4k = 8
    q5k = 9
    q6k = 10
    mxfp4 = 11

class FormatTraits:
    @property
    def bits(self) -> int: ...
    @property
    def is_quantised(self) -> bool: ...
    @property
    def from_floats(self) -> bool: ...
    @property
    def gguf_block_bytes(self) -> int: ...
    @property
    def groups_per_gguf_block(self) -> int: ...

def traits(format: Format) -> FormatTraits: ...

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    clamped_swiglu = 3
    sigmoid = 4
    tanh = 5

def supported_isas() -> list[str]: ...
def trace_jobs(run: Callable[[], object]) -> tuple[NDArray[Any], Floats, Floats]: ...

class Device:
    def __init__(self, isa: str, num_threads: int) -> None: ...
    def bytes_read_per_second(self) -> float: ...
    def seconds_per_barrier(self) -> float | None: ...
    def multiply_adds_per_second(self, format: Format) -> float: ...

class Arena:
    def __init__(self, num_bytes: int) -> None: ...

class Matrix:
    def __init__(
        self, arena: Arena, format: Format, outputs: int, inputs: int, gated: bool, first_group: int = 0
    ) -> None: ...
    @staticmethod
    def bytes_for(format: Format, outputs: int, inputs: int, gated: bool, first_group: int = 0) -> int: ...
    def pack(self, device: Device, first_row: int, source: NDArray[Any], format: Format) -> None: ...
    def repack(self, device: Device, first_row: int, source: NDArray[Any], paired_nibbles: bool) -> None: ...
    def unpack(self, device: Device) -> Floats: ...

class Vector:
    def __init__(self, outputs: int, gated: bool) -> None: ...
    def write(self, first: int, values: Floats) -> None: ...
    def read(self) -> Floats: ...

class CacheFormat(enum.Enum):
    f32 = 0
    f16 = 1
    q8 = 2
    q8r = 3

class Cache:
    def __init__(self, format: CacheFormat, num_slots: int, heads: int, head_size: int, window: int = 0) -> None: ...
    @staticmethod
    def bytes_per_slot(format: CacheFormat, heads: int, head_size: int) -> int: ...
    def copy(self, from_slot: int, to_slot: int, count: int) -> None: ...

class State:
    def __init__(self, num_slots: int, slot_floats: int, quantised: bool) -> None: ...

class Memory:
    def __init__(self, caches: Sequence[Cache], states: Sequence[State], block_size: int) -> None: ...

class Profile:
    @property
    def seconds(self) -> dict[str, float]: ...
    @property
    def multiply_adds(self) -> dict[str, int]: ...
    @property
    def fewest_items(self) -> dict[str, int]: ...

class Projection:
    def __init__(self, matrix: Matrix, bias: Vector | None) -> None: ...

class AttentionWeights:
    def __init__(self, query_norm: Vector | None, key_norm: Vector | None, sinks: Vector | None) -> None: ...

class AttentionOptions:
    def __init__(
        self,
        norm_epsilon: float,
        norm_offset: float,
        value_norm: bool,
        gated: bool,
        query_scaling: float,
        query_scaling_period: int,
    ) -> None: ...

class DeltaShape:
    def __init__(self, key_heads: int, value_heads: int, key_size: int, value_size: int, tiled: bool) -> None: ...
    def slot_floats(self, taps: int, quantised: bool) -> int: ...

class DeltaWeights:
    def __init__(self, taps: Matrix, log_rates: Vector, step_bias: Vector, norm: Vector, epsilon: float) -> None: ...

class Team:
    def __init__(self, size: int) -> None: ...
    def abort(self) -> None: ...
    def reset(self) -> None: ...

class Plan:
    def __init__(self, device: Device, team: Team | None = None, rank: int = 0) -> None: ...
    def add_buffer(self, width: int) -> int: ...
    def embed(
        self, table: Matrix, by_position: bool, first_id: int, num_ids: int, scale: float, output: int
    ) -> None: ...
    def add_norm(
        self,
        input: int,
        residual: int | None,
        weight: Vector,
        bias: Vector | None,
        epsilon: float,
        weight_offset: float,
        centered: bool,
        output: int,
        sum: int,
    ) -> None: ...
    def linear(
        self, input: int, matrices: Sequence[Matrix], bias: Vector | None, activation: Activation, output: int
    ) -> None: ...
    def experts(
        self,
        input: int,
        logits: int,
        ups: Sequence[Projection],
        downs: Sequence[Projection],
        activation: Activation,
        top_k: int,
        normalise: bool,
        scales: Vector | None,
        output: int,
    ) -> None: ...
    def rotation(self, frequencies: Sequence[float], magnitude: float, output: int) -> None: ...
    def attention(
        self,
        qkv: int,
        rotation: int | None,
        cache: int,
        heads: int,
        scale: float,
        weights: AttentionWeights,
        options: AttentionOptions,
        output: int,
    ) -> None: ...
    def gated_convolution(self, input: int, taps: Matrix, bias: Vector | None, state: int, output: int) -> None: ...
    def gated_delta(
        self, projected: int, gates: int, shape: DeltaShape, weights: DeltaWeights, state: int, output: int
    ) -> None: ...
    def add(self, first: int, second: int, output: int) -> None: ...
    def multiply_rows(self, input: int, factors: int, output: int) -> None: ...
    def scale(self, input: int, factor: float, learnt: Vector | None, output: int) -> None: ...
    def take_columns(self, input: int, first: int, output: int) -> None: ...
    def take_looked_up(self, output: int) -> None: ...
    def all_reduce(self, input: int, output: int) -> None: ...
    def gather(self, input: int, output: int | None) -> None: ...
    def hand_over(self, part: int, buffer: int, sending: bool) -> None: ...
    def start_tail(self, buffers: Sequence[int]) -> None: ...
    def take_rows(self, input: int, output: int) -> None: ...
    def sample(self, logits: int) -> None: ...
    def run_to_logits(
        self,
        inputs: ModelInputs,
        memory: Memory,
        check_signals: bool,
        handover: Floats | None = None,
        looked_up: Floats | None = None,
    ) -> Floats: ...
    def run_to_tokens(
        self,
        inputs: ModelInputs,
        memory: Memory,
        check_signals: bool,
        handover: Floats | None = None,
        looked_up: Floats | None = None,
    ) -> tuple[bytes, bytes, bytes]: ...
    def attention_received(self) -> AttentionScores: ...
    def profile(self) -> Profile: ...
