"""What a family builds: an embedding, layers and a head."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import TypeVar

from treadle.models.layers import DecoderLayer
from treadle.ops import AttentionSpec, Linear, Norm, Ops, Rows
from treadle.weights import Weight

Part = TypeVar("Part")


@dataclass(frozen=True)
class Model:
    embedding: Weight
    layers: tuple[DecoderLayer, ...]
    final_norm: Norm
    # A tied head is the embedding itself.
    head: Weight
    max_positions: int
    # Checkpoints saved without their head leave this off the tensors' names.
    base_prefix: str
    position_embedding: Weight | None = None

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @cached_property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(_find(Weight, self)))

    @cached_property
    def attention_specs(self) -> list[AttentionSpec]:
        """One for each cache."""
        return list(dict.fromkeys(_find(AttentionSpec, self)))

    def forward(self, ops: Ops[Rows]) -> None:
        rows = ops.embed(self.embedding)
        residual = ops.embed(self.position_embedding) if self.position_embedding else None
        for layer in self.layers:
            rows, residual = layer(ops, rows, residual)
        rows, _ = ops.add_norm(rows, residual, self.final_norm)
        ops.sample(ops.linear(ops.take_rows(rows), Linear(self.head)))


def _find(kind: type[Part], node: object) -> Iterator[Part]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for child in node:
            yield from _find(kind, child)
    elif is_dataclass(node):
        for declared in fields(node):
            yield from _find(kind, getattr(node, declared.name))
