"""The layers that families share, and shorthands for declaring their weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.errors import CheckpointError
from treadle.ops import Activation, AttentionSpec, Linear, Norm, Ops, Rows
from treadle.weights import Source, Split, Weight

_MAX_HEAD_SIZE = 1024


def linear(
    modules: Mapping[str, int | tuple[int, ...]],
    inputs: int,
    split: Split,
    *,
    bias: bool,
    gated: bool = False,
    transposed: bool = False,
) -> Linear:
    """One product for the checkpoint's `modules`, given with their output sizes."""
    sections = {name: size if isinstance(size, tuple) else (size,) for name, size in modules.items()}
    matrices = tuple(Source(f"{name}.weight", sizes, transposed) for name, sizes in sections.items())
    biases = tuple(Source(f"{name}.bias", sizes) for name, sizes in sections.items())
    return Linear(Weight(matrices, inputs, split, gated), Weight(biases, None, split, gated) if bias else None)


def vocabulary(module: str, size: int, width: int) -> Weight:
    return Weight((Source(f"{module}.weight", (size,)),), width, Split("outputs"), role="vocabulary")


def _vector(name: str, size: int) -> Weight:
    return Weight((Source(name, (size,)),))


def rms_norm(module: str, size: int, epsilon: float) -> Norm:
    return Norm(_vector(f"{module}.weight", size), epsilon)


def layer_norm(module: str, size: int, epsilon: float) -> Norm:
    return Norm(_vector(f"{module}.weight", size), epsilon, _vector(f"{module}.bias", size), centered=True)


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    spec: AttentionSpec
    output: Linear

    def __post_init__(self) -> None:
        spec = self.spec
        if spec.heads % spec.kv_heads or spec.head_size > _MAX_HEAD_SIZE:
            raise CheckpointError(f"cannot run {spec.heads} heads of size {spec.head_size} on {spec.kv_heads} KV heads")

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        attended = ops.attention(ops.linear(rows, self.qkv), self.spec)
        return ops.all_reduce(ops.linear(attended, self.output))


@dataclass(frozen=True)
class FeedForward:
    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        expand = ops.gated_linear if self.up.weight.gated else ops.linear
        return ops.all_reduce(ops.linear(expand(rows, self.up, self.activation), self.down))


@dataclass(frozen=True)
class DecoderLayer:
    """A pre-norm block. Its output stays apart from the residual, for the next norm to add."""

    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def __call__(self, ops: Ops[Rows], rows: Rows, residual: Rows | None) -> tuple[Rows, Rows]:
        rows, residual = ops.add_norm(rows, residual, self.attention_norm)
        rows, residual = ops.add_norm(self.attention(ops, rows), residual, self.feed_forward_norm)
        return self.feed_forward(ops, rows), residual
