"""A progress bar on standard error, drawn only on a terminal or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total: int | None, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many of the total are done."""
    # The import takes 50 ms, which a first request would feel.
    if not shown:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    disable = not (console.is_terminal or console.is_jupyter)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=disable, redirect_stdout=False, refresh_per_second=2) as progress:
        task = progress.add_task(title, total=total)
        yield lambda done: progress.update(task, completed=done)
