"""Shows how far a download is, in bytes: as a bar on a terminal, and otherwise as a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from treadle.cli.tables import printable, size_text

_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def download_progress(title: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many bytes are there."""
    earlier = f", of which {size_text(done)} are there already" if done else ""
    print(f"downloading {printable(title)}: {size_text(total)}{earlier}", file=sys.stderr)
    with (_bar if sys.stderr.isatty() else _lines)(total, done) as show:
        yield show


@contextlib.contextmanager
def _bar(total: int, done: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as progress:
        task = progress.add_task("", total=total, completed=done)
        yield lambda done: progress.update(task, completed=done)


@contextlib.contextmanager
def _lines(total: int, done: int) -> Iterator[Callable[[int], None]]:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def show(done: int) -> None:
        nonlocal next_line
        if time.monotonic() >= next_line:
            print(f"{size_text(done)} of {size_text(total)} ({100 * done // total}%)", file=sys.stderr)
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    yield show
