"""The step of a model whose head is a pooler."""

from collections.abc import Sequence
from typing import cast

from treadle.cache.table import BlockCopy
from treadle.decoding.rows import RowResult, pooled_results
from treadle.decoding.rules import ModelTraits
from treadle.engine.batch import Batch, copy_blocks
from treadle.executor.infer_engine import InferEngine
from treadle.executor.whole_texts import whole_text_inputs
from treadle.models.model import Model
from treadle.ops import Floats, ModelInputs
from treadle.request import PoolingRules, Request
from treadle.sequence import Sequence as TokenSequence


class PoolingBatch(Batch):
    """The batch of a pooling decoder, which has a KV cache as a generating one does."""

    def build(self) -> ModelInputs:
        inputs = self._build_rows()
        inputs.logit_rows, _ = self.logit_rows.build_pooled()
        return inputs

    def run(self, executor: InferEngine, copies: list[BlockCopy], inputs: ModelInputs) -> list[RowResult]:
        copy_blocks(executor, copies)
        return pooled_results(cast(Floats, executor.forward(inputs)))


class UncachedBatch(PoolingBatch):
    """The batch of a model without a cache. Its texts are whole, and lie one after the other without padding."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.vocab_size)
        self._model = model
        self._texts: list[Sequence[int]] = []
        self._second_starts: list[int] = []
        self._num_rows = 0

    @property
    def num_rows(self) -> int:
        return self._num_rows

    def add_sequence(self, request: Request, sequence: TokenSequence, start: int) -> None:
        self._texts.append(sequence.token_ids[:])
        self._second_starts.append(cast(PoolingRules, request.pooling).second_text_start)
        self._num_rows += len(sequence.token_ids)

    def build(self) -> ModelInputs:
        inputs = whole_text_inputs(self._model, self._texts, self._second_starts)
        inputs.logit_rows, inputs.pooled_starts = self.logit_rows.build_pooled()
        return inputs


def new_batch(executor: InferEngine, traits: ModelTraits) -> Batch:
    """An empty batch of the kind that the model takes."""
    whole = executor.plan.whole
    if not whole.has_cache:
        return UncachedBatch(whole.model)
    return PoolingBatch(traits.vocab_size) if whole.model.pooler else Batch(traits.vocab_size, traits.logprobs_mode)
