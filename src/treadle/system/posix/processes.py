"""Forks, signals, and Python processes that work for this one."""

import sys

assert sys.platform != "win32"

import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Connection as Connection
from multiprocessing.connection import Pipe
from typing import Any

from treadle.system.bounds import Resource, Watch

# What a service manager sends to end a process in order.
STOP_SIGNAL = signal.SIGTERM
_LACKS: dict[int, Resource] = {
    signal.SIGPROF: "time",
    # Rust aborts when it is refused memory.
    signal.SIGABRT: "memory",
    signal.SIGSEGV: "stack",
    signal.SIGBUS: "stack",
}

register_at_fork = os.register_at_fork


def start_child(program: str, arguments: Sequence[str], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """Runs Python's source, which finds its parent through `sys.argv[1]`. The options are those of `Popen`.

    The child does not get the terminal's Ctrl-C, which may mean only the end of an answer.
    """
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-c", program, str(theirs.fileno()), *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True, **options
        )
    return process, ours


def connect_to_parent() -> Connection:
    """For the child's main thread."""
    return Connection(int(sys.argv[1]))


def end_with_parent() -> None:
    """Waits for the parent to end, in whatever way, and then ends this process."""
    os.read(0, 1)
    os._exit(0)


def expect_crashes() -> None:
    """For the main thread of a child whose crash is an answer. It leaves no core dump, and its timer can end it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def limit_cpu_time(seconds: float) -> Watch | None:
    """For the one thread of a process that is at work. None if the system enforces it."""
    # Nothing handles its signal, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    return None


def lift_cpu_limit() -> None:
    signal.setitimer(signal.ITIMER_PROF, 0)


def lack_shown_by(status: int) -> Resource | None:
    """What a child with this exit status has run out of. `os.abort` counts as a lack of memory."""
    return _LACKS.get(-status)
