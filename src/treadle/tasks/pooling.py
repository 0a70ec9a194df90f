"""Requests whose result is one vector: an embedding, the values of classes, or a score."""

import math
from typing import cast

import numpy as np

from treadle.cache.manager import CacheManager
from treadle.decoding.rows import RowRequests, RowResult
from treadle.errors import EngineStateError
from treadle.ops import Floats
from treadle.outputs import PoolingOutput, PoolingRequestOutput, VectorOutput
from treadle.request import PoolingRules, Request
from treadle.sequence import Sequence
from treadle.tasks.task import Task
from treadle.text.detokenizer import Vocabulary

# As in torch, so that a vector of zeros stays one.
_LEAST_LENGTH = 1e-12


class PoolingTask(Task):
    """A request for the vector that the model's pooler gives. It ends as soon as its prompt is computed."""

    def __init__(self, request: Request, cache_manager: CacheManager, vocabulary: Vocabulary) -> None:
        super().__init__(request, cache_manager, vocabulary)
        self._pooling = cast(PoolingRules, request.pooling)
        self._vector: Floats | None = None

    def output(self) -> VectorOutput:
        """The result of a task that has ended. It is finished here, on the caller's thread, to keep steps short."""
        request = self.request
        if self._vector is None:
            cause = self.results[0].stop_reason or "it was stopped, or the engine was closed"
            raise EngineStateError(f"the request {request.request_id!r} has no result: {cause}")
        return PoolingRequestOutput(
            request_id=request.request_id,
            outputs=PoolingOutput(_finished(self._vector, self._pooling)),
            prompt_token_ids=list(request.prompt_token_ids),
            num_cached_tokens=self.num_cached_tokens,
            finished=True,
            truncated=self._pooling.is_truncated,
        )

    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        first_row = last_row + 1 - len(sequence.token_ids)
        positions = self._pooling.positions
        rows.pool(first_row + positions[0], first_row + positions[-1])

    def _accept_next(self, ready: list[Sequence], rows: list[RowResult]) -> int:
        self._vector = self._vector_from(rows)
        self.cut_short("stop")
        return 0

    def _vector_from(self, rows: list[RowResult]) -> Floats | None:
        (row,) = rows
        return row.pooled


class AnswerScoringTask(PoolingTask):
    """A request to a reranker that generates. Its vector is the log-odds of the answer yes over the answer no."""

    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        for token_id in self._pooling.answer_ids:
            rows.score(last_row, token_id, num_top=0)

    def _vector_from(self, rows: list[RowResult]) -> Floats:
        yes, no = (row.chosen.logprob for row in rows)
        return np.array([yes - no], np.float32)


def _finished(vector: Floats, rules: PoolingRules) -> Floats:
    """Shortens the vector and applies its activation, without BLAS or NumPy's exp, whose bits depend on the CPU."""
    values = vector[: rules.dimensions].astype(np.float64)
    if rules.activation == "normalise":
        values /= max(math.sqrt(np.square(values).sum()), _LEAST_LENGTH)
    elif rules.activation == "sigmoid":
        values = _exp(np.minimum(values, 0)) / (1 + _exp(-np.abs(values)))
    elif rules.activation == "softmax":
        values = _exp(values - values.max())
        values /= values.sum()
    return values[: rules.max_dimensions].astype(np.float32)


_exp = np.vectorize(math.exp, [np.float64])
