"""Bounds on a child process. Where the system does not enforce one, the parent does, by looking often."""

import os
from collections.abc import Callable
from functools import partial
from typing import Literal

# What a process can die for lack of.
Resource = Literal["time", "memory", "stack"]
# The child makes it and sends it to its parent, where it says whether the child has gone beyond its bound.
Watch = Callable[[], bool]


def watch_memory(num_bytes: int) -> Watch:
    """For so many more than this process has now."""
    return partial(_has_more_than, os.getpid(), _resident_bytes(os.getpid()) + num_bytes)


def _has_more_than(process_id: int, num_bytes: int) -> bool:
    return _resident_bytes(process_id) > num_bytes


def _resident_bytes(process_id: int) -> int:
    import psutil

    try:
        return psutil.Process(process_id).memory_info().rss
    # It has just ended.
    except psutil.Error:
        return 0
