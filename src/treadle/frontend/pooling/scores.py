"""Scores documents for queries: a reranker reads each pair, and an embedder gives the cosine of the two vectors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import InvalidRequestError
from treadle.frontend.pooling.front_end import PoolingFrontEnd, PoolingInput
from treadle.frontend.pooling.texts import Pair
from treadle.outputs import ScoringOutput, ScoringRequestOutput, VectorOutput
from treadle.pooling_params import PoolingParams

# The names under which embedders keep their prompts for the two sides. The first that a model has is used.
QUERY_PROMPTS = ("query",)
DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class ScoreCall:
    """One query with many documents, or a query for each. Run its `inputs`, and give the outputs to `scores`."""

    def __init__(
        self,
        front_end: PoolingFrontEnd,
        queries: Any,
        documents: Any,
        params: PoolingParams,
        chat_template: str | None = None,
        cache_salt: str | None = None,
        instruction: str | None = None,
    ) -> None:
        queries, documents = _as_texts(queries, "queries"), _as_texts(documents, "documents")
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"there are {len(queries)} queries and {len(documents)} documents; give one query, or one for each"
            )
        for name, value in (("chat_template", chat_template), ("instruction", instruction)):
            if not isinstance(value, str | None):
                raise InvalidRequestError(f"{name} must be a string", name)
        self.task = front_end.task
        params = front_end.check(params, self.task)
        self._num_queries = len(queries)
        self.num_pairs = len(documents)
        if self.task == "embed":
            if instruction:
                raise InvalidRequestError("an embedder takes no instruction; put it before the query", "instruction")
            query_params = _for_side(params, front_end, QUERY_PROMPTS)
            document_params = _for_side(params, front_end, DOCUMENT_PROMPTS)
            self.inputs = [PoolingInput(text, query_params, cache_salt) for text in queries]
            self.inputs += [PoolingInput(text, document_params, cache_salt) for text in documents]
            return
        if len(front_end.labels) != 1:
            raise InvalidRequestError(
                f"a score needs a model with one output, and this one has {len(front_end.labels)} classes", "model"
            )
        pairs = zip(_for_each(queries, len(documents)), documents, strict=True)
        self.inputs = [PoolingInput(Pair(*pair, chat_template, instruction), params, cache_salt) for pair in pairs]

    def for_each_input(self, by_pair: Sequence[Any]) -> list[Any]:
        """Spreads what each pair has of its own over `inputs`. An embedder then reads the query once for each pair."""
        if self.task != "embed":
            return list(by_pair)
        queries, documents = self.inputs[: self._num_queries], self.inputs[self._num_queries :]
        self.inputs = [*_for_each(queries, self.num_pairs), *documents]
        self._num_queries = self.num_pairs
        return [*by_pair, *by_pair]

    def scores(self, outputs: Sequence[VectorOutput]) -> list[ScoringRequestOutput]:
        """One for each document."""
        if self.task != "embed":
            return [ScoringRequestOutput.from_base(output) for output in outputs]
        documents = outputs[self._num_queries :]
        return list(map(_cosine, _for_each(outputs[: self._num_queries], len(documents)), documents))

    @staticmethod
    def score(query: VectorOutput | None, document: VectorOutput) -> ScoringRequestOutput:
        """For a caller that takes the outputs as they come. Only an embedder has one for the query."""
        return _cosine(query, document) if query else ScoringRequestOutput.from_base(document)


def _as_texts(given: Any, name: str) -> list[str]:
    items = [given] if isinstance(given, str | Mapping) else given
    if isinstance(items, Iterable):
        texts = [each.get("prompt") if isinstance(each, Mapping) else each for each in items]
        if all(isinstance(each, str) for each in texts):
            return texts  # type: ignore[return-value]
    raise InvalidRequestError(f"the {name} must be a string or a list of strings", name)


def _for_each(queries: Sequence[Any], num_documents: int) -> Sequence[Any]:
    return [queries[0]] * num_documents if len(queries) == 1 else queries


def _for_side(params: PoolingParams, front_end: PoolingFrontEnd, names: Sequence[str]) -> PoolingParams:
    """The caller's `prompt_name` is for the queries."""
    own_name = next((name for name in names if name in front_end.prompts), None)
    given_name = params.prompt_name if names is QUERY_PROMPTS else None
    return params.replace(use_activation=True, prompt_name=given_name or own_name)


def _cosine(query: VectorOutput, document: VectorOutput) -> ScoringRequestOutput:
    """Both vectors are normalised."""
    cosine = np.float32((query.outputs.data.astype(np.float64) * document.outputs.data).sum())
    return ScoringRequestOutput(
        request_id=document.request_id,
        outputs=ScoringOutput(float(cosine)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
        finished=True,
        truncated=query.truncated or document.truncated,
    )
