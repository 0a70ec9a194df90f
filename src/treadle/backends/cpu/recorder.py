"""Runs a model once on symbolic rows, and turns the calls that it makes into a native plan."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any

from treadle.backends.cpu import _native
from treadle.backends.cpu.weights import PackedWeights
from treadle.ops import Activation, AttentionSpec, Experts, Linear, Norm, Rope
from treadle.weights import Weight


@dataclass(frozen=True, eq=False)
class Symbol:
    """Stands for the rows that a call will produce."""

    width: int


class Recorder:
    """Implements `Ops` by listing calls. It assigns buffers, and never rewrites."""

    def __init__(
        self, plan: _native.Plan, weights: PackedWeights, caches: Sequence[AttentionSpec], rank: int | None
    ) -> None:
        """`rank` is None if there are no other ranks to meet."""
        self._plan, self._rank = plan, rank
        # The width of the rows that come from a previous stage, and of those that go to a next.
        self.received_width = self.sent_width = 0
        self.samples = False
        self._weights = weights
        self._caches = {spec: index for index, spec in enumerate(caches)}
        self._rotations: dict[Rope, Symbol] = {}
        self._calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        # The head runs once for each slice of the logit rows, so what it takes from the body must last.
        self._read_by_head: set[Symbol] = set()

    def embed(self, table: Weight, scale: float = 1.0) -> Symbol:
        operands = self._weights.matrices[table][0], table.role == "positions", *table.id_range, scale
        return self._call(self._plan.embed, *operands, width=table.inputs)

    def add_norm(self, rows: Symbol, residual: Symbol | None, norm: Norm) -> tuple[Symbol, Symbol]:
        outputs = Symbol(rows.width), Symbol(rows.width)
        vectors = self._vector(norm.weight), self._vector(norm.bias)
        self._calls.append(
            (self._plan.add_norm, (rows, residual, *vectors, norm.epsilon, norm.offset, norm.centered, *outputs))
        )
        return outputs

    def linear(self, rows: Symbol, linear: Linear, activation: Activation = "none") -> Symbol:
        operands = self._weights.matrices[linear.weight], self._vector(linear.bias), _native.Activation[activation]
        return self._call(self._plan.linear, rows, *operands, width=linear.weight.outputs)

    def gated_linear(self, rows: Symbol, linear: Linear, activation: Activation) -> Symbol:
        # A packed matrix knows that it is gated.
        return self.linear(rows, linear, activation)

    def attention(self, qkv: Symbol, spec: AttentionSpec) -> Symbol:
        operands = (
            self._rotation(spec.rope) if spec.rope else None,
            self._caches[spec],
            spec.heads,
            spec.scale,
            self._attention_weights(spec),
        )
        return self._call(self._plan.attention, qkv, *operands, width=spec.heads * spec.head_size)

    def experts(self, rows: Symbol, experts: Experts) -> Symbol:
        logits, activation = self.linear(rows, experts.router), _native.Activation[experts.activation]
        operands = self._projections(experts.up), self._projections(experts.down), activation
        return self._call(
            self._plan.experts, rows, logits, *operands, experts.top_k, experts.normalise, width=rows.width
        )

    def all_reduce(self, rows: Symbol) -> Symbol:
        return rows if self._rank is None else self._call(self._plan.all_reduce, rows, width=rows.width)

    def gather(self, logits: Symbol, head: Weight) -> Symbol | None:
        if self._rank is None:
            return logits
        joined = Symbol(head.id_range[1]) if self._rank == 0 else None
        self._calls.append((self._plan.gather, (logits, joined)))
        return joined

    def receive(self, width: int) -> tuple[Symbol, Symbol]:
        self.received_width, parts = width, (Symbol(width), Symbol(width))
        self._calls += [(self._plan.hand_over, (index, part, False)) for index, part in enumerate(parts)]
        return parts

    def send(self, rows: Symbol, residual: Symbol) -> None:
        self.sent_width = rows.width
        self._calls += [(self._plan.hand_over, (index, part, True)) for index, part in enumerate((rows, residual))]

    def take_rows(self, rows: Symbol) -> Symbol:
        self._read_by_head.add(rows)
        return self._call(self._plan.take_rows, rows, width=rows.width)

    def sample(self, logits: Symbol) -> None:
        self.samples = True
        self._calls.append((self._plan.sample, (logits,)))

    def finish(self) -> None:
        """Gives each symbol a buffer, reusing those of symbols that no later call reads."""
        symbols = [[each for each in arguments if isinstance(each, Symbol)] for _, arguments in self._calls]
        last_use = {symbol: index for index, used in enumerate(symbols) for symbol in used}
        buffers: dict[Symbol, int] = {}
        spare: defaultdict[int, list[int]] = defaultdict(list)
        for index, (record, arguments) in enumerate(self._calls):
            for symbol in symbols[index]:
                if symbol not in buffers:
                    free = spare[symbol.width]
                    buffers[symbol] = free.pop() if free else self._plan.add_buffer(symbol.width)
            record(*(buffers[each] if isinstance(each, Symbol) else each for each in arguments))
            for symbol in dict.fromkeys(symbols[index]):
                if last_use[symbol] == index and symbol not in self._read_by_head:
                    spare[symbol.width].append(buffers[symbol])

    def _call(self, record: Callable[..., None], *arguments: Any, width: int | None) -> Symbol:
        output = Symbol(width or 1)
        self._calls.append((record, (*arguments, output)))
        return output

    def _vector(self, weight: Weight | None) -> _native.Vector | None:
        return self._weights.vectors[weight][0] if weight else None

    def _projections(self, stack: Linear) -> list[_native.Projection]:
        biases = self._weights.vectors[stack.bias] if stack.bias else ()
        return list(starmap(_native.Projection, zip_longest(self._weights.matrices[stack.weight], biases)))

    def _attention_weights(self, spec: AttentionSpec) -> _native.AttentionWeights:
        if not spec.head_norms:
            return _native.AttentionWeights(None, None, self._vector(spec.sinks), 0, 0)
        query, key = spec.head_norms
        vectors = self._vector(query.weight), self._vector(key.weight), self._vector(spec.sinks)
        return _native.AttentionWeights(*vectors, query.epsilon, query.offset)

    def _rotation(self, rope: Rope) -> Symbol:
        if rope not in self._rotations:
            width = 2 * len(rope.frequencies)
            self._rotations[rope] = self._call(self._plan.rotation, rope.frequencies, rope.magnitude, width=width)
        return self._rotations[rope]
