"""The cache of the layers with a sliding window."""

from array import array
from typing import ClassVar

from treadle.cache.blocks import BlockTable
from treadle.cache.pool import Pool
from treadle.cache.prefix import Prefix
from treadle.cache.table import BlockCopy

NO_BLOCK = -1


class WindowTable(BlockTable):
    """The blocks of the layers with a sliding window.

    It gives a block back once the window has moved past it. The block's place in `blocks` is then -1.
    """

    windowed: ClassVar[bool] = True

    def __init__(self, pool: Pool, prefix: Prefix, window: int) -> None:
        super().__init__(pool, prefix)
        self._window = window
        # The leading blocks that the window has moved past.
        self._num_passed = 0

    @property
    def held_blocks(self) -> "array[int]":
        return self.blocks[self._num_passed :]

    @property
    def num_held(self) -> int:
        return len(self.blocks) - self._num_passed

    def num_lacking(self, length: int) -> int:
        # A window that does not start at the edge of a block reaches into one more.
        most = self.prefix.blocks_for(self._window) + 1
        return max(0, min(most, self.prefix.blocks_for(length)) - self.num_held)

    def limit_chunk(self, count: int) -> int:
        """A long chunk takes half of the room at most.

        It would need those blocks for one step only, while a sequence preempted for them would lose its whole window.
        """
        return min(count, max(self.prefix.block_size, self.room() // 2))

    def resume_candidate(self, position: int) -> int:
        """A sequence can go on from a position only if the whole window before it is cached."""
        size = self.prefix.block_size
        if position % size and self._find_tail(position) is None:
            return position - 1
        index = position // size - 1
        while position > self.prefix.num_tokens and index >= self.first_needed(position):
            if self._find_complete(index) is None:
                position = index * size
            index -= 1
        return position

    def resume(self, position: int) -> None:
        first = self.first_needed(position)
        found = [self._find_complete(index) for index in range(first, position // self.prefix.block_size)]
        if position % self.prefix.block_size:
            found.append(self._find_tail(position))
        window = [block for block in found if block is not None]
        assert len(window) == len(found)
        for block in window:
            self.pool.share(block)
        self.truncate(0)
        self.blocks = array("i", [NO_BLOCK] * first + window)
        self._num_passed = first

    def extend(self, end: int) -> list[BlockCopy]:
        copies = super().extend(end)
        prefix = self.prefix
        for index in range(prefix.num_tokens // prefix.block_size, end // prefix.block_size):
            self.pool.register(self.blocks[index], prefix.key_of_block(index))
        return copies

    def settle(self) -> None:
        while self._num_passed < self.first_needed(self.prefix.num_tokens):
            self.pool.release(self.blocks[self._num_passed])
            self.blocks[self._num_passed] = NO_BLOCK
            self._num_passed += 1

    def can_rewind_to(self, num_blocks: int) -> bool:
        return self.first_needed(num_blocks * self.prefix.block_size) >= self._num_passed

    def truncate(self, num_blocks: int) -> None:
        super().truncate(max(num_blocks, self._num_passed))
        del self.blocks[num_blocks:]
        self._num_passed = min(self._num_passed, num_blocks)

    def first_needed(self, position: int) -> int:
        """The index of the first block that the token at this position attends to."""
        return max(0, position + 1 - self._window) // self.prefix.block_size

    def _find_complete(self, index: int) -> int | None:
        if index < self.prefix.num_tokens // self.prefix.block_size:
            return self.blocks[index]
        return self.pool.find(self.prefix.key_of_block(index))

    def _find_tail(self, position: int) -> int | None:
        """For a position within a block: that block complete, or else one that was published at this position."""
        index = position // self.prefix.block_size
        complete = self._find_complete(index) if index < len(self.prefix.ids) else None
        return self.pool.find(self.prefix.key_at(position)) if complete is None else complete
