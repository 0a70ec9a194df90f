"""What macOS and Windows have in common: none of the controls over nodes and address space that Linux has."""

from treadle.system.bounds import watch_memory

limit_memory = watch_memory


def numa_nodes() -> list[set[int]]:
    return []


def keep_thread_on(cpus: set[int]) -> None:
    pass


def address_space() -> tuple[int, int, int] | None:
    return None


def stop_new_malloc_arenas() -> None:
    pass


def release_free_memory() -> None:
    pass
