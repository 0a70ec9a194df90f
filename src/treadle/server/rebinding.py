"""Keeps foreign web pages away from a loopback server that has no key.

In DNS rebinding, a page from http://foreign.example:8000 has its own name point to 127.0.0.1. To the browser, the
server is then the page's own origin, so CORS does not apply. That only works with a name, and at the server's own port.
`Host` cannot tell, since programs and proxies use foreign names too. But only a browser sends `Origin`.
"""

import ipaddress
import logging
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.guard import OPEN_FOLDER

logger = logging.getLogger("treadle")

_DEFAULT_PORTS = {"http": 80, "https": 443}


class RebindingGuard:
    """ASGI middleware that refuses a page whose origin is a foreign name at this port."""

    def __init__(self, app: ASGIApp, port: int, allowed_origins: Sequence[str]) -> None:
        self._app = app
        self._port = port
        self._allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = _origin_of(Headers(scope=scope))
        # A browser sends `Origin` for a page's modules too. Without them, the chat page could not show the refusal.
        if origin is None or scope["path"].startswith(OPEN_FOLDER) or self._may_call(origin):
            return await self._app(scope, receive, send)
        message = (
            f"a page from {origin[:200]!r} may not call this server, as it could be DNS rebinding;"
            " if the page is yours, name it in --allowed-origins, or set --api-key"
        )
        logger.warning("%s", message)
        return await ApiError(403, message).response(scope)(scope, receive, send)

    def _may_call(self, origin: str) -> bool:
        if origin in self._allowed_origins or "*" in self._allowed_origins:
            return True
        try:
            parts = urlsplit(origin)
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        # No browser writes such an origin.
        except ValueError:
            return True
        return port != self._port or not _is_foreign_name(parts.hostname or "")


def _origin_of(headers: Headers) -> str | None:
    origin = headers.get("origin")
    # A page can hide its origin with a referrer policy. It can then read only the replies of its own host.
    return f"http://{headers.get('host', '')}" if origin == "null" else origin


def _is_foreign_name(host: str) -> bool:
    """Whether someone else's DNS server says where it points."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] != "localhost"
    return False
