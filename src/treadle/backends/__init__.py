"""What runs a network. Each back end implements `Ops` for its models, and `Backend` for its rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from treadle.backends.mapped import MappedTable
from treadle.cache_layout import CacheKind
from treadle.config import CacheConfig
from treadle.ops import Bytes, Floats, ModelInputs, SampledTokens
from treadle.values import Values
from treadle.weights import Weight, WeightUpdate


class WeightStore(Protocol):
    """A back end's weights, which are written and read some rows at a time."""

    num_bytes: int

    def write(self, weight: Weight, first_row: int, values: Values) -> None: ...

    def read(self, weight: Weight, first_row: int, count: int) -> Floats: ...


class Backend(Protocol):
    """Holds the weights and the caches of one rank, and runs its steps."""

    name: str
    mapped: MappedTable | None

    @property
    def weights(self) -> WeightStore: ...

    def allocate_cache(self, config: CacheConfig) -> None: ...

    def copy_blocks(self, copies: Sequence[tuple[int, int]], windowed: bool) -> None:
        """Copies each (source, target) in order: in the layers with a window if `windowed`, else in the others."""

    def entry_bytes(self, kind: CacheKind) -> int:
        """Those of one block or state slot, in all this rank's layers of that kind."""

    def read_entries(self, kind: CacheKind, entries: Sequence[int]) -> Bytes:
        """A row for each block or slot, which only `write_entries` can make sense of."""

    def write_entries(self, kind: CacheKind, entries: Sequence[int], rows: Bytes) -> None: ...

    def set_adapter(self, slot: int, updates: Iterable[WeightUpdate] | None) -> None:
        """Replaces the adapter in one of the slots that `ModelInputs.adapter_slots` names. None empties the slot."""

    def forward(self, inputs: ModelInputs, pause: Callable[[], None] | None = None) -> SampledTokens | Floats | None:
        """Only the rank that samples has a result. `pause` is called now and then, and may wait or raise."""

    def close(self) -> None:
        """Frees the memory at once."""

    def profile(self) -> dict[str, float]:
        """The seconds spent so far on each kind of work."""

    def multiply_adds(self) -> dict[str, int]:
        """Those of the products so far, by the format of their weights. Empty if there is no profile."""
