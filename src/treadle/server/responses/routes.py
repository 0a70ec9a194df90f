"""The routes that make, read and delete responses."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.responses import Response

from treadle.server.catalog.leases import ChatService
from treadle.server.exchange import Exchange
from treadle.server.fields import Json, settle
from treadle.server.held_bodies import hold_of
from treadle.server.report import RequestReport
from treadle.server.responses.reply import ResponsesReply
from treadle.server.responses.request import ResponsesRequest
from treadle.server.responses.store import ResponseStore
from treadle.server.settings import ServerSettings

_ResponseId = Annotated[str, Path(description="This is the `id` that `POST /v1/responses` returned.")]


def responses_routes(settings: ServerSettings) -> APIRouter:
    router = APIRouter()
    store = ResponseStore(settings.response_store_bytes)

    @router.post("/v1/responses")
    def responses(request: ResponsesRequest, report: RequestReport, http: Request, service: ChatService) -> Response:
        """Answers a text or a list of items, and stores the response unless `store` is false."""
        request = settle(request, report)
        # A small body may stand for a conversation with many images.
        hold_of(http.scope).add(store.conversation_bytes(str(request.previous_response_id)))
        return Exchange(ResponsesReply(service, request, report, store))

    @router.get("/v1/responses/{response_id}")
    def stored_response(response_id: _ResponseId) -> Json:
        """Returns a response, while it is stored."""
        return store.body(response_id)

    @router.delete("/v1/responses/{response_id}")
    def delete_response(response_id: _ResponseId) -> Json:
        """Forgets a response. Those that went on from it keep their copies of the conversation."""
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
