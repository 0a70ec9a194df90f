"""How a model declares its weights. A declaration holds no values: each back end stores those its own way."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Weights are quantised in groups of this many inputs.
GROUP_SIZE = 32

# What a weight is for:
#   layer       a projection in a layer, or any vector
#   vocabulary  the embedding of tokens, or the head
#   positions   an embedding of positions
#   token_types an embedding that tells the two texts of a pair apart
#   distances   attention's biases for the distances between tokens
#   pooler      a small matrix that a pooled row goes through
#   router      a small matrix whose outputs steer, such as by choosing experts
#   taps        the kernel of a convolution
#   patches     the projection of an image's patches
#   bound       one number at which values are clamped, which may be infinite
#   mapped      an embedding that is too large to load, whose rows are read from the file
Role = Literal[
    "layer",
    "vocabulary",
    "positions",
    "token_types",
    "distances",
    "pooler",
    "router",
    "taps",
    "patches",
    "bound",
    "mapped",
]
# A tied embedding is one matrix that is used in both ways.
MatrixUse = Literal["product", "lookup"]
TableIndex = Literal["id", "position", "token_type"]
_INDICES: dict[Role, TableIndex] = {"positions": "position", "token_types": "token_type"}


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor, which fills the next rows of a weight."""

    name: str
    # Its rows, as the sizes of the projections that it holds: Q, K and V may come as one tensor.
    sections: tuple[int, ...]
    transposed: bool = False
    # The rows of its two sections alternate.
    interleaved: bool = False
    # In a stack of experts: the one that it is for, or None if its first axis runs over them all.
    expert: int | None = None
    # The run of each section that a rank keeps, if not all.
    share: tuple[range, ...] | None = None
    # Its shape in the checkpoint, if that has other axes for the same values in the same order.
    stored_shape: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def kept(self) -> tuple[range, ...]:
        """The rows of each section that this rank keeps, numbered as in the checkpoint."""
        if self.share:
            return self.share
        bounds = accumulate(self.sections, initial=0)
        return tuple(range(start, stop) for start, stop in pairwise(bounds))

    @property
    def rows(self) -> int:
        """How many rows this rank keeps."""
        return sum(map(len, self.share)) if self.share else sum(self.sections)


@dataclass(frozen=True)
class Split:
    """The axis along which ranks share a weight: in whole KV-head groups, if their number is given."""

    axis: Literal["outputs", "inputs"]
    kv_heads: int | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix of `inputs` columns or, if that is None, a vector. A stack has one for each expert, row after row."""

    sources: tuple[Source, ...]
    inputs: int | None = None
    split: Split | None = None
    # The first half of the rows is a gate for the second.
    gated: bool = False
    role: Role = "layer"
    num_experts: int = 0
    # The columns of the checkpoint's tensors that lie before and after those that a rank keeps.
    skipped_inputs: tuple[int, int] = (0, 0)

    @property
    def is_layer_matrix(self) -> bool:
        return self.inputs is not None and self.role == "layer"

    @property
    def is_vocabulary(self) -> bool:
        return self.role == "vocabulary"

    @property
    def is_quantisable(self) -> bool:
        """The others stay in float32: they are small, and a router's rounding would change which experts run."""
        return self.inputs is not None and self.role in ("layer", "vocabulary")

    @property
    def is_mapped(self) -> bool:
        """It stays in its file, and no back end stores it."""
        return self.role == "mapped"

    @property
    def indexed_by(self) -> TableIndex:
        """Of an embedding: what chooses a token's row."""
        return _INDICES.get(self.role, "id")

    @property
    def has_whole_groups(self) -> bool:
        """This rank's columns start and end between the groups in which a checkpoint may be quantised."""
        return all(count % GROUP_SIZE == 0 for count in self.skipped_inputs)

    @cached_property
    def rows(self) -> int:
        """In a stack, those of one expert."""
        return sum(source.rows for source in self.sources if source.expert in (None, 0))

    @property
    def outputs(self) -> int:
        return self.rows // (2 if self.gated else 1)

    @property
    def total_rows(self) -> int:
        return self.rows * (self.num_experts or 1)

    @property
    def num_values(self) -> int:
        return self.total_rows * (self.inputs or 1)

    @property
    def id_range(self) -> tuple[int, int]:
        """Of a table: the first id that this rank has a row for, and how many ids there are on all ranks."""
        (source,) = self.sources
        return source.kept[0].start, sum(source.sections)

    def is_stacked_in(self, source: Source) -> bool:
        """Whether this one tensor holds all the experts."""
        return self.num_experts > 0 and source.expert is None

    def shape_of(self, source: Source) -> tuple[int, ...]:
        """The shape of the whole tensor in the checkpoint, whatever a rank keeps of it."""
        if source.stored_shape is not None:
            return source.stored_shape
        shape: tuple[int, ...] = (sum(source.sections),)
        if self.inputs:
            shape += (self.inputs + sum(self.skipped_inputs),)
        if self.role == "taps":
            channels, taps = shape
            return channels, 1, taps
        if source.transposed:
            shape = shape[::-1]
        return (self.num_experts, *shape) if self.is_stacked_in(source) else shape


class WeightUpdate(NamedTuple):
    """What an adapter adds to some rows of a rank's weight: `expanding @ reducing`. A back end keeps the two apart."""

    weight: Weight
    use: MatrixUse
    # The rows lie within one source and one expert. A lookup has the table's rows as inputs, and all its columns.
    first_row: int
    # As [rank, input] and [output, rank].
    reducing: NDArray[np.float32]
    expanding: NDArray[np.float32]
