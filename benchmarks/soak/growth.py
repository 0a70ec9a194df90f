"""What the server holds at rest, and the rule by which that counts as growing.

A reading is taken after each round, with no client connected and the same models in memory. Pools of threads and of
processes shrink and swell from one reading to the next. So the median of each later tenth is compared with the highest
reading of the first tenth. Counts may not pass it at all, and memory by no more than 2%.
"""

import contextlib
from statistics import median

import psutil

Reading = dict[str, float]

_ALLOWED_RATIOS = {"server_mb": 1.02, "children_mb": 1.02, "descriptors": 1, "threads": 1, "processes": 1}


def take_reading(server: psutil.Process) -> Reading:
    """Memory is resident memory. The counts are of the server and its children together."""
    held = []
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            held.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
    megabytes, descriptors, threads = zip(*held, strict=True)
    return {
        "server_mb": round(megabytes[0], 1),
        "children_mb": round(sum(megabytes[1:]), 1),
        "descriptors": sum(descriptors),
        "threads": sum(threads),
        "processes": len(held),
    }


def tenths(readings: list[Reading]) -> dict[str, list[float]]:
    """For each measure, the highest reading of the first tenth, and then the median of each of the others."""
    size = len(readings) // 10
    figures = {}
    for measure in _ALLOWED_RATIOS:
        first, *later = ([each[measure] for each in readings[at : at + size]] for at in range(0, len(readings), size))
        figures[measure] = [max(first), *map(median, later)]
    return figures


def growth(readings: list[Reading]) -> list[str]:
    return [
        f"{measure} grew from {highest:g} to {max(medians):g}"
        for measure, (highest, *medians) in tenths(readings).items()
        if max(medians) > highest * _ALLOWED_RATIOS[measure]
    ]
