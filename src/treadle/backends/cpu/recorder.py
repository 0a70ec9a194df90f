"""Runs a model once on symbolic rows, and turns the calls that it makes into a native plan."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, cast

from treadle.backends.cpu import _native
from treadle.backends.cpu.states import delta_shape
from treadle.backends.cpu.weights import PackedWeights
from treadle.ops import (
    Activation,
    AttentionSpec,
    ConvolutionSpec,
    DeltaSpec,
    Experts,
    Linear,
    Network,
    Norm,
    PoolingMode,
    Result,
    Rope,
    ShiftSpec,
)
from treadle.weights import Weight

# The plan's methods whose result for a row depends on neither the other rows nor that row's place in the batch.
_ROW_BY_ROW = {"add_norm", "linear", "experts", "all_reduce", "add", "multiply_rows", "scale", "take_columns"}


@dataclass(frozen=True, eq=False)
class Symbol:
    """Stands for the rows that a call will produce."""

    width: int


class _Call(NamedTuple):
    """A call to a method of the plan, which waits until the symbols among its arguments have buffers."""

    method: Callable[..., None]
    arguments: tuple[Any, ...]
    # Outputs that may overwrite an input if nothing reads it later, which spares the cache a buffer.
    in_place_of: dict[Symbol, Symbol]

    @property
    def symbols(self) -> list[Symbol]:
        """Each only once, in the order of the arguments."""
        return list(dict.fromkeys(each for each in self.arguments if isinstance(each, Symbol)))


class Recorder:
    """Implements `Ops` by listing calls. `finish` writes them to the plan as they are, and in their order."""

    def __init__(self, plan: _native.Plan, weights: PackedWeights, network: Network, rank: int | None) -> None:
        """`rank` is None if the model is not split among tensor-parallel ranks."""
        self._plan = plan
        self._rank = rank
        # The width of the rows that come from a previous stage, and of those that go to a next.
        self.received_width = 0
        self.sent_width = 0
        self.samples = False
        self._weights = weights
        self._cache_indices = {spec: index for index, spec in enumerate(network.attention_specs)}
        self._state_indices = {spec: index for index, spec in enumerate(network.state_specs)}
        self._computed: dict[Callable[..., Any], Any] = {}
        self._rotations: dict[Rope, Symbol] = {}
        self._calls: list[_Call] = []
        # The head runs once for each slice of the logit rows, so what it takes from the body must last.
        self._read_by_head: set[Symbol] = set()

    def embed(self, table: Weight, scale: float = 1.0) -> Symbol:
        if table.is_mapped:
            looked_up = self._call(self._plan.take_looked_up, width=table.inputs)
            return looked_up if scale == 1 else self.scale(looked_up, scale)
        matrix = self._matrix(table)
        index = _native.TableIndex[table.indexed_by]
        first_id, num_ids = table.id_range
        return self._call(self._plan.embed, matrix, index, first_id, num_ids, scale, width=table.inputs)

    def place_images(self, rows: Symbol, scale: float = 1.0) -> Symbol:
        placed = Symbol(rows.width)
        self._calls.append(_Call(self._plan.place_vectors, (rows, scale, placed), {placed: rows}))
        return placed

    def take_vectors(self, width: int) -> Symbol:
        return self._call(self._plan.place_vectors, None, 1.0, width=width)

    def blend(self, table: Weight) -> Symbol:
        return self._call(self._plan.blend, self._matrix(table), width=table.inputs)

    def normalise(self, rows: Symbol, epsilon: float) -> Symbol:
        normed = Symbol(rows.width)
        # A weight of zeros, with an offset of 1.
        zeros = _native.Vector(rows.width, False)
        self._add_call(self._plan.add_norm, rows, None, zeros, None, epsilon, 1.0, False, normed, Symbol(rows.width))
        return normed

    def add_norm(self, rows: Symbol, residual: Symbol | None, norm: Norm) -> tuple[Symbol, Symbol]:
        normed = Symbol(rows.width)
        summed = Symbol(rows.width)
        weight = self._vector(norm.weight)
        bias = self._vector(norm.bias)
        arguments = rows, residual, weight, bias, norm.epsilon, norm.offset, norm.centered, normed, summed
        in_place_of = {summed: rows} if residual in (None, rows) else {summed: residual, normed: rows}
        self._calls.append(_Call(self._plan.add_norm, arguments, in_place_of))
        return normed, summed

    def linear(self, rows: Symbol, linear: Linear, activation: Activation = "none") -> Symbol:
        return self._call(
            self._plan.linear,
            rows,
            self._weights.matrices[linear.weight],
            self._vector(linear.bias),
            _native.Activation[activation],
            width=linear.weight.outputs,
        )

    def gated_linear(self, rows: Symbol, linear: Linear, activation: Activation) -> Symbol:
        # A packed matrix knows that it is gated.
        return self.linear(rows, linear, activation)

    def attention(self, qkv: Symbol, spec: AttentionSpec, only_caches: bool = False) -> Symbol:
        return self._call(
            self._plan.attention if spec.is_cached else self._plan.uncached_attention,
            qkv,
            self._rotation(spec.rope) if spec.rope else None,
            self._cache_indices[spec.kv_source or spec] if spec.is_cached else self._uncached(spec),
            spec.heads,
            spec.scale,
            self._attention_weights(spec),
            _attention_options(spec, only_caches),
            width=spec.heads * spec.head_size,
        )

    def cache_keys_and_values(self, qkv: Symbol, spec: AttentionSpec) -> None:
        self.attention(qkv, spec, only_caches=True)

    def shift(self, rows: Symbol, spec: ShiftSpec) -> Symbol:
        return self._call(self._plan.shift, rows, self._state_indices[spec], width=rows.width)

    def gated_convolution(self, rows: Symbol, spec: ConvolutionSpec) -> Symbol:
        taps = self._matrix(spec.taps)
        bias = self._vector(spec.bias)
        state = self._state_indices[spec]
        return self._call(self._plan.gated_convolution, rows, taps, bias, state, width=spec.taps.rows)

    def gated_delta(self, projected: Symbol, gates: Symbol, spec: DeltaSpec) -> Symbol:
        weights = _native.DeltaWeights(
            taps=self._matrix(spec.taps),
            log_rates=self._weights.vectors[spec.log_rates][0],
            step_bias=self._weights.vectors[spec.step_bias][0],
            norm=self._weights.vectors[spec.norm.weight][0],
            epsilon=spec.norm.epsilon,
        )
        state = self._state_indices[spec]
        width = spec.value_heads * spec.value_size
        return self._call(self._plan.gated_delta, projected, gates, delta_shape(spec), weights, state, width=width)

    def experts(self, rows: Symbol, experts: Experts, for_router: Symbol | None = None) -> Symbol:
        logits = self.linear(for_router or rows, experts.router)
        return self._call(
            self._plan.experts,
            rows,
            logits,
            self._projections(experts.up),
            self._projections(experts.down),
            _native.Activation[experts.activation],
            experts.top_k,
            experts.normalise,
            self._vector(experts.scales),
            width=rows.width,
        )

    def add(self, first: Symbol, second: Symbol) -> Symbol:
        return self._call(self._plan.add, first, second, width=first.width)

    def multiply(self, rows: Symbol, factors: Symbol) -> Symbol:
        return self._call(self._plan.multiply_rows, rows, factors, width=rows.width)

    def scale(self, rows: Symbol, factor: float | Weight) -> Symbol:
        if isinstance(factor, Weight):
            return self._call(self._plan.scale, rows, 1.0, self._vector(factor), width=rows.width)
        return self._call(self._plan.scale, rows, factor, None, width=rows.width)

    def activate(self, rows: Symbol, activation: Activation) -> Symbol:
        return self._call(self._plan.activate, rows, _native.Activation[activation], width=rows.width)

    def clamp(self, rows: Symbol, low: Weight, high: Weight) -> Symbol:
        return self._call(self._plan.clamp, rows, self._vector(low), self._vector(high), width=rows.width)

    def broadcast(self, vector: Weight) -> Symbol:
        return self._call(self._plan.broadcast, self._vector(vector), width=vector.outputs)

    def take_columns(self, rows: Symbol, columns: range) -> Symbol:
        return self._call(self._plan.take_columns, rows, columns.start, width=len(columns))

    def join_columns(self, first: Symbol, second: Symbol) -> Symbol:
        return self._call(self._plan.join_columns, first, second, width=first.width + second.width)

    def once(self, compute: Callable[[Any], Result]) -> Result:
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        return cast(Result, self._computed[compute])

    def all_reduce(self, rows: Symbol) -> Symbol:
        return rows if self._rank is None else self._call(self._plan.all_reduce, rows, width=rows.width)

    def gather(self, logits: Symbol, head: Weight) -> Symbol | None:
        if self._rank is None:
            return logits
        _, num_ids = head.id_range
        joined = Symbol(num_ids) if self._rank == 0 else None
        self._add_call(self._plan.gather, logits, joined)
        return joined

    def receive(self, width: int) -> tuple[Symbol, Symbol]:
        self.received_width = width
        rows = Symbol(width)
        residual = Symbol(width)
        self._hand_over(rows, residual, sending=False)
        return rows, residual

    def send(self, rows: Symbol, residual: Symbol) -> None:
        self.sent_width = rows.width
        self._hand_over(rows, residual, sending=True)

    def take_rows(self, rows: Symbol) -> Symbol:
        self._read_by_head.add(rows)
        return self._call(self._plan.take_rows, rows, width=rows.width)

    def pool_rows(self, rows: Symbol, mode: PoolingMode) -> Symbol:
        self._read_by_head.add(rows)
        return self._call(self._plan.pool_rows, rows, _native.PoolingMode[mode], width=rows.width)

    def join_rows(self, rows: Symbol, count: int) -> Symbol:
        self._read_by_head.add(rows)
        return self._call(self._plan.join_rows, rows, width=count * rows.width)

    def sample(self, logits: Symbol) -> None:
        self.samples = True
        self._add_call(self._plan.sample, logits)

    def finish(self) -> None:
        """Gives each symbol a buffer, reusing those of symbols that no later call reads."""
        last_use = {symbol: index for index, call in enumerate(self._calls) for symbol in call.symbols}
        buffers: dict[Symbol, int] = {}
        free_by_width: defaultdict[int, list[int]] = defaultdict(list)
        tail_start = self._find_tail()
        for index, call in enumerate(self._calls):
            if index == tail_start:
                self._plan.start_tail([buffer for symbol, buffer in buffers.items() if last_use[symbol] >= index])
            symbols = call.symbols
            ending = [each for each in symbols if last_use[each] == index and each not in self._read_by_head]
            for symbol in symbols:
                if (overwritten := call.in_place_of.get(symbol)) in ending:
                    ending.remove(overwritten)
                    buffers[symbol] = buffers[overwritten]
                elif symbol not in buffers:
                    free = free_by_width[symbol.width]
                    buffers[symbol] = free.pop() if free else self._plan.add_buffer(symbol.width)
            call.method(*(buffers[each] if isinstance(each, Symbol) else each for each in call.arguments))
            for symbol in ending:
                free_by_width[symbol.width].append(buffers[symbol])

    def _find_tail(self) -> int | None:
        """The index of the first of the calls before the head that treat each row alone, if there is a head.

        Only the logit rows need those calls, which spares a prompt most of its last layer.
        """
        names = [call.method.__name__ for call in self._calls]
        if "take_rows" not in names:
            return None
        start = names.index("take_rows")
        while start > 0 and names[start - 1] in _ROW_BY_ROW:
            start -= 1
        return start

    def _add_call(self, method: Callable[..., None], *arguments: Any) -> None:
        self._calls.append(_Call(method, arguments, {}))

    def _call(self, method: Callable[..., None], *arguments: Any, width: int | None) -> Symbol:
        """Lists a call whose last argument is its output, and returns that output."""
        output = Symbol(width or 1)
        self._add_call(method, *arguments, output)
        return output

    def _hand_over(self, rows: Symbol, residual: Symbol, sending: bool) -> None:
        for part, symbol in enumerate((rows, residual)):
            self._add_call(self._plan.hand_over, part, symbol, sending)

    def _matrix(self, weight: Weight) -> _native.Matrix:
        """Of a weight that has only one part."""
        (matrix,) = self._weights.matrices[weight]
        return matrix

    def _vector(self, weight: Weight | None) -> _native.Vector | None:
        return self._weights.vectors[weight][0] if weight else None

    def _projections(self, stack: Linear) -> list[_native.Projection]:
        """One for each expert."""
        matrices = self._weights.matrices[stack.weight]
        biases = self._weights.vectors[stack.bias] if stack.bias else []
        return [_native.Projection(matrix, bias) for matrix, bias in zip_longest(matrices, biases)]

    def _attention_weights(self, spec: AttentionSpec) -> _native.AttentionWeights:
        # A layer without keys of its own may have a norm for its queries alone.
        norms = (self._vector(norm.weight) for norm in spec.head_norms)
        query_norm = next(norms, None)
        key_norm = next(norms, None)
        return _native.AttentionWeights(query_norm, key_norm, self._vector(spec.sinks))

    def _uncached(self, spec: AttentionSpec) -> _native.UncachedAttention:
        bias = spec.distance_bias
        return _native.UncachedAttention(
            kv_heads=spec.kv_heads,
            window=spec.window or 0,
            is_bidirectional=spec.is_bidirectional,
            bias_table=self._matrix(bias.table) if bias else None,
            buckets=bias.buckets if bias else (),
        )

    def _rotation(self, rope: Rope) -> Symbol:
        if rope not in self._rotations:
            width = 2 * len(rope.frequencies)
            self._rotations[rope] = self._call(
                self._plan.rotation, rope.frequencies, rope.axes, rope.magnitude, width=width
            )
        return self._rotations[rope]


def _attention_options(spec: AttentionSpec, only_caches: bool) -> _native.AttentionOptions:
    # The norms of a layer's heads differ only in their weights.
    norm = spec.head_norms[0] if spec.head_norms else None
    query_scaling, period = spec.query_scaling
    return _native.AttentionOptions(
        norm_epsilon=norm.epsilon if norm else 0,
        norm_offset=norm.offset if norm else 0,
        value_norm=spec.value_norm,
        gated=spec.gated,
        query_scaling=query_scaling,
        query_scaling_period=period,
        hides_first=spec.hides_first,
        only_caches=only_caches,
        rope_parts=spec.rope.num_parts if spec.rope else 1,
        sees_whole_images=spec.sees_whole_images,
    )
