import enum
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from treadle.ops import Floats, ModelInputs, Tally

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4
    q5 = 5
    q4k = 6
    q5k = 7
    q6k = 8
    mxfp4 = 9

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    clamped_swiglu = 3

def supported_isas() -> list[str]: ...

class Device:
    def __init__(self, isa: str, num_threads: int) -> None: ...
    def bytes_read_per_second(self) -> float: ...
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

class Cache:
    def __init__(self, format: Format, num_slots: int, heads: int, head_size: int, window: int = 0) -> None: ...
    @staticmethod
    def bytes_per_slot(format: Format, heads: int, head_size: int) -> int: ...
    def copy(self, from_slot: int, to_slot: int, count: int) -> None: ...

class Profile:
    @property
    def seconds(self) -> dict[str, float]: ...
    @property
    def fewest_items(self) -> dict[str, int]: ...

class Projection:
    def __init__(self, matrix: Matrix, bias: Vector | None) -> None: ...

class AttentionWeights:
    def __init__(
        self,
        query_norm: Vector | None,
        key_norm: Vector | None,
        sinks: Vector | None,
        norm_epsilon: float,
        norm_offset: float,
    ) -> None: ...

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
        output: int,
    ) -> None: ...
    def all_reduce(self, input: int, output: int) -> None: ...
    def gather(self, input: int, output: int | None) -> None: ...
    def hand_over(self, part: int, buffer: int, outwards: bool) -> None: ...
    def take_rows(self, input: int, output: int) -> None: ...
    def sample(self, logits: int) -> None: ...
    def run_to_logits(
        self,
        inputs: ModelInputs,
        caches: Sequence[Cache],
        block_size: int,
        check_signals: bool,
        handover: Floats | None = None,
    ) -> Floats: ...
    def run_to_tokens(
        self,
        inputs: ModelInputs,
        caches: Sequence[Cache],
        block_size: int,
        check_signals: bool,
        handover: Floats | None = None,
    ) -> tuple[bytes, bytes, bytes]: ...
    def attention_received(self) -> Tally: ...
    def profile(self) -> Profile: ...
