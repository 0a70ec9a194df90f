"""`Ops` on tensors, run as they are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn import functional

from treadle.backends.peers import Peers
from treadle.backends.torch.sampler import RowSampler
from treadle.backends.torch.step import Step
from treadle.backends.torch.weights import TensorWeights
from treadle.ops import (
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
    Activation,
    AttentionSpec,
    Experts,
    Floats,
    Linear,
    Norm,
    Rope,
    SampledTokens,
)
from treadle.weights import Weight

Tensor = torch.Tensor

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda rows: rows,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _gated(rows: Tensor, activation: Activation) -> Tensor:
    gate, up = rows.chunk(2, 1)
    if activation != "clamped_swiglu":
        return _ACTIVATIONS[activation](gate) * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(gate * SWIGLU_SLOPE) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


@dataclass
class TorchOps:
    """Lives for one step. Rows have the weights' type, except the residual, which is float32."""

    step: Step
    dtype: torch.dtype
    weights: TensorWeights
    frequencies: Mapping[Rope, Tensor]
    caches: Mapping[AttentionSpec, Tensor]
    attend: Callable[[Tensor, Tensor, AttentionSpec, Step, Tensor | None], Tensor]
    peers: Peers | None
    # The logit rows that the head is to work on next, and what it gave for those before.
    head_rows: slice = field(default_factory=lambda: slice(0))
    results: list[SampledTokens | Floats] = field(default_factory=list)
    _rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def embed(self, table: Weight, scale: float = 1.0) -> Tensor:
        ids = self.step.tensors["position_ids" if table.role == "positions" else "input_ids"] - table.id_range[0]
        held = ids.clamp(0, table.outputs - 1)
        return self.weights[table][held] * ((held == ids)[:, None] * scale).to(self.dtype)

    def add_norm(self, rows: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = rows.float() if residual is None else rows + residual.float()
        return self._normalise(total, norm), total

    def linear(self, rows: Tensor, linear: Linear, activation: Activation = "none") -> Tensor:
        bias = self.weights[linear.bias] if linear.bias else None
        return _ACTIVATIONS[activation](functional.linear(rows, self.weights[linear.weight], bias))

    def gated_linear(self, rows: Tensor, linear: Linear, activation: Activation) -> Tensor:
        return _gated(self.linear(rows, linear), activation)

    def attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        heads, cache = qkv.unflatten(1, (-1, spec.head_size)), self.caches[spec]
        for part, norm in zip(
            heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1), spec.head_norms or (), strict=False
        ):
            part.copy_(self._normalise(part.float(), norm))
        if spec.rope:
            self._rotate(heads[:, : -spec.kv_heads], spec.rope)
        limit = torch.finfo(cache.dtype).max
        keys_and_values = heads[:, spec.heads :].unflatten(1, (2, -1)).transpose(0, 1)
        cache[:, self.step.paging(spec)[1]] = keys_and_values.to(cache.dtype).clamp(-limit, limit)
        sinks = self.weights[spec.sinks] if spec.sinks else None
        return self.attend(heads[:, : spec.heads], cache, spec, self.step, sinks).flatten(1)

    def experts(self, rows: Tensor, experts: Experts) -> Tensor:
        logits = self.linear(rows, experts.router).float()
        best, chosen = logits.topk(experts.top_k)
        shares = best.softmax(1) if experts.normalise else logits.softmax(1).gather(1, chosen)
        order = chosen.flatten().argsort()
        # The sizes of the products depend on these counts, so here the host waits for the device.
        groups = rows[order // experts.top_k].split(chosen.flatten().bincount().tolist())
        answers = rows.new_empty((len(order), rows.shape[1]))
        answers[order] = torch.cat(
            [self._expert(group, experts, index) for index, group in enumerate(groups) if len(group)]
        )
        return (answers.view(*chosen.shape, -1) * shares[:, :, None]).sum(1).to(self.dtype)

    def all_reduce(self, rows: Tensor) -> Tensor:
        return self.peers.all_reduce(rows) if self.peers else rows

    def gather(self, logits: Tensor, head: Weight) -> Tensor | None:
        return self.peers.gather(logits, *head.id_range) if self.peers else logits

    def receive(self, width: int) -> tuple[Tensor, Tensor]:
        assert self.peers
        ids = self.step.tensors["input_ids"]
        handover = ids.new_empty((2, len(ids), width), dtype=torch.float32)
        self.peers.receive(handover)
        return handover[0].to(self.dtype), handover[1]

    def send(self, rows: Tensor, residual: Tensor) -> None:
        assert self.peers
        self.peers.send(torch.stack([rows.float(), residual]))

    def take_rows(self, rows: Tensor) -> Tensor:
        return rows[self.step.tensors["logit_rows"][self.head_rows]]

    def sample(self, logits: Tensor) -> None:
        if self.step.sampling:
            self.results.append(RowSampler(self.step.sampling, self.step.tensors, self.head_rows).sample(logits))
        else:
            self.results.append(logits.float().cpu().numpy())

    def _normalise(self, rows: Tensor, norm: Norm) -> Tensor:
        normalise = functional.layer_norm if norm.centered else functional.rms_norm
        weight = self.weights[norm.weight].float() + norm.offset if norm.offset else self.weights[norm.weight]
        normed = normalise(rows, rows.shape[-1:], eps=norm.epsilon) * weight
        return (normed + self.weights[norm.bias] if norm.bias else normed).to(self.dtype)

    def _expert(self, rows: Tensor, experts: Experts, index: int) -> Tensor:
        def project(inputs: Tensor, stack: Linear) -> Tensor:
            own = slice(index * stack.weight.rows, (index + 1) * stack.weight.rows)
            return functional.linear(
                inputs, self.weights[stack.weight][own], self.weights[stack.bias][own] if stack.bias else None
            )

        return project(_gated(project(rows, experts.up), experts.activation), experts.down)

    def _rotate(self, heads: Tensor, rope: Rope) -> None:
        if rope not in self._rotations:
            angles = self.step.tensors["position_ids"][:, None, None] * self.frequencies[rope]
            self._rotations[rope] = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        (cos, sin), turned = self._rotations[rope], heads[:, :, : 2 * len(rope.frequencies)]
        low, high = turned.chunk(2, 2)
        turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], 2))
