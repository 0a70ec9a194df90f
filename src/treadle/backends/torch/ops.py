"""`Ops` on tensors, run as they are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional

from treadle.backends.mapped import MappedTable
from treadle.backends.peers import Peers
from treadle.backends.torch.adapters import RowAdapters
from treadle.backends.torch.recurrent import Recurrence, RecurrentStep, delta_factors
from treadle.backends.torch.sampler import RowSampler
from treadle.backends.torch.step import Step
from treadle.backends.torch.uncached import attend_within, pool
from treadle.backends.torch.weights import TensorWeights
from treadle.ops import (
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
    Activation,
    AttentionSpec,
    ConvolutionSpec,
    DeltaSpec,
    Experts,
    Floats,
    Ints,
    Linear,
    Norm,
    PoolingMode,
    Result,
    Rope,
    SampledTokens,
    ShiftSpec,
    StateSpec,
)
from treadle.weights import Weight

Tensor = torch.Tensor

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda rows: rows,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "relu": functional.relu,
}
_IDS_BY_INDEX = {"id": "input_ids", "position": "position_ids", "token_type": "token_type_ids"}


def _gated(rows: Tensor, activation: Activation) -> Tensor:
    gate, up = rows.chunk(2, 1)
    if activation != "clamped_swiglu":
        return _ACTIVATIONS[activation](gate) * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(gate * SWIGLU_SLOPE) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


@dataclass
class TorchOps:
    """The operations of one step. Rows have the weights' type, except the residual, which is float32."""

    step: Step
    dtype: torch.dtype
    weights: TensorWeights
    frequencies: Mapping[Rope, Tensor]
    caches: Mapping[AttentionSpec | StateSpec, Tensor]
    remembered_drafts: dict[StateSpec, Tensor]
    attend: Callable[[Tensor, Tensor, AttentionSpec, Step, Tensor | None], Tensor]
    peers: Peers | None
    mapped: MappedTable | None
    pause: Callable[[], None] | None = None
    # Those of the rows at hand: the step's in the body, and the logit rows' in the head.
    adapters: RowAdapters | None = None
    # The logit rows that the head is to work on next, and what it gave for those before.
    head_rows: slice = field(default_factory=lambda: slice(0))
    results: list[SampledTokens | Floats] = field(default_factory=list)
    _rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _computed: dict[Callable[..., Any], Any] = field(default_factory=dict)

    def embed(self, table: Weight, scale: float = 1.0) -> Tensor:
        if table.is_mapped and self.mapped:
            rows = torch.from_numpy(self.mapped.rows(self.step.inputs.input_ids))
            return rows.to(self.step.tensors["input_ids"].device, self.dtype) * scale
        ids = self.step.tensors[_IDS_BY_INDEX[table.indexed_by]]
        first_id, _ = table.id_range
        wanted = ids - first_id
        # Another rank's id reads some row of this rank, which is then multiplied by zero.
        held = wanted.clamp(0, table.outputs - 1)
        factors = (held == wanted).float()[:, None] * scale
        rows = self.weights[table][held]
        if self.adapters:
            self.adapters.add_to_lookup(rows, held, table)
        return rows * factors.to(self.dtype)

    def place_images(self, rows: Tensor, scale: float = 1.0) -> Tensor:
        tensors = self.step.tensors
        if "vectors" not in tensors:
            return rows
        return rows.index_put((tensors["rows"],), (tensors["vectors"] * scale).to(rows.dtype))

    def take_vectors(self, width: int) -> Tensor:
        return self.step.tensors["vectors"].to(self.dtype)

    def blend(self, table: Weight) -> Tensor:
        terms = self.weights[table][self.step.tensors["table_rows"]]
        return (terms * self.step.tensors["table_weights"][:, :, None]).sum(1)

    def normalise(self, rows: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(rows.float(), rows.shape[-1:], eps=epsilon).to(self.dtype)

    def add_norm(self, rows: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if self.pause:
            self.pause()
        total = rows.float() if residual is None else rows + residual.float()
        return self._normalise(total, norm), total

    def linear(self, rows: Tensor, linear: Linear, activation: Activation = "none") -> Tensor:
        bias = self.weights[linear.bias] if linear.bias else None
        rows = rows.to(self.dtype)
        outputs = functional.linear(rows, self.weights[linear.weight], bias)
        if self.adapters:
            self.adapters.add_to_product(outputs, rows, linear.weight)
        return _ACTIVATIONS[activation](outputs)

    def gated_linear(self, rows: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return _gated(self.linear(rows, linear), activation)

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        heads = qkv.unflatten(1, (-1, spec.head_size))
        if spec.gated:
            # Each query head is followed by its gates.
            first_key = 2 * spec.heads
            queries = heads[:, 0:first_key:2]
            gates = heads[:, 1:first_key:2]
        else:
            first_key = spec.heads
            queries = heads[:, :first_key]
            gates = None
        queries = self._prepare_queries(queries, spec)
        if spec.is_cached:
            if not spec.kv_source:
                self._write_cache(heads[:, first_key:], spec)
            sinks = self.weights[spec.sinks] if spec.sinks else None
            attended = self.attend(queries, self.caches[spec.kv_source or spec], spec, self.step, sinks)
        else:
            attended = self._attend_uncached(queries, heads[:, first_key:], spec)
        if gates is not None:
            attended = attended * gates.sigmoid()
        return attended.flatten(1)

    def cache_keys_and_values(self, qkv: Tensor, spec: AttentionSpec) -> None:
        first_key = 2 * spec.heads if spec.gated else spec.heads
        self._write_cache(qkv.unflatten(1, (-1, spec.head_size))[:, first_key:], spec)

    def shift(self, rows: Tensor, spec: ShiftSpec) -> Tensor:
        def layer(recurrence: Recurrence, rows: Tensor) -> Tensor:
            # A convolution of two taps, which takes only the older input.
            taps = torch.eye(1, 2, device=rows.device)
            return recurrence.convolve(rows, taps, self.caches[spec]).to(self.dtype)

        return self._recurrent_step.run(spec, rows, layer)

    def gated_convolution(self, rows: Tensor, spec: ConvolutionSpec) -> Tensor:
        def layer(recurrence: Recurrence, rows: Tensor) -> Tensor:
            input_gate, output_gate, inputs = rows.chunk(3, 1)
            convolved = recurrence.convolve(input_gate * inputs, self.weights[spec.taps], self.caches[spec])
            if spec.bias:
                convolved = convolved + self.weights[spec.bias]
            return (output_gate * convolved).to(self.dtype)

        return self._recurrent_step.run(spec, rows, layer)

    def gated_delta(self, projected: Tensor, gates: Tensor, spec: DeltaSpec) -> Tensor:
        def layer(recurrence: Recurrence, rows: Tensor) -> Tensor:
            qkv, output_gates, head_gates = rows.tensor_split([spec.taps.rows, projected.shape[1]], 1)
            convolution_state, matrices = self.caches[spec].tensor_split([ConvolutionSpec(spec.taps).state_floats], 1)
            qkv = functional.silu(recurrence.convolve(qkv, self.weights[spec.taps], convolution_state))
            strength, decay = delta_factors(head_gates, self.weights[spec.log_rates], self.weights[spec.step_bias])
            recalled = recurrence.delta_rule(qkv, strength, decay, spec, matrices)
            return self._normalise(recalled, spec.norm).flatten(1) * functional.silu(output_gates)

        return self._recurrent_step.run(spec, torch.cat([projected, gates], 1), layer)

    def experts(self, rows: Tensor, experts: Experts, for_router: Tensor | None = None) -> Tensor:
        logits = self.linear(rows if for_router is None else for_router, experts.router).float()
        best, chosen = logits.topk(experts.top_k)
        shares = best.softmax(1) if experts.normalise else logits.softmax(1).gather(1, chosen)
        if experts.scales:
            shares = shares * self.weights[experts.scales][chosen]
        # A row is repeated for each of its choices, and the copies are sorted by expert.
        choices = chosen.flatten()
        order = choices.argsort()
        # The sizes of the products depend on these counts, so here the host waits for the device.
        indices_by_expert = (order // experts.top_k).split(choices.bincount().tolist())
        outputs = [self._expert(rows, own, experts, index) for index, own in enumerate(indices_by_expert) if len(own)]
        answers = rows.new_empty((len(order), rows.shape[1]))
        answers[order] = torch.cat(outputs)
        return (answers.view(*chosen.shape, -1) * shares[:, :, None]).sum(1).to(self.dtype)

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    def multiply(self, rows: Tensor, factors: Tensor) -> Tensor:
        return rows * factors

    def scale(self, rows: Tensor, factor: float | Weight) -> Tensor:
        return rows * (self.weights[factor] if isinstance(factor, Weight) else factor)

    def activate(self, rows: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](rows)

    def clamp(self, rows: Tensor, low: Weight, high: Weight) -> Tensor:
        return rows.clamp(self.weights[low], self.weights[high])

    def broadcast(self, vector: Weight) -> Tensor:
        # One row, which torch repeats for as many as it meets.
        return self.weights[vector][None]

    def take_columns(self, rows: Tensor, columns: range) -> Tensor:
        return rows[:, columns.start : columns.stop]

    def join_columns(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], 1)

    def once(self, compute: Callable[[Any], Result]) -> Result:
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        return cast(Result, self._computed[compute])

    def all_reduce(self, rows: Tensor) -> Tensor:
        return self.peers.all_reduce(rows) if self.peers else rows

    def gather(self, logits: Tensor, head: Weight) -> Tensor | None:
        return self.peers.gather(logits, *head.id_range) if self.peers else logits

    def receive(self, width: int) -> tuple[Tensor, Tensor]:
        assert self.peers
        ids = self.step.tensors["input_ids"]
        received = ids.new_empty((2, len(ids), width), dtype=torch.float32)
        self.peers.receive(received)
        rows, residual = received
        return rows.to(self.dtype), residual

    def send(self, rows: Tensor, residual: Tensor) -> None:
        assert self.peers
        self.peers.send(torch.stack([rows.float(), residual]))

    def take_rows(self, rows: Tensor) -> Tensor:
        return rows[self.step.tensors["logit_rows"][self.head_rows]]

    def pool_rows(self, rows: Tensor, mode: PoolingMode) -> Tensor:
        inputs = self.step.inputs
        starts = cast(Ints, inputs.pooled_starts)[self.head_rows]
        ends = cast(Ints, inputs.logit_rows)[self.head_rows] + 1
        first_positions = starts - inputs.input_offsets[np.searchsorted(inputs.input_offsets, starts, "right") - 1]
        bounds = zip(starts.tolist(), ends.tolist(), first_positions.tolist(), strict=True)
        return torch.stack([pool(rows[start:end], first_position, mode) for start, end, first_position in bounds])

    def join_rows(self, rows: Tensor, count: int) -> Tensor:
        last_rows = self.step.tensors["logit_rows"][self.head_rows]
        return rows[last_rows[:, None] + torch.arange(1 - count, 1, device=rows.device)].flatten(1)

    def sample(self, logits: Tensor) -> None:
        if self.step.sampling:
            self.results.append(RowSampler(self.step.sampling, self.step.tensors, self.head_rows).sample(logits))
        else:
            self.results.append(logits.float().cpu().numpy())

    @cached_property
    def _recurrent_step(self) -> RecurrentStep:
        return RecurrentStep(self.step.inputs, self.remembered_drafts, self.step.tensors["input_ids"].device)

    def _prepare_queries(self, queries: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.head_norms:
            query_norm, *_ = spec.head_norms
            queries = self._normalise(queries.float(), query_norm)
        if spec.rope:
            queries = self._rotate(queries, spec.rope)
        beta, period = spec.query_scaling
        if beta:
            num_periods = self.step.tensors["position_ids"][:, None, None] // period
            queries = queries * (1 + beta * num_periods.log1p()).to(self.dtype)
        return queries

    def _attend_uncached(self, queries: Tensor, heads: Tensor, spec: AttentionSpec) -> Tensor:
        keys, values = self._prepare_keys_and_values(heads, spec)
        biases = self.weights[spec.distance_bias.table] if spec.distance_bias else None
        texts = [slice(start, end) for start, end in pairwise(self.step.inputs.input_offsets.tolist())]
        return torch.cat([attend_within(queries[own], keys[own], values[own], spec, biases) for own in texts])

    def _prepare_keys_and_values(self, heads: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
        """`heads` has the new rows' keys and then their values. Without values, the keys' projection is both."""
        keys = heads[:, : spec.kv_heads]
        values = heads[:, -spec.kv_heads :]
        if spec.head_norms:
            _, key_norm = spec.head_norms
            keys = self._normalise(keys.float(), key_norm)
        if spec.rope:
            keys = self._rotate(keys, spec.rope)
        if spec.value_norm:
            epsilon = spec.head_norms[0].epsilon
            values = functional.rms_norm(values.float(), values.shape[-1:], eps=epsilon).to(self.dtype)
        return keys, values

    def _write_cache(self, heads: Tensor, spec: AttentionSpec) -> None:
        keys, values = self._prepare_keys_and_values(heads, spec)
        cache = self.caches[spec]
        # What overflows the cache's type is kept finite.
        limit = torch.finfo(cache.dtype).max
        slots = self.step.paging(spec).slot_mapping
        cache[:, slots] = torch.stack([keys, values]).to(cache.dtype).clamp(-limit, limit)

    def _normalise(self, rows: Tensor, norm: Norm) -> Tensor:
        normalise = functional.layer_norm if norm.centered else functional.rms_norm
        weight = self.weights[norm.weight]
        if norm.offset:
            weight = weight.float() + norm.offset
        normed = normalise(rows, rows.shape[-1:], eps=norm.epsilon) * weight
        if norm.bias:
            normed = normed + self.weights[norm.bias]
        return normed.to(self.dtype)

    def _expert(self, rows: Tensor, chosen_by: Tensor, experts: Experts, index: int) -> Tensor:
        adapters = self.adapters.of_rows(chosen_by.cpu().numpy()) if self.adapters else None

        def project(inputs: Tensor, stack: Linear) -> Tensor:
            own = slice(index * stack.weight.rows, (index + 1) * stack.weight.rows)
            bias = self.weights[stack.bias][own] if stack.bias else None
            outputs = functional.linear(inputs, self.weights[stack.weight][own], bias)
            if adapters:
                adapters.add_to_product(outputs, inputs, stack.weight, index)
            return outputs

        return project(_gated(project(rows[chosen_by], experts.up), experts.activation), experts.down)

    def _rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            positions = self.step.tensors["position_ids"][:, None]
            if rope.axes and "axis_positions" in self.step.tensors:
                positions = self.step.tensors["axis_positions"][:, list(rope.axes)]
            # As [row, head, part, frequency].
            angles = (positions * self.frequencies[rope]).unflatten(1, (1, rope.num_parts, -1))
            self._rotations[rope] = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        cos, sin = self._rotations[rope]
        turned, rest = heads.tensor_split([2 * len(rope.frequencies)], 2)
        low, high = turned.unflatten(2, (rope.num_parts, -1)).chunk(2, 3)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], 3).flatten(2)
        return torch.cat([turned, rest], 2).to(self.dtype)
