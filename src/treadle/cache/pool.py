"""The store that one kind of cache allocates from."""

from array import array
from collections import OrderedDict

import numpy as np

from treadle.cache.keys import BlockKey


class Pool:
    """Numbered entries, which are KV blocks or state slots, shared by reference count.

    An entry that has a key can be found by it. With `keep_released` that lasts after its last holder has let go,
    until the entry is needed for something else.
    """

    def __init__(self, size: int, keep_released: bool) -> None:
        self.size = size
        self._keep_released = keep_released
        self._num_holders = array("i", [0]) * size
        # The same counts. Beams fork and release whole tables in every step, which a loop would make slow.
        self._holder_counts = np.frombuffer(self._num_holders, np.int32)
        self._generations = array("q", [0]) * size
        self._keys: dict[int, BlockKey] = {}
        # A key has several entries if the same prefix was computed twice. It stays findable while either is held.
        self._entries_by_key: dict[BlockKey, list[int]] = {}
        # Free and without a key. It is a stack, so that pages that were touched are used again before new ones.
        self._blank = list(reversed(range(size)))
        # Free but still findable, least recently used first.
        self._reclaimable: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._reclaimable)

    def num_holders(self, entry: int) -> int:
        return self._num_holders[entry]

    def is_shared(self, entry: int) -> bool:
        return self._num_holders[entry] > 1

    def key_of(self, entry: int) -> BlockKey | None:
        return self._keys.get(entry)

    def generation(self, entry: int) -> int:
        """It changes whenever the entry is given over to other values."""
        return self._generations[entry]

    def find(self, key: BlockKey) -> int | None:
        entries = self._entries_by_key.get(key)
        return entries[0] if entries else None

    def register(self, entry: int, key: BlockKey) -> None:
        """Makes the entry findable. One that has a key already keeps it."""
        if entry not in self._keys:
            self._keys[entry] = key
            self._entries_by_key.setdefault(key, []).append(entry)

    def unregister(self, entry: int) -> None:
        key = self._keys.pop(entry, None)
        if key is not None:
            self._entries_by_key[key].remove(entry)
            if not self._entries_by_key[key]:
                del self._entries_by_key[key]

    def invalidate(self, entry: int) -> None:
        """For an entry that is about to be overwritten."""
        self.unregister(entry)
        self._generations[entry] += 1

    def allocate(self) -> int:
        entry = self._blank.pop() if self._blank else self._reclaimable.popitem(last=False)[0]
        self.invalidate(entry)
        self._num_holders[entry] = 1
        return entry

    def share(self, entry: int) -> None:
        """Adds a holder to an entry that is held already, or that `find` returned."""
        self._reclaimable.pop(entry, None)
        self._num_holders[entry] += 1

    def share_held(self, entries: "array[int]") -> None:
        """Adds a holder to each of these entries, which are held already and all differ."""
        self._holder_counts[np.array(entries, np.intp)] += 1

    def release(self, entry: int) -> None:
        self._num_holders[entry] -= 1
        if not self._num_holders[entry]:
            self._free(entry)

    def release_all(self, entries: "array[int]") -> None:
        """Releases entries that all differ, in this order."""
        indices = np.array(entries, np.intp)
        counts = self._holder_counts[indices] - 1
        self._holder_counts[indices] = counts
        for entry in indices[counts == 0].tolist():
            self._free(entry)

    def _free(self, entry: int) -> None:
        key = self._keys.get(entry)
        is_only_copy = key is not None and len(self._entries_by_key[key]) == 1
        if self._keep_released and is_only_copy:
            self._reclaimable[entry] = None
        else:
            self.unregister(entry)
            self._blank.append(entry)
