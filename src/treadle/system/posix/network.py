"""What a server needs of the system."""

import sys

assert sys.platform != "win32"

import contextlib
import resource
import socket

# As uvicorn's `loop` takes it. The loop must have `add_reader`.
EVENT_LOOP = "auto"
HOW_TO_GET_MORE_DESCRIPTORS = "raise ulimit -n for more"
# The most that every system allows: it is macOS's OPEN_MAX.
_WANTED_DESCRIPTORS = 10_240
# For the rest of the process: its files, pipes and late imports.
_SPARE_DESCRIPTORS = 128


def raise_descriptor_limit() -> int:
    """Returns how many connections there is room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY:
        soft = wanted
    elif soft < wanted:
        # A sandbox may forbid it.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return soft - min(soft // 2, _SPARE_DESCRIPTORS)


def allow_prompt_restart(listener: socket.socket) -> None:
    """Lets it bind a port on which the connections of an earlier server still linger."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
