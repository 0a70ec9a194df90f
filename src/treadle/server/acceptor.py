"""Accepts connections, and makes room for new ones when file descriptors run short.

An event loop's own server accepts until there is no descriptor left. Then asyncio stops for a second, and uvloop drops
all who are waiting.
"""

import asyncio
import heapq
import logging
import socket

from treadle.server.connection import Connection, HttpFactory
from treadle.system import network

logger = logging.getLogger("treadle")

_BACKLOG = 2048
# A new connection has this long to send its headers, before it may have to make way.
_LEAST_IDLE_SECONDS = 0.2
# With very little room it has less, so that a queue of silent clients still moves this fast.
_SILENT_CLIENTS_PER_SECOND = 320
# As a last resort, a request makes way whose client has stopped sending or reading for this long.
_LEAST_SILENT_SECONDS = 1.0
# Choosing whom to close takes a look at every connection, so this share of them goes at once.
_SHARE_TO_CLOSE = 1 / 4
_RETRY_SECONDS = 0.02


class Acceptor:
    """Keeps at most `capacity` connections open. Further clients wait in the listener's queue until there is room."""

    def __init__(self, listener: socket.socket, make_http: HttpFactory, capacity: int, timeout: float) -> None:
        self._listener = listener
        self._make_http = make_http
        self._capacity = capacity
        self._timeout = timeout
        self._least_idle_seconds = min(_LEAST_IDLE_SECONDS, capacity / _SILENT_CLIENTS_PER_SECOND)
        self._loop = asyncio.get_running_loop()
        self._connections: set[Connection] = set()
        self._openings: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._resume()

    async def stop(self) -> None:
        """The connections that are open stay so."""
        self._loop.remove_reader(self._listener.fileno())
        if self._retry:
            self._retry.cancel()
        await asyncio.gather(*self._openings)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """The loop calls it again and again, for as long as a client is waiting."""
        if len(self._connections) >= self._capacity:
            logger.warning("all %d connections are in use; %s", self._capacity, network.HOW_TO_GET_MORE_DESCRIPTORS)
            self._make_room()
            return
        for _ in range(min(self._capacity - len(self._connections), _BACKLOG)):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Something else has taken the spare descriptors.
                logger.warning("cannot accept a connection: %s", error)
                self._make_room()
                return
            connection = Connection(self._make_http, self._timeout, self._connections.discard)
            self._connections.add(connection)
            opening = self._loop.create_task(self._open(connection, client))
            self._openings.add(opening)
            opening.add_done_callback(self._openings.discard)

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client)
        # The client has left already.
        except OSError:
            self._connections.discard(connection)
            client.close()

    def _make_room(self) -> None:
        """Nothing is closed at once: if the loop was held up, an idle connection's request may lie unread."""
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._close_and_resume, self._least_missed())

    def _close_and_resume(self, chosen: set[Connection]) -> None:
        if chosen:
            for connection in chosen & self._least_missed():
                connection.abort()
        self._resume()

    def _least_missed(self) -> set[Connection]:
        count = 1 + int(len(self._connections) * _SHARE_TO_CLOSE)
        idle = [each for each in self._connections if each.idle_seconds() > 0]
        if overdue := [each for each in idle if each.idle_seconds() >= self._least_idle_seconds]:
            return set(heapq.nlargest(count, overdue, key=Connection.idle_seconds))
        stalled = [each for each in self._connections if each.silent_seconds() >= _LEAST_SILENT_SECONDS]
        # A slow upload looks the same, so they are spared while the idle ones are the greater part of the trouble.
        if len(stalled) <= len(idle):
            return set()
        return set(heapq.nlargest(count, stalled, key=Connection.silent_seconds))
