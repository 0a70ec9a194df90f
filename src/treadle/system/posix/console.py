"""The terminal, and the streams that take its place."""

import sys

assert sys.platform != "win32"

import shlex


def prepare_streams() -> None:
    """For the start of a command. Here the locale says how text is encoded."""


def enable_line_editing() -> None:
    """For `input`."""
    import readline  # noqa: F401


def split_typed(line: str) -> list[str]:
    """The words of a line that is quoted as the terminal quotes the name of a file. It may raise ValueError."""
    return shlex.split(line)
