"""What runs a network. Each back end implements `Ops` for its models, and `Backend` for its rank."""

from collections.abc import Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from treadle.config import CacheFormat
from treadle.ops import Floats, ModelInputs, SampledTokens
from treadle.weights import Weight


class WeightStore(Protocol):
    num_bytes: int

    def write(self, weight: Weight, first_row: int, values: NDArray[Any]) -> None: ...

    def read(self, weight: Weight) -> Floats: ...


class Backend(Protocol):
    name: str

    @property
    def weights(self) -> WeightStore: ...

    def allocate_cache(self, kv_format: CacheFormat, num_blocks: int, block_size: int) -> None: ...

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        """As (source, target), in order."""

    def forward(self, inputs: ModelInputs) -> SampledTokens | Floats | None:
        """Only the rank that samples has a result."""

    def profile(self) -> dict[str, float]:
        """The seconds spent so far on each kind of work."""
