"""Every failure leaves the server in the shape of its route's protocol."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from treadle.errors import EngineStateError, InvalidRequestError

logger = logging.getLogger("treadle")

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, parameter: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.headers = status, parameter, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.status}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = "request_too_large" if self.status == 413 else "api_error" if self.status >= 500 else None
        return {"type": "error", "error": {"type": kind or self.body()["error"]["type"], "message": str(self)}}

    def response(self, scope: Scope) -> JSONResponse:
        is_anthropic = scope["path"].startswith("/v1/messages")
        return JSONResponse(self.anthropic_body() if is_anthropic else self.body(), self.status, self.headers)


@contextmanager
def under_names(own_names: Mapping[str, str]) -> Iterator[None]:
    """An error about a sampling parameter names the field that the client sent for it."""
    try:
        yield
    except InvalidRequestError as error:
        if (name := error.parameter) is None or name not in own_names:
            raise
        raise InvalidRequestError(str(error).replace(name, own_names[name], 1), own_names[name]) from None


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequestError():
            return ApiError(400, str(error), error.parameter)
        case RequestValidationError():
            return _describe_validation(error.errors()[0], error.errors()[0]["loc"][1:])
        case ValidationError():
            return _describe_validation(error.errors()[0], error.errors()[0]["loc"])
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case EngineStateError():
            return ApiError(503, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log has the cause")


def _describe_validation(problem: Mapping[str, Any], location: Iterable[object]) -> ApiError:
    path = list(map(str, location))
    if not path:
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    # Pydantic adds the name of the branch that it tried for a union.
    field = ".".join(part for part in path if part not in ("str", "int") and "[" not in part) or path[0]
    cause = "is not supported" if problem["type"] == "extra_forbidden" else f"is invalid: {problem['msg']}"
    return ApiError(400, f"{field} {cause}".replace("is invalid: Value error, ", ""), path[0])
