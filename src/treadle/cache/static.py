"""The static cache: one sequence at a time in one buffer, which the next sequence reuses to the token.

Layers with a sliding window use the same blocks and keep everything, since the next sequence may go on from any token.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from treadle.cache.blocks import BlockTable
from treadle.cache.keys import CacheScope
from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix
from treadle.cache.table import BlockCopy
from treadle.ops import TokenIds


@dataclass
class StaticBuffer:
    """The table that used the buffer last, and the tokens whose values are in it."""

    owner: "StaticTable | None" = None
    scope: CacheScope | None = None
    token_ids: TokenIds = field(default_factory=lambda: array("i"))
    image_keys: Mapping[int, bytes] = field(default_factory=dict)


class StaticTable(BlockTable):
    """As the pool's only user it always gets the blocks 0, 1, 2 and so on, so a position's place never changes."""

    def __init__(self, pool: Pool, prefix: Prefix, buffer: StaticBuffer) -> None:
        super().__init__(pool, prefix)
        self._buffer = buffer

    def claim_prefix(self, limit: int) -> int:
        """Also takes the buffer from its last owner, which can only be finished, paused or less urgent."""
        buffer = self._buffer
        if buffer.owner is self:
            return 0
        if buffer.owner is not None:
            buffer.owner.truncate(0)
            buffer.owner.prefix.truncate(0)
        length = min(limit, len(buffer.token_ids)) if buffer.scope == self.prefix.scope else 0
        differences = np.flatnonzero(np.not_equal(self.prefix.token_ids[:length], buffer.token_ids[:length]))
        num_common = int(differences[0]) if len(differences) else length
        image_keys = self.prefix.image_keys or {}
        num_common = min([num_common, *(position for position, _ in image_keys.items() ^ buffer.image_keys.items())])
        buffer.image_keys = image_keys
        buffer.owner = self
        buffer.scope = self.prefix.scope
        del buffer.token_ids[num_common:]
        return num_common

    def resume(self, position: int) -> None:
        self._grow_to(position)

    def extend(self, end: int) -> list[BlockCopy]:
        start = self.prefix.num_tokens
        self._buffer.token_ids[start:] = self.prefix.token_ids[start:end]
        return super().extend(end)
