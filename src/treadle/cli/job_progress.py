"""Shows how far a run over a file is: as a bar on a terminal, and otherwise as a line in the log now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from treadle.progress import progress_bar

_SECONDS_BETWEEN_REPORTS = 30.0


@contextlib.contextmanager
def job_progress(title: str, noun: str, total: int | None, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many are done. A pipe has no total."""
    with progress_bar(title, total, shown) as show:
        next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS

        def report(done: int) -> None:
            nonlocal next_report
            show(done)
            if time.monotonic() >= next_report and not sys.stderr.isatty():
                print(f"{done}{'' if total is None else f' of {total}'} {noun} done", file=sys.stderr)
                next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS

        yield report
