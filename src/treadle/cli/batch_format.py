"""OpenAI's Batch format: a request's line names a route and holds its body, and a result's line holds the response."""

import uuid
from http import HTTPStatus
from typing import Any

from treadle.cli.results_file import ERROR, Stamp
from treadle.errors import InvalidRequestError

Json = dict[str, Any]
CustomId = str | int

GENERATION_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_ROUTES = (*GENERATION_ROUTES, "/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/score", "/classify")
_ID_PREFIX = "treadle-"
_ANSWERED = "answered"


class BatchFormat:
    """The stamp is a result's `id`, so that a line has no field that its readers would not know."""

    line_start = f'{{"id": "{_ID_PREFIX}'.encode()
    outcomes: tuple[str, ...] = (_ANSWERED, ERROR)

    def stamped(self, result: Json, stamp: Stamp) -> Json:
        return {"id": f"{_ID_PREFIX}{stamp.line_number}-{stamp.check.replace(':', '-')}", **result}

    def stamp_of(self, result: Json) -> Stamp:
        line_number, _, check = result["id"].removeprefix(_ID_PREFIX).partition("-")
        return Stamp(int(line_number), check.replace("-", ":"))

    def outcome_of(self, result: Json) -> str:
        return _ANSWERED if result["error"] is None else ERROR


def custom_id_of(fields: Json) -> CustomId:
    custom_id = fields.get("custom_id")
    # OpenAI wants a string, but a row's number tells requests apart as well.
    if not isinstance(custom_id, CustomId) or isinstance(custom_id, bool):
        raise InvalidRequestError("the line needs a custom_id, as a string", "custom_id")
    return custom_id


def route_of(fields: Json) -> str:
    method = str(fields.get("method", "POST"))
    if method.upper() != "POST":
        raise InvalidRequestError(f"method must be POST, not {method[:200]!r}", "method")
    url = fields.get("url")
    if not isinstance(url, str):
        raise InvalidRequestError(f"the line needs a url; these are supported: {', '.join(_ROUTES)}", "url")
    # Files for Azure leave out the version.
    route = url if url in _ROUTES else f"/v1{url}"
    if route not in _ROUTES:
        raise InvalidRequestError(f"the url {url[:200]!r} is not supported; these are: {', '.join(_ROUTES)}", "url")
    return route


def body_of(fields: Json) -> Json:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise InvalidRequestError("the line needs a body, as a JSON object", "body")
    if body.get("stream") not in (None, False):
        raise InvalidRequestError("stream must be false or absent, since a line holds a whole answer", "stream")
    return body


def result_of(custom_id: CustomId | None, status: int, body: Json, ignored: str | None = None) -> Json:
    """`ignored` is what the server named as left out of the request."""
    response: Json = {"status_code": status, "request_id": f"treadle-batch-{uuid.uuid4().hex}", "body": None}
    error = None
    if status == HTTPStatus.OK:
        response["body"] = body
    else:
        # vLLM has the server's whole reply here, and OpenAI a code and a message. This serves the readers of both.
        cause = body["error"]
        error = {"code": cause.get("code", status), "message": cause["message"], **body}
    if ignored:
        response["ignored"] = ignored
    return {"custom_id": custom_id, "response": response, "error": error}
