"""What a server needs of the system."""

import asyncio
import socket

EVENT_LOOP = f"{__name__}:new_event_loop"
HOW_TO_GET_MORE_DESCRIPTORS = "Windows allows no more"
# Python's `select` takes 512 sockets. The listener and the loop need some.
_MAX_CONNECTIONS = 500
_SECONDS_BETWEEN_WAKES = 0.1


def new_event_loop() -> asyncio.AbstractEventLoop:
    """The default loop cannot say that a client is waiting without accepting it."""
    loop = asyncio.SelectorEventLoop()

    def wake() -> None:
        """Ctrl-C does not interrupt `select`."""
        loop.call_later(_SECONDS_BETWEEN_WAKES, wake)

    wake()
    return loop


def raise_descriptor_limit() -> int:
    return _MAX_CONNECTIONS


def allow_prompt_restart(listener: socket.socket) -> None:
    """That is the default. SO_REUSEADDR would let it share the port of a server that is running."""
