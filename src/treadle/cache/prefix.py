"""How much of a sequence is cached."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from treadle.cache.keys import BlockKey, CacheScope
from treadle.cache.token_ids import SequenceIds


@dataclass(slots=True, eq=False)
class Prefix:
    """The computed part of one sequence. All the sequence's tables share this object."""

    # The sequence's own array, so tokens that it generates show here too.
    token_ids: SequenceIds
    scope: CacheScope
    block_size: int
    # The tokens that are computed, counting those of the step in flight but not its drafts.
    num_tokens: int = 0
    # A prefix id for each complete block that the sequence holds. Equal ids mean equal scopes and equal tokens up to
    # the end of that block. Blocks that were found in the cache count, even while they lie beyond `num_tokens`.
    ids: "array[int]" = field(default_factory=lambda: array("q"))
    # The key of each tile of an image, by the position of its first token. Different images have the same token ids.
    image_keys: Mapping[int, bytes] | None = None
    # Where its last image ends, or 0. Others can resume at that position, even within a block. Otherwise a second
    # question about the image would compute some of its tokens again, and need the encoder for them.
    images_end: int = 0

    def blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size

    def key_at(self, position: int) -> BlockKey:
        """The key of the first `position` tokens. The blocks before the last of them need their ids already."""
        index = (position - 1) // self.block_size
        parent = self.ids[index - 1] if index else self.scope
        start = index * self.block_size
        return BlockKey(parent, self.token_ids[start:position].tobytes(), self.images_between(start, position))

    def images_between(self, start: int, end: int) -> bytes:
        """Stands for the tiles that start at these positions."""
        keys = self.image_keys
        if not keys:
            return b""
        return b"".join(b"%d:%b" % (position, keys[position]) for position in range(start, end) if position in keys)

    def key_of_block(self, index: int) -> BlockKey:
        return self.key_at((index + 1) * self.block_size)

    def spans_a_block(self, key: BlockKey) -> bool:
        """Whether the key is that of a complete block."""
        return len(key.tokens) == self.block_size * self.token_ids.itemsize

    def fork(self, token_ids: SequenceIds) -> Self:
        return replace(self, token_ids=token_ids, ids=self.ids[:])

    def truncate(self, num_blocks: int) -> None:
        self.num_tokens = min(self.num_tokens, num_blocks * self.block_size)
        del self.ids[num_blocks:]
