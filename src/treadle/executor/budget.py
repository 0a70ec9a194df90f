"""What a load may use: the machines that its ranks run on, and what other engines hold there."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# With this many bytes, a plan has the largest cache that could be of use.
ENDLESS_MEMORY = 1 << 60


@dataclass(frozen=True, kw_only=True)
class AddressSpace:
    """What `ulimit -v` leaves to a process. Every mapping counts against it, even if its pages are never touched."""

    free_bytes: int
    # What a new thread maps for its stack.
    stack_bytes: int
    # The machine's logical CPUs, by which libraries choose their numbers of threads.
    num_cpus: int
    # When a cache is replaced: what the old one has mapped. It is a part of `free_bytes`.
    old_cache_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one rank finds where it runs."""

    host: str
    process_id: int
    cores: int
    # "cpu" for the host's RAM, or else what tells one GPU from the host's others.
    device: str
    # For RAM, all that the machine or the container has. For a GPU, what was free before the load.
    memory_bytes: int
    # None if there is no limit.
    address_space: AddressSpace | None = None

    @property
    def uses_ram(self) -> bool:
        return self.device == "cpu"


@dataclass(frozen=True)
class MemoryBudget:
    """All that a plan knows of the world."""

    # One for each rank.
    resources: tuple[Resources, ...]
    # By host, the RAM that the other engines of this process have planned for.
    other_engines_bytes: Mapping[str, int] = field(default_factory=dict)
