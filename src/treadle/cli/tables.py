"""Plain tables and round figures. A name is never cut or wrapped, so it can be copied or piped."""

import re
import time
from collections.abc import Collection, Sequence

_AGES = (("year", 365 * 86400), ("month", 30 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60))


def print_table(rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> None:
    """The columns of the numbers in `numeric` are aligned on the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (each.rjust(widths[at]) if at in numeric else each.ljust(widths[at]) for at, each in enumerate(row))
        print("  ".join(cells).rstrip())


def printable(text: str) -> str:
    """For what a model's publisher wrote. A terminal would obey the control characters in it."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def size_text(num_bytes: int) -> str:
    if num_bytes >= 999.5e6:
        return f"{num_bytes / 1e9:.1f} GB"
    if num_bytes >= 999.5e3:
        return f"{num_bytes / 1e6:.{0 if num_bytes >= 10e6 else 1}f} MB"
    return f"{num_bytes / 1e3:.0f} kB" if num_bytes >= 1000 else f"{num_bytes} B"


def count_text(count: int) -> str:
    """As models are named."""
    if count >= 999.5e6:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count >= 10e6 else f"{count:,}"


def age_text(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for unit, length in _AGES:
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' if count > 1 else ''} ago"
    return "just now"
