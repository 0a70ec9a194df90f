"""What every kind of cache offers, so that the kinds can be combined."""

import sys
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix

# The room of a table whose size does not depend on the number of tokens.
UNLIMITED = sys.maxsize


class BlockCopy(NamedTuple):
    """A block whose values the back end has to copy before the next step."""

    source: int
    target: int
    # Whether the two are blocks of the layers with a sliding window.
    windowed: bool


class Table(ABC):
    """What one sequence holds in one pool.

    `SequenceCache` calls these methods on each of a sequence's tables. Within `resume`, `extend`, `keep_drafts` and
    `truncate`, `prefix.num_tokens` is still the old position: it moves once all the tables have been called.
    """

    def __init__(self, pool: Pool, prefix: Prefix) -> None:
        self.pool = pool
        self.prefix = prefix

    # How much it holds and needs.

    @property
    @abstractmethod
    def num_held(self) -> int:
        """The entries of the pool that it holds."""

    @abstractmethod
    def num_lacking(self, length: int) -> int:
        """The further entries that it needs for a sequence of this length."""

    @abstractmethod
    def room(self) -> int:
        """How many more tokens it could take, with the entries that are free."""

    def limit_chunk(self, count: int) -> int:
        """Returns `count`, or fewer if the table has to stop on the way."""
        return count

    # Skipping tokens that are cached.

    def resume_candidate(self, position: int) -> int:
        """Returns `position` if all that it needs to go on from there is cached, or else a lower one to try."""
        return position

    def resume(self, position: int) -> None:
        """Takes hold of what it needs to go on from a position that `resume_candidate` accepted."""
        return

    def publish(self) -> None:
        """Lets other sequences resume at exactly this sequence's position, even if that lies within a block."""
        return

    # A step.

    @abstractmethod
    def extend(self, end: int) -> list[BlockCopy]:
        """Makes room for the tokens up to `end`, which the coming step computes."""

    def room_for_drafts(self) -> int:
        return self.room()

    @abstractmethod
    def hold_drafts(self, count: int) -> None:
        """After `extend`, makes room for draft tokens. No other sequence can find them."""

    def settle(self) -> None:
        """After the step, gives back what no later token needs."""
        return

    @abstractmethod
    def keep_drafts(self, end: int) -> None:
        """The drafts up to `end` count as computed. The room of the others is given back."""

    # Sharing and giving up.

    @abstractmethod
    def fork(self, prefix: Prefix) -> Self:
        """A table that shares all that this one holds."""

    def can_rewind_to(self, num_blocks: int) -> bool:
        """Whether the sequence could go on from the end of that many blocks."""
        return True

    @abstractmethod
    def truncate(self, num_blocks: int) -> None:
        """Gives up all beyond that many blocks. It is 0, or a number that `can_rewind_to` accepted."""
