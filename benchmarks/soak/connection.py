"""A client of HTTP/1.1 that can leave at any point. httpx cannot, and would take as much CPU time as the server."""

import asyncio
import json
import socket
import struct
from typing import Literal, NamedTuple

from benchmarks.soak.cases import Json

Stage = Literal["sending", "waiting", "reading"]


class Leaving(NamedTuple):
    stage: Stage
    # The share of the request that is sent, the seconds that are waited, or the chunks that are read.
    amount: float
    # Whether the connection is reset, and not closed in good order.
    is_abrupt: bool


class Reply(NamedTuple):
    status: int
    content: bytes


class Connection:
    """It connects when it has to, and is kept alive between requests."""

    def __init__(self, url: str) -> None:
        self._port = int(url.rpartition(":")[2])
        self._writer: asyncio.StreamWriter | None = None

    async def post(self, path: str, body: Json | bytes, leaving: Leaving | None = None) -> Reply | None:
        """None if the client has left before the end of the reply."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        message = f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content
        if not self._writer or self._reader.at_eof():
            self.close()
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        stage, amount, is_abrupt = leaving or (None, 0, False)
        reply = None
        try:
            if stage == "sending":
                self._writer.write(message[: int(amount * len(message))])
                await asyncio.sleep(0.002)
            else:
                self._writer.write(message)
                async with asyncio.timeout(amount if stage == "waiting" else None):
                    reply = await self._read(most_chunks=amount if stage == "reading" else None)
        except TimeoutError:
            pass
        finally:
            if not reply:
                self.close(is_abrupt)
        return reply

    def close(self, is_abrupt: bool = False) -> None:
        if writer := self._writer:
            if is_abrupt and not writer.is_closing():
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.close()
        self._writer = None

    async def _read(self, most_chunks: float | None) -> Reply | None:
        head = await self._reader.readuntil(b"\r\n\r\n")
        status = int(head[9:12])
        if length := head.partition(b"content-length: ")[2]:
            return Reply(status, await self._reader.readexactly(int(length.partition(b"\r")[0])))
        chunks = []
        while len(chunks) != most_chunks:
            size = int(await self._reader.readline(), 16)
            chunks.append((await self._reader.readexactly(size + 2))[:size])
            if not size:
                return Reply(status, b"".join(chunks))
        return None
