"""A layer for multi-token prediction, which guesses the token after the next one.

Its input at a position is the token there, and the model's output at the position before. So its keys and values depend
only on the tokens up to their position, as any layer's do, and they lie in the same blocks. The first position has no
output before it, and is hidden.
"""

from dataclasses import dataclass
from typing import cast

from treadle.models.layers import Attention, DecoderLayer, normed
from treadle.ops import Linear, Norm, Ops, Rows, ShiftSpec

# A family builds its predictor only if this is set in its configuration.
PREDICTOR_KEY = "with_predictor"


@dataclass(frozen=True)
class Predictor:
    """One decoder layer over a mix of two inputs. It uses the model's embedding and head."""

    embedding_norm: Norm
    output_norm: Norm
    mix: Linear
    layer: DecoderLayer
    final_norm: Norm
    # Holds a sequence's latest output from one step to the next.
    latest: ShiftSpec

    @property
    def attention(self) -> Attention:
        return cast(Attention, self.layer.attention)

    def follow(self, ops: Ops[Rows], embedded: Rows, outputs: Rows) -> None:
        """Ends each step of the model. Later guesses need only the keys and values of its rows."""
        rows = self._mixed(ops, embedded, ops.shift(outputs, self.latest))
        qkv = ops.linear(normed(ops, rows, self.layer.attention_norm), self.attention.qkv)
        ops.cache_keys_and_values(qkv, self.attention.spec)

    def guess(self, ops: Ops[Rows], embedded: Rows) -> Rows:
        """For a step of its own, which has one row for each sequence. Returns the input of the head."""
        # This shift only reads the state. The next one replaces what it leaves there.
        previous = ops.shift(embedded, self.latest)
        rows, residual = self.layer(ops, self._mixed(ops, embedded, previous), None)
        outputs, _ = ops.add_norm(rows, residual, self.final_norm)
        # For a further guess, its own output stands in for the model's.
        ops.shift(outputs, self.latest)
        return outputs

    def _mixed(self, ops: Ops[Rows], embedded: Rows, previous: Rows) -> Rows:
        joined = ops.join_columns(normed(ops, embedded, self.embedding_norm), normed(ops, previous, self.output_norm))
        return ops.linear(joined, self.mix)
