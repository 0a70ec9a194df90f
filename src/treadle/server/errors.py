"""Every failure leaves the server in the shape of its route's protocol."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from treadle.errors import ContextOverflowError, EngineStateError, InvalidRequestError

logger = logging.getLogger("treadle")

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large"}


def route_path(scope: Scope) -> str:
    """The path without the prefix under which the app is mounted, as by Ray Serve's `route_prefix`."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "").rstrip("/"))


def speaks_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


class ApiError(Exception):
    """A failure with its HTTP status. `parameter` names the field at fault, if one is."""

    def __init__(
        self,
        status: int,
        message: str,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter
        self.headers = headers
        self.code = code or status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        details = {"details": {"error_code": self.code}} if isinstance(self.code, str) else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def body_for(self, path: str) -> dict[str, Any]:
        return self.anthropic_body() if speaks_anthropic(path) else self.body()

    def response(self, scope: Scope) -> JSONResponse:
        return JSONResponse(self.body_for(route_path(scope)), self.status, self.headers)


class _Overflow(ApiError):
    """Agents compact their history when they see these words of OpenAI's and Anthropic's, so they must stay."""

    def __init__(self, error: ContextOverflowError) -> None:
        message = f"This model's maximum context length is {error.context} tokens. However, {error}"
        super().__init__(400, message, error.parameter, code="context_length_exceeded")
        self._error = error

    def anthropic_body(self) -> dict[str, Any]:
        error = self._error
        return ApiError(
            400, f"prompt is too long: {error.num_tokens} tokens > {error.context} maximum"
        ).anthropic_body()


@contextmanager
def under_names(own_names: Mapping[str, str]) -> Iterator[None]:
    """An error about a sampling parameter names the field that the client sent for it."""
    try:
        yield
    except InvalidRequestError as error:
        if (name := error.parameter) is not None and name in own_names:
            error.args = (str(error).replace(name, own_names[name], 1),)
            error.parameter = own_names[name]
        raise


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextOverflowError():
            return _Overflow(error)
        case InvalidRequestError():
            return ApiError(400, str(error), error.parameter)
        case RequestValidationError():
            return _describe_validation([{**each, "loc": each["loc"][1:]} for each in error.errors()])
        case ValidationError():
            return _describe_validation(error.errors())
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case EngineStateError():
            return ApiError(503, str(error))
    logger.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log has the cause")


def _describe_validation(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    if not (first := problems[0]["loc"][:1]):
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    # Each branch of a union has its complaint. The one that got furthest into the value is the one that was meant.
    problem = max((each for each in problems if each["loc"][:1] == first), key=_progress)
    message = f"{'.'.join(_path_of(problem))} is invalid: {problem['msg']}".replace("is invalid: Value error, ", "")
    return ApiError(400, message, str(first[0]))


def _progress(problem: Mapping[str, Any]) -> tuple[list[int], bool]:
    """How far a branch got: to which entries of lists, and whether the value there at least had its type."""
    indices = [part for part in problem["loc"] if isinstance(part, int)]
    return indices, not problem["type"].endswith("_type")


def _path_of(problem: Mapping[str, Any]) -> list[str]:
    """Pydantic adds the name of the branch that it tried for a union."""
    first, *rest = map(str, problem["loc"])
    return [first, *(part for part in rest if part not in ("str", "int") and "[" not in part)]
