"""The pooling routes."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from treadle.server.catalog.leases import ClassifyingService, EmbeddingService, ScoringService
from treadle.server.fields import AnyBody, settle
from treadle.server.pooling.call import PoolingCall
from treadle.server.pooling.exchange import PoolingExchange
from treadle.server.pooling.pairs import RerankCall, ScoringCall
from treadle.server.pooling.protocol import ClassifyRequest, EmbeddingRequest, RerankRequest, ScoreRequest
from treadle.server.pooling.texts import ClassifyCall, EmbeddingCall
from treadle.server.report import Report, report_of
from treadle.server.service import Service

# A body up to this size, such as one query's, is read on the event loop.
_SHORT_BODY_BYTES = 1024


def pooling_routes() -> APIRouter:
    router = APIRouter()

    async def exchange(
        kind: Callable[[Service, AnyBody, Report], PoolingCall[Any]], body: AnyBody, http: Request, service: Service
    ) -> Response:
        report = await report_of(http)

        def make_call() -> PoolingCall[Any]:
            return kind(service, settle(body, report), report)

        is_short = len(await http.body()) <= _SHORT_BODY_BYTES
        return PoolingExchange(make_call() if is_short else await run_in_threadpool(make_call), is_short)

    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingRequest, http: Request, service: EmbeddingService) -> Response:
        """Makes a vector for each text."""
        return await exchange(EmbeddingCall, request, http, service)

    @router.post("/rerank")
    @router.post("/v2/rerank")
    @router.post("/v1/rerank")
    async def rerank(request: RerankRequest, http: Request, service: ScoringService) -> Response:
        """Ranks documents by how well they suit a query, as Cohere's and Jina's APIs do."""
        return await exchange(RerankCall, request, http, service)

    @router.post("/v1/score")
    @router.post("/score")
    async def score(request: ScoreRequest, http: Request, service: ScoringService) -> Response:
        """Says how well each document suits its query, by a reranker's score or the cosine of an embedder's vectors."""
        return await exchange(ScoringCall, request, http, service)

    @router.post("/classify")
    async def classify(request: ClassifyRequest, http: Request, service: ClassifyingService) -> Response:
        """Gives the likeliest label for each text, and the probabilities of all."""
        return await exchange(ClassifyCall, request, http, service)

    return router
