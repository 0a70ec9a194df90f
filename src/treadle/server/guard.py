"""Checks the key and the body before any route sees a request.

It is plain ASGI: Starlette's BaseHTTPMiddleware would hide a client's disconnection from the routes.
"""

import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.errors import ApiError, route_path
from treadle.server.held_bodies import HeldBodies, Hold
from treadle.server.json_body import read_json_body

_OPEN_PATHS = ("/health", "/", "/docs")
# A browser fetches a page's scripts and styles before anyone can type a key.
OPEN_FOLDER = "/static/"
_CONVERSATION_PATHS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
)


class Guard:
    """Refuses a wrong key, and a body that is too large or is not JSON. The routes get the body that it has read."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_values: int, held_bodies: HeldBodies) -> None:
        self._app = app
        self._api_key = api_key
        self._max_body_values = max_body_values
        self._held_bodies = held_bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with self._held_bodies.holding(scope) as hold:
            return await self._serve(scope, receive, send, hold if route_path(scope) in _CONVERSATION_PATHS else None)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, hold: Hold | None) -> None:
        body = b""
        try:
            if route_path(scope) not in _OPEN_PATHS and not route_path(scope).startswith(OPEN_FOLDER):
                self._check_key(Headers(scope=scope))
                if _has_route(scope):
                    body = await read_json_body(Request(scope, receive), self._max_body_values, hold)
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if not self._api_key:
            return
        # Anthropic's clients have a header of their own.
        keys = [headers.get("x-api-key", "")]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            keys.append(token)
        if not any(secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in keys):
            raise ApiError(401, "the API key is missing or wrong", headers={"WWW-Authenticate": "Bearer"})


def _has_route(scope: Scope) -> bool:
    """Otherwise the answer is 404 or 405, whatever the body holds."""
    return any(route.matches(dict(scope))[0] == Match.FULL for route in scope["app"].routes)
