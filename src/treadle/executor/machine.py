"""The cores and the memory that this process may use. `treadle.system` finds them out on each system."""

from treadle.executor.budget import AddressSpace
from treadle.system import host

numa_nodes = host.numa_nodes
release_free_memory = host.release_free_memory
stop_new_malloc_arenas = host.stop_new_malloc_arenas
usable_cores = host.usable_cores
usable_memory = host.usable_memory
yield_to_other_threads = host.yield_to_other_threads


def address_space() -> AddressSpace | None:
    """What `ulimit -v` leaves to this process now. None if there is no limit."""
    if (space := host.address_space()) is None:
        return None
    free_bytes, stack_bytes, num_cpus = space
    return AddressSpace(free_bytes=free_bytes, stack_bytes=stack_bytes, num_cpus=num_cpus)
