"""A sequence's hold on the KV cache, and what every kind of cache offers the scheduler."""

from array import array
from collections.abc import Hashable
from typing import Protocol, TypeAlias

TokenIds: TypeAlias = "array[int]"
# (source, target): a block to copy before the step runs.
BlockCopy = tuple[int, int]


class BlockTable:
    __slots__ = ("blocks", "num_tokens")

    def __init__(self) -> None:
        self.blocks = array("i")
        # The tokens that the blocks hold, counting those of the step in flight.
        self.num_tokens = 0


class Cache(Protocol):
    """Accounts for blocks; the values live in the back end. Tables share only under an equal `scope`."""

    block_size: int
    num_blocks: int

    @property
    def num_free(self) -> int: ...

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        """Extends the table, up to `limit` tokens, with what is already cached."""

    def room_for(self, table: BlockTable) -> int:
        """How many more tokens the table could take."""

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> BlockCopy | None:
        """Makes room for the next `count` tokens, which the coming step must compute."""

    def fork(self, table: BlockTable) -> BlockTable: ...

    def owns_tail(self, table: BlockTable) -> bool:
        """Whether dropping the table's last block would free it."""

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """Gives up all but the first `num_blocks` blocks."""
