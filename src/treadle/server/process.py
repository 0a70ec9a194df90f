"""Runs the server until a signal arrives or the engine dies."""

import asyncio
import ipaddress
import logging
import math
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from treadle.errors import ConfigError
from treadle.server.acceptor import Acceptor
from treadle.server.app import create_app
from treadle.server.catalog.catalog import Catalog
from treadle.server.connection import KEEP_ALIVE_SECONDS, ConnectionWatcher
from treadle.server.rebinding import RebindingGuard
from treadle.server.repeated_logs import bounded_repeats
from treadle.system import network

logger = logging.getLogger("treadle")

# Before the process ends, clients get this long to see an error event, or a failing /health.
_GRACE_SECONDS = 2
_MAX_HEADER_BYTES = 256 << 10


def bind(host: str, port: int) -> socket.socket:
    """Claims the port without listening, so that a clash shows before the model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        network.allow_prompt_restart(listener)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    return listener


class Server(uvicorn.Server):
    """uvicorn, with our own care of connections, and a shutdown that lets the answers in progress finish."""

    def __init__(self, catalog: Catalog) -> None:
        self._app = create_app(catalog)
        config = uvicorn.Config(
            ConnectionWatcher(self._app),
            log_level="warning",
            lifespan="off",
            loop=network.EVENT_LOOP,
            # uvicorn's other parser, httptools, keeps headers of any size in memory.
            http="h11",
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            ws="none",
            date_header=False,
            timeout_keep_alive=max(KEEP_ALIVE_SECONDS, math.ceil(catalog.settings.connection_timeout)),
            timeout_graceful_shutdown=math.ceil(catalog.settings.shutdown_timeout) + _GRACE_SECONDS,
        )
        super().__init__(config)
        self._catalog = catalog
        self._leave = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Takes one socket, from `bind`."""
        (self._listener,) = sockets or []
        with bounded_repeats():
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._catalog.settings
        host, port = self._listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_loopback and not settings.api_key:
            self._app.add_middleware(RebindingGuard, port=port, allowed_origins=settings.allowed_origins)
        capacity = network.raise_descriptor_limit()
        self._acceptor = Acceptor(self._listener, self._make_http, capacity, settings.connection_timeout)
        # With no sockets, uvicorn accepts nothing itself.
        await super().startup(sockets=[])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._acceptor.stop()
        await super().shutdown(sockets)
        await self._catalog.residency.until_settled()

    def _make_http(self, state: dict[str, Any]) -> asyncio.Protocol:
        protocol_class: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        return protocol_class(config=self.config, server_state=self.server_state, app_state=state)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, and a second ends the answers that are left."""
        if self._loop:
            event = self._catalog.state.out_of_time if self.should_exit else self._leave
            self._loop.call_soon_threadsafe(event.set)
        self.should_exit = True

    async def main_loop(self) -> None:
        """Sleeps on an event, where uvicorn's own would wake ten times a second."""
        self._loop = loop = asyncio.get_running_loop()
        await self.on_tick(0)
        host, port = self._listener.getsockname()[:2]
        sole_service = self._catalog.sole_service
        if sole_service is None or sole_service.engine.front_end.pools:
            for line in self._catalog.describe():
                logger.info("%s", line)
        logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        if sole_service:
            engine_stopped = asyncio.wrap_future(sole_service.llm.engine_thread.stopped)
            engine_stopped.add_done_callback(lambda _: loop.call_later(_GRACE_SECONDS, self._leave.set))
        if not self.should_exit:
            await self._leave.wait()
        self._catalog.begin_shutdown()
        loop.call_later(self._catalog.settings.shutdown_timeout, self._catalog.state.out_of_time.set)
