"""Blocks that are shared by reference count, and can be found again by a key until they are reclaimed."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    def __init__(self, num_blocks: int, keep_released: bool) -> None:
        self._keep_released = keep_released
        self._references = [0] * num_blocks
        self._keys: dict[int, Hashable] = {}
        # Blocks that were computed twice stay findable through either, so that siblings always find each other's.
        self._blocks_by_key: dict[Hashable, list[int]] = {}
        # A stack, so that pages that were touched are used again before new ones.
        self._blank = list(reversed(range(num_blocks)))
        # Free but still findable, least recently used first.
        self._reclaimable: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._reclaimable)

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def has_key(self, block: int) -> bool:
        return block in self._keys

    def find(self, key: Hashable) -> int | None:
        return blocks[0] if (blocks := self._blocks_by_key.get(key)) else None

    def register(self, block: int, key: Hashable) -> int:
        """Returns the block that the key finds, which is another if that had it first."""
        if block not in self._keys:
            self._keys[block] = key
            self._blocks_by_key.setdefault(key, []).append(block)
        return self._blocks_by_key[key][0]

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else self._reclaimable.popitem(last=False)[0]
        self.forget(block)
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._reclaimable.pop(block, None)
        self._references[block] += 1

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        if self._keep_released and block in self._keys and len(self._blocks_by_key[self._keys[block]]) == 1:
            self._reclaimable[block] = None
        else:
            self.forget(block)
            self._blank.append(block)

    def forget(self, block: int) -> None:
        if block in self._keys:
            key = self._keys.pop(block)
            self._blocks_by_key[key].remove(block)
            if not self._blocks_by_key[key]:
                del self._blocks_by_key[key]
