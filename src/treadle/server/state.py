"""What the requests of all a server's models share."""

import asyncio

from treadle.server.errors import ApiError
from treadle.server.held_bodies import HeldBodies
from treadle.server.preparing import Preparer
from treadle.server.settings import ServerSettings


class ServerState:
    def __init__(self, settings: ServerSettings) -> None:
        self.preparer = Preparer()
        self.held_bodies = HeldBodies(settings.max_held_body_bytes)
        self.is_draining = False
        # Set when a shutdown can wait no longer for the answers in progress.
        self.out_of_time = asyncio.Event()

    async def until_out_of_time(self) -> None:
        await self.out_of_time.wait()
        raise ApiError(503, "the server shut down before this answer was complete")
