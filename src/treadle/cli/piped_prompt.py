"""Takes a prompt from standard input.

Beside a PROMPT it is read only if asked for. It may be meant for somebody else then, such as the `while read` loop
around the command, or be a pipe that nobody will write to.
"""

import logging
import os
import stat
import sys
from typing import Annotated

import typer

from treadle.errors import InvalidRequestError

logger = logging.getLogger("treadle")

StdinFlag = Annotated[
    bool | None,
    typer.Option(
        "--stdin/--no-stdin",
        help="Put standard input before the prompt. By default it is read only if there is no PROMPT.",
        show_default=False,
    ),
]

_STDIN = 0
# Several times what a context of a million tokens holds.
_MAX_BYTES = 32 << 20


def with_piped_text(prompt: str | None, wanted: bool | None) -> str | None:
    """The piped text comes first. `wanted` is the flag. None if there is neither."""
    if wanted is None and _is_piped():
        wanted = prompt is None
        if not wanted:
            logger.warning("standard input is not read beside a PROMPT; --stdin reads it, and --no-stdin hides this")
    if not wanted:
        return prompt
    text = _read()
    if not text.strip():
        if prompt:
            return prompt
        raise InvalidRequestError("the prompt is empty: standard input has no text, and no PROMPT is given")
    return f"{text}\n\n{prompt}" if prompt else text


def _is_piped() -> bool:
    """A terminal and /dev/null are not."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(_STDIN).st_mode)


def _read() -> str:
    data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_BYTES:
        raise InvalidRequestError(f"standard input has more than {_MAX_BYTES >> 20} MiB, which no prompt can hold")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    # UTF-16 without a BOM is valid UTF-8, with zeros.
    if "\0" in text:
        raise InvalidRequestError("standard input is not text in UTF-8; convert it, or give an image with --image")
    # As in a shell's $(...), the line ends that `echo` and editors add are no part of the text.
    return text.replace("\r\n", "\n").rstrip("\n")
