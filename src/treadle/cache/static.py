"""The static cache: one sequence at a time in one buffer, reused to the token by the next.

Even layers with a window keep everything, since the next request may go on from any token.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from treadle.cache.table import BlockCopy, BlockTable, Cache
from treadle.ops import TokenIds


class StaticCache(Cache):
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._owner = BlockTable()
        self._scope: Hashable = None
        self._resident = array("i")

    @property
    def usage(self) -> float:
        return len(self._owner.blocks) / self.num_blocks

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        """Also takes the buffer from its last owner, who can only be finished, paused or outranked."""
        if table is self._owner:
            return
        self.truncate(self._owner, 0)
        length = min(limit, len(self._resident)) if scope == self._scope else 0
        differences = np.flatnonzero(np.not_equal(token_ids[:length], self._resident[:length]))
        self._owner, self._scope = table, scope
        self.extend(table, token_ids, int(differences[0]) if len(differences) else length, scope)

    def can_hold(self, wanted: Sequence[tuple[BlockTable, int]], takeable: Iterable[BlockTable]) -> bool:
        return len(wanted) == 1

    def has_room_for_a_token_each(self, tables: Sequence[BlockTable]) -> bool:
        return len(tables) == 1 and self.room_for(tables[0]) > 0

    def room_for(self, table: BlockTable) -> int:
        return self.num_blocks * self.block_size - table.num_tokens

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> list[BlockCopy]:
        self._resident[table.num_tokens :] = token_ids[table.num_tokens : table.num_tokens + count]
        table.num_tokens += count
        self.hold_drafts(table, 0)
        return []

    def hold_drafts(self, table: BlockTable, count: int) -> int:
        count = min(count, self.room_for(table))
        table.blocks.extend(range(len(table.blocks), -(-(table.num_tokens + count) // self.block_size)))
        return count

    def keep_drafts(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> None:
        self.extend(table, token_ids, count, scope)

    def fork(self, table: BlockTable) -> BlockTable:
        raise RuntimeError("the static cache holds one sequence")

    def owns_tail(self, table: BlockTable) -> bool:
        return True

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        del table.blocks[num_blocks:]
        table.num_tokens = min(table.num_tokens, num_blocks * self.block_size)
