"""Lets large bodies through one at a time. Parsing and tokenising one can take a hundred times its size in memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LARGE_BODY_BYTES = 1 << 20
_HELD = "treadle.large_body"
_TAKE_TURN = "treadle.large_body.take_turn"


def let_next_in(scope: Scope) -> None:
    """Says that this request is prepared. It does nothing for a small body."""
    scope[_HELD].close()


@contextlib.asynccontextmanager
async def stepping_aside(scope: Scope) -> AsyncIterator[None]:
    """For a long wait before the request is prepared. Afterwards a large body waits for another turn."""
    let_next_in(scope)
    yield
    if take_turn := scope.get(_TAKE_TURN):
        await take_turn()


class LargeBodies:
    """ASGI middleware that stands behind `Guard`, which hands the whole body on in one message."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def take_turn() -> None:
            await self._lock.acquire()
            scope[_HELD].callback(self._lock.release)

        async def receive_when_free() -> Message:
            message = await receive()
            if len(message.get("body", b"")) > _LARGE_BODY_BYTES:
                scope[_TAKE_TURN] = take_turn
                await take_turn()
            return message

        async def send_after_release(message: Message) -> None:
            # The client may be slow to read.
            let_next_in(scope)
            await send(message)

        with contextlib.ExitStack() as scope[_HELD]:
            await self._app(scope, receive_when_free, send_after_release)
