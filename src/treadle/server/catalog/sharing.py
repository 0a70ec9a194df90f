"""Divides one budget of memory among models. It is done once, so a model has the same context whenever it is loaded."""

from collections.abc import Sequence
from typing import NamedTuple

# Other programs need RAM too.
_GREATEST_DEFAULT_SHARE = 0.8


class Need(NamedTuple):
    """What one model takes, in bytes."""

    # All but its cache.
    fixed: int
    # The sizes of cache that it cannot do without, that it should have, and beyond which it gains nothing.
    least_cache: int
    usual_cache: int
    most_cache: int
    is_pinned: bool


def default_budget(needs: Sequence[Need], ram_bytes: int) -> int:
    """As for one engine, it is what the models need and half of the RAM that is then spare."""
    needed = sum(need.fixed + need.usual_cache for need in needs)
    return min((needed + ram_bytes) // 2, int(_GREATEST_DEFAULT_SHARE * ram_bytes))


def share_caches(needs: Sequence[Need], room_bytes: int) -> list[int | None]:
    """The size of each model's cache, or None for a model that does not fit.

    If all fit at once, their caches grow evenly into what is spare. Otherwise they take turns with their usual caches,
    and one that would not fit beside the pinned models gets a smaller one.
    """
    caches: list[int | None] = [None] * len(needs)
    room_beside_pinned = room_bytes
    for index in sorted(range(len(needs)), key=lambda each: not needs[each].is_pinned):
        need = needs[index]
        cache = min(need.usual_cache, room_beside_pinned - need.fixed)
        if cache >= need.least_cache:
            caches[index] = cache
            room_beside_pinned -= need.fixed + cache if need.is_pinned else 0

    fitting = {index: cache for index, cache in enumerate(caches) if cache is not None}
    spare_bytes = room_bytes - sum(needs[index].fixed + cache for index, cache in fitting.items())
    # Those that want least come first, and leave the rest of their shares to the others.
    by_appetite = sorted(fitting, key=lambda index: needs[index].most_cache - fitting[index])
    for num_left, index in zip(range(len(fitting), 0, -1), by_appetite, strict=True):
        growth = max(0, min(spare_bytes // num_left, needs[index].most_cache - fitting[index]))
        caches[index] = fitting[index] + growth
        spare_bytes -= growth
    return caches
