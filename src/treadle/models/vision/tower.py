"""What a family that sees builds: an embedding of patches, layers, and a connector to the text model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Protocol

from treadle.errors import CheckpointError
from treadle.models.layers import MAX_HEAD_SIZE, Sublayer, vector
from treadle.models.model import Layer, find_all
from treadle.models.rope import read_rope, rope_parameters
from treadle.models.settings import refuse_unread_vision_settings
from treadle.ops import AttentionSpec, Floats, Ints, Linear, Norm, Ops, Rope, Rows, StateSpec
from treadle.weights import Source, Weight

NUM_CHANNELS = 3
# The axes of a tower's ropes.
ROW = 0
COLUMN = 1


@dataclass(frozen=True)
class Patching:
    """How a tile is cut into the rows of a step. The patches of one token are neighbouring rows."""

    # In pixels.
    patch_side: int
    # A token is made of a square of patches, with so many on a side.
    merge_side: int
    # A patch's values are [row, column, channel]. Otherwise they are [channel, frame, row, column].
    channels_last: bool = False
    # A model that also takes videos is given a still image so many times.
    num_frames: int = 1
    # The most patches on a side of a tile, if the table of positions has no rows for more.
    max_side: int | None = None

    @property
    def token_side(self) -> int:
        return self.patch_side * self.merge_side

    @property
    def patches_per_token(self) -> int:
        return self.merge_side**2

    @property
    def values_per_patch(self) -> int:
        return NUM_CHANNELS * self.num_frames * self.patch_side**2


class PositionTable(Protocol):
    """A learnt embedding of where a patch lies. It is a frozen dataclass."""

    @property
    def table(self) -> Weight: ...

    def terms(self, rows: Ints, columns: Ints, num_rows: int, num_columns: int) -> tuple[Ints, Floats]:
        """For the patches at these places of a grid: rows of the table, and their weights, both as [patch, term]."""


@dataclass(frozen=True)
class Tower:
    """A `Network` whose step is one tile."""

    patching: Patching
    # Makes the first layer's input from the patches' values.
    embedding: Sublayer
    positions: PositionTable
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    # Makes each token's vector. It begins with `pool_rows` or `join_rows`.
    connector: Sublayer
    # As in `Model`.
    other_prefixes: tuple[tuple[str, str], ...] = ()
    guesser: None = None

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(find_all(Weight, self)))

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return []

    @property
    def state_specs(self) -> list[StateSpec]:
        return []

    @property
    def ropes(self) -> list[Rope | None]:
        return list(dict.fromkeys(spec.rope for spec in find_all(AttentionSpec, self.layers)))

    def run_body(self, ops: Ops[Rows]) -> Rows:
        rows = self.embedding(ops, ops.take_vectors(self.patching.values_per_patch))
        residual = ops.blend(self.positions.table)
        for layer in self.layers:
            rows, residual = layer(ops, rows, residual)
        if self.final_norm is None:
            return ops.add(rows, residual)
        rows, _ = ops.add_norm(rows, residual, self.final_norm)
        return rows

    def run_head(self, ops: Ops[Rows], rows: Rows) -> None:
        ops.sample(self.connector(ops, rows))


@dataclass(frozen=True)
class PatchProjection:
    """The usual embedding of patches: one product, which a checkpoint stores as a convolution."""

    projection: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        return ops.linear(rows, self.projection)


def patch_convolution(module: str, width: int, kernel_shape: tuple[int, ...]) -> PatchProjection:
    source = Source(f"{module}.weight", (width,), stored_shape=(width, *kernel_shape))
    weight = Weight((source,), prod(kernel_shape), role="patches")
    return PatchProjection(Linear(weight, vector(f"{module}.bias", width)))


def position_table(name: str, num_rows: int, width: int, stored_shape: tuple[int, ...] | None = None) -> Weight:
    return Weight((Source(name, (num_rows,), stored_shape=stored_shape),), width, role="positions")


def tile_attention(heads: int, width: int, **spec_fields: Any) -> AttentionSpec:
    """Every patch sees the whole tile. `width` is that of all heads, and keywords are fields of `AttentionSpec`."""
    head_size, rest = divmod(width, heads)
    if rest or head_size > MAX_HEAD_SIZE or heads % spec_fields.get("kv_heads", heads):
        raise CheckpointError(f"the vision encoder cannot run {heads} attention heads in a width of {width}")
    spec = AttentionSpec(heads, heads, head_size, head_size**-0.5, is_cached=False, is_bidirectional=True)
    return replace(spec, **spec_fields)


def axial_rope(vision_config: Mapping[str, Any], head_size: int, usual_theta: float, axes: tuple[int, int]) -> Rope:
    """Half of a head's pairs turn by the first of these axes, and half by the second, at the same frequencies."""
    if head_size % 4 or head_size > MAX_HEAD_SIZE:
        raise CheckpointError(f"the vision encoder's rope cannot turn heads of size {head_size}")
    theta = rope_parameters(vision_config).get("rope_theta") or usual_theta
    frequencies = read_rope({"rope_theta": theta}, head_size // 2).frequencies
    return Rope(frequencies * 2, axes=tuple(axis for axis in axes for _ in frequencies))


def vision_config_of(hf_config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = hf_config.get("vision_config")
    if not isinstance(inner, Mapping):
        raise CheckpointError("the model's configuration has no vision_config")
    refuse_unread_vision_settings(inner)
    return inner
