"""Takes a prompt from standard input.

Beside a PROMPT, standard input may be meant for somebody else, such as the `while read` loop around the command, or be
a pipe that nobody will write to. So it is then read only if it was set up for this command alone, and has text soon.
"""

import contextlib
import logging
import os
import select
import stat
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle.errors import InvalidRequestError

logger = logging.getLogger("treadle")

StdinFlag = Annotated[
    bool | None,
    typer.Option(
        "--stdin/--no-stdin",
        help="Put standard input before the prompt. By default, if it is piped to this command alone.",
        show_default=False,
    ),
]

_STDIN = 0
# For the first text from the command before this one in a pipeline.
_PATIENCE_SECONDS = 3.0
# Several times what a context of a million tokens holds.
_MAX_BYTES = 32 << 20


def with_piped_text(prompt: str | None, wanted: bool | None) -> str | None:
    """The piped text comes first, as in `ollama run` and `llm`. `wanted` is the flag. None if there is neither."""
    if wanted is None:
        wanted = _is_piped() and (prompt is None or _is_for_this_command())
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


def _is_for_this_command() -> bool:
    status = os.fstat(_STDIN)
    # Node.js and some sshd give a child one of a pair of sockets, and the system does not say who has the other.
    parents_use = _use_by_parent(status) or ("writes" if stat.S_ISSOCK(status.st_mode) else None)
    is_begun = stat.S_ISREG(status.st_mode) and os.lseek(_STDIN, 0, os.SEEK_CUR) > 0
    if parents_use == "reads" or is_begun:
        if _has_unread_bytes(status):
            logger.warning("standard input is left unread, since another program may need it; --stdin would read it")
        return False
    # A program that starts this one has had all of its start-up in which to write.
    if select.select([_STDIN], [], [], 0 if parents_use else _PATIENCE_SECONDS)[0]:
        return True
    if not parents_use:
        logger.warning("standard input is left unread, since it is silent; --stdin would wait for it")
    return False


def _use_by_parent(status: os.stat_result) -> Literal["reads", "writes"] | None:
    """A shell closes its ends of a pipeline, and keeps a loop's input open. If the system does not say, it may read."""
    use: Literal["writes"] | None = None
    try:
        for link in Path(f"/proc/{os.getppid()}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(link.stat(), status):
                    # The link's own permissions say how the file was opened.
                    if link.lstat().st_mode & stat.S_IRUSR:
                        return "reads"
                    use = "writes"
    except OSError:
        return "reads"
    return use


def _has_unread_bytes(status: os.stat_result) -> bool:
    if stat.S_ISREG(status.st_mode):
        return os.lseek(_STDIN, 0, os.SEEK_CUR) < status.st_size
    poll = select.poll()
    poll.register(_STDIN, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(0))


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
