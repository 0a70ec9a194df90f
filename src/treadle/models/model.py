"""What a family builds: an embedding, layers and a head."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, reduce
from typing import Protocol, TypeVar, cast

from treadle.models.pooler import Pooler
from treadle.models.predictor import Predictor
from treadle.ops import AttentionSpec, ConvolutionSpec, DeltaSpec, Linear, Norm, Ops, Rope, Rows, ShiftSpec, StateSpec
from treadle.weights import Weight

Part = TypeVar("Part")


class Layer(Protocol):
    """One layer of a model: a frozen dataclass that holds its weights.

    It returns its output and the residual apart, since the next norm adds the two in the same pass.
    """

    def __call__(self, ops: Ops[Rows], rows: Rows, residual: Rows | None) -> tuple[Rows, Rows]: ...


@dataclass(frozen=True)
class Model:
    """A description of a model's weights and layers. It holds no values."""

    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    # A tied head is the embedding itself, and so is that of an encoder, which never runs one.
    head: Weight
    max_positions: int
    # Other names for the tensors, as (usual prefix, the prefix that some checkpoints have in its place).
    other_prefixes: tuple[tuple[str, str], ...] = ()
    position_embedding: Weight | None = None
    embedding_scale: float = 1.0
    # Logits become cap * tanh(logit / cap).
    logit_cap: float | None = None
    # It makes drafts, and has no part in the logits. A model that has one runs as a single stage.
    predictor: Predictor | None = None
    # It takes the place of the head, which is then not loaded.
    pooler: Pooler | None = None
    # Other ends of the tensors' names, in the same form as the prefixes.
    other_suffixes: tuple[tuple[str, str], ...] = ()
    token_type_embedding: Weight | None = None
    # As in RoBERTa, a token with this id has it as its position too, and the others count on from there.
    padding_id: int | None = None
    is_encoder: bool = False

    @property
    def width(self) -> int:
        return self.embedding.inputs or 0

    @property
    def vocab_size(self) -> int:
        _, num_ids = self.head.id_range
        return num_ids


@dataclass(frozen=True)
class Stage:
    """A pipeline stage: a range of a model's layers, as a `Network`.

    The first stage also has the embeddings, and the last has the head.
    """

    model: Model
    indices: range

    @property
    def is_first(self) -> bool:
        return self.indices.start == 0

    @property
    def is_last(self) -> bool:
        return self.indices.stop == len(self.model.layers)

    @cached_property
    def weights(self) -> list[Weight]:
        model = self.model
        opening = (model.embedding, model.position_embedding, model.token_type_embedding) if self.is_first else ()
        closing = (model.final_norm, model.pooler or model.head) if self.is_last else ()
        return list(dict.fromkeys(find_all(Weight, (opening, self._layers, closing, model.predictor))))

    @cached_property
    def attention_specs(self) -> list[AttentionSpec]:
        """One for each KV cache, so a layer that reads another's cache adds none."""
        return [spec for spec in self._all_attention_specs if spec.is_cached]

    @property
    def has_cache(self) -> bool:
        return bool(self.attention_specs or self.state_specs)

    @property
    def ropes(self) -> list[Rope | None]:
        return list(dict.fromkeys(spec.rope for spec in self._all_attention_specs))

    @cached_property
    def sees_whole_images(self) -> bool:
        return any(spec.sees_whole_images for spec in self._all_attention_specs)

    @cached_property
    def has_rope_axes(self) -> bool:
        return any(rope.axes for rope in self.ropes if rope)

    @cached_property
    def _all_attention_specs(self) -> list[AttentionSpec]:
        specs = find_all(AttentionSpec, (self._layers, self.model.predictor))
        return list(dict.fromkeys(spec.kv_source or spec for spec in specs))

    @cached_property
    def state_specs(self) -> list[StateSpec]:
        layers = self._layers
        return [
            *find_all(ConvolutionSpec, layers),
            *find_all(DeltaSpec, layers),
            *find_all(ShiftSpec, self.model.predictor),
        ]

    @property
    def guesser(self) -> "Guesser | None":
        return Guesser(self, self.model.predictor) if self.model.predictor else None

    @cached_property
    def without_predictor(self) -> "Stage":
        """All that an answer depends on."""
        return Stage(replace(self.model, predictor=None), self.indices)

    @cached_property
    def window(self) -> int | None:
        """The size of the sliding window, if any layer has one."""
        return next((spec.window for spec in self.attention_specs if spec.window), None)

    @property
    def _layers(self) -> tuple[Layer, ...]:
        return self.model.layers[self.indices.start : self.indices.stop]

    def embed(self, ops: Ops[Rows]) -> Rows:
        return ops.place_images(ops.all_reduce(ops.embed(self.model.embedding, self.model.embedding_scale)))

    def run_body(self, ops: Ops[Rows]) -> Rows | None:
        model = self.model
        if self.is_first:
            rows = self.embed(ops)
            tables = (model.position_embedding, model.token_type_embedding)
            additions = [ops.embed(table) for table in tables if table]
            residual = reduce(ops.add, additions) if additions else None
        else:
            rows, residual = ops.receive(model.width)
        for layer in self._layers:
            rows, residual = layer(ops, rows, residual)
        if self.is_last:
            rows, _ = ops.add_norm(rows, residual, model.final_norm)
            if model.predictor:
                model.predictor.follow(ops, self.embed(ops), rows)
            return rows
        ops.send(rows, cast(Rows, residual))
        return None

    def run_head(self, ops: Ops[Rows], rows: Rows) -> None:
        if self.model.pooler:
            ops.sample(self.model.pooler(ops, rows))
            return
        head = Linear(self.model.head)
        cap = self.model.logit_cap
        rows = ops.take_rows(rows)
        if cap:
            squashed = ops.linear(ops.scale(rows, 1 / cap), head, "tanh")
            own_logits = ops.scale(squashed, cap)
        else:
            own_logits = ops.linear(rows, head)
        logits = ops.gather(own_logits, head.weight)
        if logits is not None:
            ops.sample(logits)


@dataclass(frozen=True)
class Guesser:
    """A stage's predictor between that stage's embedding and head, as a `Network`."""

    stage: Stage
    predictor: Predictor
    guesser: None = None

    @property
    def weights(self) -> list[Weight]:
        model = self.stage.model
        return list(dict.fromkeys(find_all(Weight, (model.embedding, self.predictor, model.head))))

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [self.predictor.attention.spec]

    @property
    def ropes(self) -> list[Rope | None]:
        return [self.predictor.attention.spec.rope]

    @property
    def state_specs(self) -> list[StateSpec]:
        return [self.predictor.latest]

    def run_body(self, ops: Ops[Rows]) -> Rows:
        return self.predictor.guess(ops, self.stage.embed(ops))

    def run_head(self, ops: Ops[Rows], rows: Rows) -> None:
        self.stage.run_head(ops, rows)


def find_all(kind: type[Part], node: object) -> Iterator[Part]:
    """Every instance of `kind` in a tree of tuples and dataclasses, in the order of their fields."""
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for child in node:
            yield from find_all(kind, child)
    # A weight holds only its sources, of which a stack of experts has hundreds.
    elif is_dataclass(node) and not isinstance(node, Weight):
        for declared in fields(node):
            yield from find_all(kind, getattr(node, declared.name))
