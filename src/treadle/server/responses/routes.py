"""The routes that make, read and delete responses."""

from fastapi import APIRouter, Depends
from fastapi.responses import Response

from treadle.server.exchange import Exchange
from treadle.server.fields import Json, settle
from treadle.server.report import RequestReport
from treadle.server.responses.reply import ResponsesReply
from treadle.server.responses.request import ResponsesRequest
from treadle.server.responses.store import ResponseStore
from treadle.server.service import Service


def responses_routes(service: Service) -> APIRouter:
    router = APIRouter()
    store = ResponseStore(service.settings.response_store_bytes)

    @router.post("/v1/responses", dependencies=[Depends(service.require_generation)])
    def responses(request: ResponsesRequest, report: RequestReport) -> Response:
        """OpenAI's Responses."""
        return Exchange(ResponsesReply(service, settle(request, report), report, store))

    @router.get("/v1/responses/{response_id}")
    def stored_response(response_id: str) -> Json:
        """A response, while it is stored."""
        return store.body(response_id)

    @router.delete("/v1/responses/{response_id}")
    def delete_response(response_id: str) -> Json:
        """Forgets a response. Those that went on from it keep their copies of the conversation."""
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
