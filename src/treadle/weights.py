"""How a model declares its weights. A declaration holds no values: each back end stores those its own way."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from treadle.config import WeightFormat

# NumPy has no bfloat16, and the package that adds one takes over half a second to import.
BFLOAT16 = np.dtype([("bfloat16_bits", np.uint16)])


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor, which fills the next rows of a weight."""

    name: str
    # Its rows, as the sizes of the projections that it holds: Q, K and V may come as one tensor.
    sections: tuple[int, ...]
    transposed: bool = False
    # The runs of rows that a rank keeps, if not all.
    share: tuple[range, ...] | None = None

    @property
    def kept(self) -> tuple[range, ...]:
        return self.share or (range(sum(self.sections)),)

    @property
    def rows(self) -> int:
        return sum(map(len, self.kept))


@dataclass(frozen=True)
class Split:
    """The axis along which ranks share a weight: in whole KV-head groups, if their number is given."""

    axis: Literal["outputs", "inputs"]
    kv_heads: int | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix of `inputs` columns or, if that is None, a vector."""

    sources: tuple[Source, ...]
    inputs: int | None = None
    split: Split | None = None
    # The first half of the rows is a gate for the second.
    gated: bool = False
    role: Literal["layer", "vocabulary", "positions"] = "layer"
    # The columns of the checkpoint's tensors that lie before and after those that a rank keeps.
    skipped_inputs: tuple[int, int] = (0, 0)

    @property
    def outputs(self) -> int:
        return sum(source.rows for source in self.sources) // (2 if self.gated else 1)

    @property
    def num_values(self) -> int:
        return sum(source.rows for source in self.sources) * (self.inputs or 1)

    @property
    def id_range(self) -> tuple[int, int]:
        """Of a table: the first id that this rank has a row for, and how many ids there are on all ranks."""
        (source,) = self.sources
        return source.kept[0].start, sum(source.sections)

    def shape_of(self, source: Source) -> tuple[int, ...]:
        """In the checkpoint, whatever a rank keeps of it."""
        if self.inputs is None:
            return (sum(source.sections),)
        shape = sum(source.sections), self.inputs + sum(self.skipped_inputs)
        return shape[::-1] if source.transposed else shape

    def format_in(self, model_format: WeightFormat) -> WeightFormat:
        """The head and the embeddings lose too much at the precision that suits the layers."""
        if self.inputs is None or self.role == "positions":
            return "f32"
        return "q8" if self.role == "vocabulary" and model_format == "q4" else model_format
