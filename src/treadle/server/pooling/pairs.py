"""Scores and rankings: a result for each document."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TypeVar, cast

from treadle.errors import InvalidRequestError
from treadle.frontend.pooling.front_end import PoolingInput
from treadle.frontend.pooling.scores import ScoreCall
from treadle.frontend.pooling.texts import Pair
from treadle.outputs import VectorOutput
from treadle.server.fields import Json
from treadle.server.history import json_text
from treadle.server.pooling.call import PoolingCall
from treadle.server.pooling.protocol import PairsRequest, RerankRequest, ScoreRequest
from treadle.server.report import Report
from treadle.server.service import Service

RequestBody = TypeVar("RequestBody", bound=PairsRequest)


def _as_list(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


class _PairsCall(PoolingCall[RequestBody]):
    """A reranker has an input for each pair. An embedder has one for each query, and then one for each document."""

    input_field = "documents"
    query_field = "queries"

    def _read_inputs(self, queries: list[str], documents: list[str]) -> None:
        request = self.request
        has_limit = bool(request.max_tokens_per_query or request.max_tokens_per_doc)
        params = self._params(may_cut=has_limit and request.truncate is not False)
        template = self.service.settings.chat_template
        self._call = ScoreCall(
            self.front_end, queries, documents, params, template, request.cache_salt, request.instruction
        )
        self.inputs = self._call.inputs
        self._num_lone_queries = len(self.inputs) - len(documents)
        self._lone_queries: list[VectorOutput] = []
        # The indices of the inputs that `max_tokens_per_query` or `max_tokens_per_doc` has cut.
        self._shortened: set[int] = set()
        # It holds the latest query and document, so one query is tokenised once for all the documents.
        self._shorten = lru_cache(2)(self.front_end.shortened)
        # Each document's score, and whether it or its query was cut.
        self._scores: list[tuple[float, bool]] = []

    def _prepared_inputs(self) -> Iterator[PoolingInput]:
        query_limit, document_limit = self.request.max_tokens_per_query, self.request.max_tokens_per_doc
        for index, each in enumerate(self.inputs):
            prompt: Pair | str
            if isinstance(each.prompt, Pair):
                prompt = each.prompt._replace(
                    query=self._start_of(each.prompt.query, query_limit, index),
                    document=self._start_of(each.prompt.document, document_limit, index),
                )
            else:
                limit = query_limit if index < self._num_lone_queries else document_limit
                prompt = self._start_of(cast(str, each.prompt), limit, index)
            yield each._replace(prompt=prompt)

    def _start_of(self, text: str, limit: int | None, index: int) -> str:
        if not limit or (start := self._shorten(text, limit)) is None:
            return text
        self._shortened.add(index)
        return start

    def _add(self, index: int, output: VectorOutput) -> None:
        output.truncated |= index in self._shortened
        if index < self._num_lone_queries:
            self._lone_queries.append(output)
            return
        queries = self._lone_queries
        own_query = queries[len(self._scores)] if len(queries) > 1 else next(iter(queries), None)
        scored = self._call.score(own_query, output)
        self._scores.append((scored.outputs.score, scored.truncated))
        # A document that is not among the best may have been cut out of them.
        if scored.truncated:
            self._report_cut()

    def _place_of(self, index: int) -> str:
        if index < self._num_lone_queries:
            return f"{self.query_field}.{index}"
        return super()._place_of(index - self._num_lone_queries)


class ScoringCall(_PairsCall[ScoreRequest]):
    """vLLM's scores, in the order of the documents."""

    id_prefix = "score"

    def __init__(self, service: Service, request: ScoreRequest, report: Report) -> None:
        super().__init__(service, request, report)
        documents = _as_list(request.documents)
        self._check_size(len(documents), 0)
        self._read_inputs(_as_list(request.queries), documents)

    def _items(self) -> Iterator[bytes]:
        for index, (score, is_truncated) in enumerate(self._scores):
            yield self._item(index, {"object": "score", "score": score}, is_truncated)


class RerankCall(_PairsCall[RerankRequest]):
    """Cohere's and Jina's rankings, best first. Equal scores keep their order."""

    id_prefix = "rerank"
    query_field = "query"
    output_field = "results"

    def __init__(self, service: Service, request: RerankRequest, report: Report) -> None:
        super().__init__(service, request, report)
        self._documents = [request.documents] if isinstance(request.documents, str) else request.documents
        self._check_size(len(self._documents), 0)
        fields = request.rank_fields or ["text"]
        self._texts = [_text_of(each, fields, f"documents.{index}") for index, each in enumerate(self._documents)]
        objects = [each for each in self._documents if isinstance(each, dict)]
        for name in fields:
            if objects and not any(name in each for each in objects):
                report.ignore(f"rank_fields.{name}")
        # Jina's clients may send one beside the text.
        if "image" not in fields and any(each.get("image") for each in objects):
            report.ignore("documents.image")
        if isinstance(request.query, dict) and request.query.get("image"):
            report.ignore("query.image")
        if request.return_documents is not False:
            returned = sorted(map(len, self._texts), reverse=True)[: request.top_n or None]
            self._check_size(len(returned), sum(returned), ", or set return_documents=false")
        self._read_inputs([_text_of(request.query, ["text"], "query")], self._texts)

    def _envelope(self) -> Json:
        """Cohere's clients look for the usage in `meta`."""
        return super()._envelope() | {"meta": {"tokens": {"input_tokens": self._num_tokens}}}

    def _items(self) -> Iterator[bytes]:
        ranking = sorted(enumerate(self._scores), key=lambda each: -each[1][0])
        for index, (score, is_truncated) in ranking[: self.request.top_n or None]:
            fields: Json = {"relevance_score": score}
            if self.request.return_documents is not False:
                given = self._documents[index]
                fields["document"] = {"text": self._texts[index]} | (given if isinstance(given, dict) else {})
            yield self._item(index, fields, is_truncated)


def _text_of(document: str | Json, fields: list[str], place: str) -> str:
    """One field is read as it is, and several as a line of `name: value` each."""
    if isinstance(document, str):
        return document
    values = {name: json_text(document[name]) for name in fields if document.get(name) is not None}
    if not values:
        raise InvalidRequestError(
            f"{place} has no {' or '.join(fields)!r:.200} field. Only text is read; see rank_fields",
            place.partition(".")[0],
        )
    return values[fields[0]] if len(fields) == 1 else "\n".join(f"{name}: {text}" for name, text in values.items())
