"""A sequence's hold on the KV cache, and what every kind of cache offers the scheduler."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol, TypeAlias

TokenIds: TypeAlias = "array[int]"
# (source, target): a block to copy before the step runs.
BlockCopy = tuple[int, int]


class BlockTable:
    __slots__ = ("blocks", "num_found", "num_gone", "num_tokens", "window_blocks")

    def __init__(self) -> None:
        self.blocks = array("i")
        # The tokens that the blocks hold, counting those of the step in flight.
        self.num_tokens = 0
        # The leading blocks that were found complete. With a sliding window they may reach past `num_tokens`.
        self.num_found = 0
        # The blocks of the layers with a window. The first `num_gone` have left it, and are -1.
        self.window_blocks = array("i")
        self.num_gone = 0


class Cache(Protocol):
    """Accounts for blocks; the values live in the back end. Tables share only under an equal `scope`."""

    block_size: int
    num_blocks: int

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold."""

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        """Extends the table, up to `limit` tokens, with what is already cached."""

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        """Whether the tables could all grow to these lengths, with the free blocks and those of `takeable`."""

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool: ...

    def room_for(self, table: BlockTable) -> int:
        """How many more tokens the table could take."""

    def shorter_chunk(self, table: BlockTable, count: int) -> int:
        """Fewer tokens than `count`, if taking them all would cost others more than it gains."""

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        """Makes room for the next `count` tokens, which the coming step must compute."""

    def settle(self, table: BlockTable) -> None:
        """After a step, gives back the blocks that no later token will see."""

    def fork(self, table: BlockTable) -> BlockTable: ...

    def owns_tail(self, table: BlockTable) -> bool:
        """Whether dropping the table's last block would free it."""

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        """Gives up all but the first `num_blocks` blocks, or more if it could not go on from those."""
