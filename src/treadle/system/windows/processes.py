"""Signals, and Python processes that work for this one."""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import msvcrt
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Pipe, PipeConnection
from typing import Any

from treadle.system.bounds import Resource, Watch
from treadle.system.windows import api

# Ctrl-Break. Nothing sends SIGTERM here, and a process that is terminated cannot react.
STOP_SIGNAL = signal.SIGBREAK
_LACKS: dict[int, Resource] = {
    # The two ways in which `abort` ends a process. Rust aborts when it is refused memory.
    3: "memory",
    0xC000_0409: "memory",
    # A stack overflow, and an access violation.
    0xC000_00FD: "stack",
    0xC000_0005: "stack",
}
_THREAD_QUERY_LIMITED_INFORMATION = 0x800
_TICKS_PER_SECOND = 10**7

Connection = PipeConnection


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """There are no forks."""


def start_child(program: str, arguments: Sequence[str], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        os.set_handle_inheritable(theirs.fileno(), True)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, f"{theirs.fileno()},{os.getpid()}", *arguments],
            stdin=subprocess.DEVNULL,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            **options,
        )
    return process, ours


def connect_to_parent() -> Connection:
    # A group of its own keeps Ctrl-C from a process, but not this.
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    return PipeConnection(int(sys.argv[1].partition(",")[0]))


def end_with_parent() -> None:
    """Waiting in a read of standard input would block every thread that loads a DLL."""
    try:
        parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(sys.argv[1].partition(",")[2]))
        _winapi.WaitForSingleObject(parent, _winapi.INFINITE)
    finally:
        os._exit(0)


def expect_crashes() -> None:
    """No dialog appears."""
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)


def limit_cpu_time(seconds: float) -> Watch | None:
    """A job object could, but Windows looks at those only every few seconds."""
    return partial(_has_run_for, threading.get_native_id(), time.thread_time() + seconds)


def _has_run_for(thread_id: int, seconds: float) -> bool:
    created, ended, kernel, user = (ctypes.c_uint64() for _ in range(4))
    try:
        thread = api.OpenThread(_THREAD_QUERY_LIMITED_INFORMATION, False, thread_id)
    # It has just ended.
    except OSError:
        return False
    try:
        api.GetThreadTimes(thread, *map(ctypes.byref, (created, ended, kernel, user)))
    finally:
        api.CloseHandle(thread)
    return kernel.value + user.value > seconds * _TICKS_PER_SECOND


def lift_cpu_limit() -> None:
    pass


def lack_shown_by(status: int) -> Resource | None:
    return _LACKS.get(status)
