"""The static cache: one sequence at a time in one buffer, reused to the token by the next."""

from array import array
from collections.abc import Hashable

import numpy as np

from treadle.cache.table import BlockTable, TokenIds


class StaticCache:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._owner = BlockTable()
        self._scope: Hashable = None
        self._resident = array("i")

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._owner.blocks)

    def reuse_prefix(self, table: BlockTable, token_ids: TokenIds, limit: int, scope: Hashable) -> None:
        """Also takes the buffer from its last owner, who can only be finished, paused or outranked."""
        if table is self._owner:
            return
        self.truncate(self._owner, 0)
        length = min(limit, len(self._resident)) if scope == self._scope else 0
        differences = np.flatnonzero(np.not_equal(token_ids[:length], self._resident[:length]))
        self._owner, self._scope = table, scope
        self.extend(table, token_ids, int(differences[0]) if len(differences) else length, scope)

    def room_for(self, table: BlockTable) -> int:
        return self.num_blocks * self.block_size - table.num_tokens

    def extend(self, table: BlockTable, token_ids: TokenIds, count: int, scope: Hashable) -> None:
        self._resident[table.num_tokens :] = token_ids[table.num_tokens : table.num_tokens + count]
        table.num_tokens += count
        table.blocks.extend(range(len(table.blocks), -(-table.num_tokens // self.block_size)))

    def fork(self, table: BlockTable) -> BlockTable:
        raise RuntimeError("the static cache holds one sequence")

    def owns_tail(self, table: BlockTable) -> bool:
        return True

    def truncate(self, table: BlockTable, num_blocks: int) -> None:
        del table.blocks[num_blocks:]
        table.num_tokens = min(table.num_tokens, num_blocks * self.block_size)
