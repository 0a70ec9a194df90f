"""The console, and the streams that take its place."""

import io
import os
import shlex
import sys


def prepare_streams() -> None:
    """A pipe or a file gets the bytes that it would on other systems. The local code page lacks most characters."""
    encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(newline="\n")


def enable_line_editing() -> None:
    """The console does that itself."""


def split_typed(line: str) -> list[str]:
    """A backslash is a part of a path."""
    return [word.strip("\"'") for word in shlex.split(line, posix=False)]
