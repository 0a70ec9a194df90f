"""The head of a pooling model, which makes one vector of each text's rows."""

from dataclasses import dataclass
from functools import reduce

from treadle.ops import Activation, Linear, Norm, Ops, PoolingMode, Rows
from treadle.weights import Source, Weight


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation."""

    linear: Linear
    activation: Activation = "none"


@dataclass(frozen=True)
class Pooler:
    """Pools the rows in each of its modes, joins the results, and takes those through its steps."""

    modes: tuple[PoolingMode, ...]
    steps: tuple[Dense | Norm, ...] = ()
    # Tokens with this id at the end of a text do not count as its last.
    padding_id: int | None = None

    @property
    def takes_one_row(self) -> bool:
        """Whether it reads one row of each text. The other rows can then skip most of the last layer."""
        return self.modes in (("first",), ("last",))

    def width(self, hidden_size: int) -> int:
        """The length of its vectors."""
        widths = [step.linear.weight.outputs for step in self.steps if isinstance(step, Dense)]
        return widths[-1] if widths else hidden_size * len(self.modes)

    def __call__(self, ops: Ops[Rows], rows: Rows) -> Rows:
        if self.takes_one_row:
            pooled = ops.take_rows(rows)
        else:
            pooled = reduce(ops.join_columns, [ops.pool_rows(rows, mode) for mode in self.modes])
        for step in self.steps:
            if isinstance(step, Dense):
                pooled = ops.linear(pooled, step.linear, step.activation)
            else:
                pooled, _ = ops.add_norm(pooled, None, step)
        return pooled


def dense(module: str, outputs: int, inputs: int, activation: Activation = "none", *, bias: bool = True) -> Dense:
    weight = Weight((Source(f"{module}.weight", (outputs,)),), inputs, role="pooler")
    return Dense(Linear(weight, Weight((Source(f"{module}.bias", (outputs,)),)) if bias else None), activation)
