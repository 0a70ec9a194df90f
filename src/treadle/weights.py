"""How a model declares its weights. A declaration holds no values: each back end stores those its own way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from treadle.config import WeightFormat

# The later ones come only from checkpoints that are quantised already.
MatrixFormat = Literal[WeightFormat, "q5", "q4k", "q5k", "q6k", "mxfp4"]
DENSE_FORMATS = ("f32", "f16", "bf16")
FOUR_BIT_FORMATS = ("q4", "q4k", "mxfp4")
# Weights are quantised in groups of this many inputs.
GROUP_SIZE = 32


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

    @property
    def kept(self) -> tuple[range, ...]:
        return self.share or tuple(range(*ends) for ends in pairwise(accumulate(self.sections, initial=0)))

    @property
    def rows(self) -> int:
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
    # A router is any small matrix that steers. A mapped table is never loaded: its rows are read from the file.
    role: Literal["layer", "vocabulary", "positions", "router", "taps", "mapped"] = "layer"
    num_experts: int = 0
    # The columns of the checkpoint's tensors that lie before and after those that a rank keeps.
    skipped_inputs: tuple[int, int] = (0, 0)

    @cached_property
    def rows(self) -> int:
        """Of one expert, in a stack."""
        return sum(source.rows for source in self.sources if not source.expert)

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
        return self.num_experts > 0 and source.expert is None

    def shape_of(self, source: Source) -> tuple[int, ...]:
        """In the checkpoint, whatever a rank keeps of it."""
        shape = (sum(source.sections), *([self.inputs + sum(self.skipped_inputs)] if self.inputs else []))
        if self.role == "taps":
            return shape[0], 1, shape[1]
        return (self.num_experts,) * self.is_stacked_in(source) + (shape[::-1] if source.transposed else shape)


@dataclass(frozen=True)
class Formats:
    """The format in which each matrix is kept."""

    default: WeightFormat
    # By tensor name, those that the checkpoint decides.
    stored: Mapping[str, MatrixFormat] = field(default_factory=dict)

    def of(self, weight: Weight, source: Source) -> MatrixFormat:
        # These are small, and a router's rounding would change which experts run.
        if weight.inputs is None or weight.role not in ("layer", "vocabulary"):
            return "f32"
        # The head and the embeddings lose too much at the precision that suits the layers.
        default = "q8" if weight.role == "vocabulary" and self.default == "q4" else self.default
        stored = self.stored.get(source.name, default)
        if stored not in DENSE_FORMATS and any(count % GROUP_SIZE for count in weight.skipped_inputs):
            return stored if stored == default else "q8"
        return stored
