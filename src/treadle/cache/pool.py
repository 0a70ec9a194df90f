"""Blocks that are shared by reference count, and can be found again by a key until they are reclaimed."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    def __init__(self, num_blocks: int, keep_released: bool) -> None:
        self._keep_released = keep_released
        self._references = [0] * num_blocks
        self._keys: dict[int, Hashable] = {}
        self._blocks_by_key: dict[Hashable, int] = {}
        # A stack, so that pages that were touched are used again before new ones.
        self._blank = list(reversed(range(num_blocks)))
        # Free but still findable, least recently used first.
        self._reclaimable: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._reclaimable)

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def find(self, key: Hashable) -> int | None:
        return self._blocks_by_key.get(key)

    def register(self, block: int, key: Hashable) -> int:
        """Returns the block that the key finds, which is another if that had it first."""
        first = self._blocks_by_key.setdefault(key, block)
        if first == block:
            self._keys[block] = key
        return first

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else self._reclaimable.popitem(last=False)[0]
        self._forget(block)
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._reclaimable.pop(block, None)
        self._references[block] += 1

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        if self._keep_released and block in self._keys:
            self._reclaimable[block] = None
        else:
            self._forget(block)
            self._blank.append(block)

    def _forget(self, block: int) -> None:
        if block in self._keys:
            del self._blocks_by_key[self._keys.pop(block)]
