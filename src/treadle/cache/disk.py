"""The accounts of the prefix cache on disk: what each entry is called there, what to save, and what to fetch.

The disk lies behind the pools. A copy of each finished entry goes to it. What comes back is put into a pool under its
usual key, where sequences find it as they find any other. `engine/disk_cache/` moves the bytes.
"""

import copy
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from treadle.cache.blocks import BlockTable
from treadle.cache.full import PrefixIds
from treadle.cache.pool import Pool
from treadle.cache.recurrent import DraftLog, KeptDrafts, Snapshots, StateTable
from treadle.cache.windowed import NO_BLOCK, WindowTable
from treadle.cache_layout import CacheKind


class Piece(NamedTuple):
    """One entry as the disk knows it: a block that is filled up to the position `end`, or the state there."""

    kind: CacheKind
    end: int
    # A hash of the model, the scope, the kind and all the tokens and images before `end`.
    name: str


class Note(NamedTuple):
    """Says where a piece lies in memory. It does not hold the entry, so it may go out of date."""

    piece: Piece
    entry: int
    generation: int
    # For a state: the drafts that the next step will add to it.
    kept: KeptDrafts | None
    used_at: int


@dataclass
class DiskAccounts:
    """What all the disk tables of one engine share."""

    # Stands for all that decides the values, apart from the sequence.
    model_key: bytes
    pools: Mapping[CacheKind, Pool]
    prefix_ids: PrefixIds
    snapshots: Snapshots
    draft_log: DraftLog
    # What sequences have computed or used. The entries have their values once the step in flight has run.
    notes: deque[Note] = field(default_factory=deque)

    def is_current(self, note: Note) -> bool:
        """Between steps: whether the entry still has the piece's values."""
        if self.pools[note.piece.kind].generation(note.entry) != note.generation:
            return False
        return note.kept is None or note.kept is self.draft_log.kept_for(note.entry)


class DiskTable:
    """One sequence's part in the cache on disk. It reads the sequence's tables, and holds no entry itself."""

    def __init__(
        self, accounts: DiskAccounts, full: BlockTable, window: WindowTable | None, state: StateTable | None
    ) -> None:
        self._accounts = accounts
        self._full = full
        self._window = window
        self._state = state
        # A hash for each number of blocks, from none on. It grows as it is needed.
        self._hashes = [_hash(accounts.model_key, ascii(full.prefix.scope).encode())]
        self._num_noted_blocks = 0
        # Whether the sequence is new, or has lost entries, since it last looked on the disk.
        self.should_look = True
        # When the request arrived, in nanoseconds. A full disk drops the pieces that were used longest ago.
        self.used_at = 0

    def fork(self, full: BlockTable, window: WindowTable | None, state: StateTable | None) -> Self:
        child = copy.copy(self)
        child._follow(full, window, state)  # noqa: SLF001
        return child

    def _follow(self, full: BlockTable, window: WindowTable | None, state: StateTable | None) -> None:
        self._full, self._window, self._state = full, window, state
        self.forget_uncomputed()

    def forget_uncomputed(self) -> None:
        """For a sequence whose tokens may differ from here on."""
        num_blocks = self._full.prefix.num_tokens // self._full.prefix.block_size
        self._hashes = self._hashes[: num_blocks + 1]
        self._num_noted_blocks = min(self._num_noted_blocks, num_blocks)

    # Saving.

    def note_blocks(self) -> None:
        """Notes each complete block once, whether the sequence has computed it or found it."""
        size = self._full.prefix.block_size
        while (end := (self._num_noted_blocks + 1) * size) <= self._full.prefix.num_tokens:
            self._note_blocks_at(end)
            self._num_noted_blocks += 1

    def note_position(self) -> None:
        """Notes what it takes to go on from exactly here: the state, and the partly filled blocks."""
        end = self._full.prefix.num_tokens
        if self._state:
            slot = self._state.slot
            kept = self._accounts.draft_log.kept_for(slot)
            # There may never be a next step to add the right drafts, so the state is saved as it is without them.
            end -= kept.num_drafts if kept else 0
            self._note("state", end, slot, kept)
        if end % self._full.prefix.block_size:
            self._note_blocks_at(end)

    def _note_blocks_at(self, end: int) -> None:
        index = (end - 1) // self._full.prefix.block_size
        self._note("full", end, self._full.blocks[index])
        if self._window and self._window.blocks[index] != NO_BLOCK:
            self._note("window", end, self._window.blocks[index])

    def _note(self, kind: CacheKind, end: int, entry: int, kept: KeptDrafts | None = None) -> None:
        generation = self._accounts.pools[kind].generation(entry)
        self._accounts.notes.append(Note(self._piece(kind, end), entry, generation, kept, self.used_at))

    # Fetching. The blocks of full attention come first, since the keys of all else are made from their ids.

    def next_blocks(self, limit: int, max_count: int) -> list[Piece]:
        """Takes hold of the blocks of full attention that memory has, and returns those that would follow."""
        size = self._full.prefix.block_size
        ends = range(self._full.claim_prefix(limit) + size, limit + 1, size)
        return [self._piece("full", end) for end in ends[: min(max_count, self._full.pool.num_free)]]

    def search(self, limit: int, is_saved: Callable[[Piece], bool]) -> Iterator[list[Piece]]:
        """Looks for the furthest position from which the windows and the states could go on too.

        It yields an empty list for each position that fails, so that the caller can take breaks, and in the end the
        pieces of one that does not.
        """
        prefix = self._full.prefix
        size = prefix.block_size
        found_end = len(prefix.ids) * size
        # A snapshot, or the end of an image, may lie anywhere within the next block.
        position = min(limit, found_end + size - 1) if self._state or prefix.images_end else found_end
        while position > prefix.num_tokens:
            missing = next((piece for piece in self._needs(position, found_end) if not is_saved(piece)), None)
            if missing is None:
                yield list(self._needs(position, found_end))
                return
            # Every position between the two would need that piece as well.
            position = missing.end - (1 if self._state or missing.end % size else size)
            yield []

    def _needs(self, position: int, found_end: int) -> Iterator[Piece]:
        """What it takes to go on from there, beside the complete blocks of full attention, from the last."""
        prefix = self._full.prefix
        size = prefix.block_size
        if self._state:
            yield self._piece("state", position)
        if position > found_end:
            yield self._piece("full", position)
        if self._window:
            first = max(self._window.first_needed(position), prefix.num_tokens // size)
            for index in reversed(range(first, prefix.blocks_for(position))):
                yield self._piece("window", min(position, (index + 1) * size))

    def lacking(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Returns the pieces that memory does not have. The others become the last that their pools would reclaim."""
        lacking = []
        for piece in pieces:
            pool = self._accounts.pools[piece.kind]
            entry = pool.find(self._full.prefix.key_at(piece.end))
            if entry is None:
                lacking.append(piece)
            else:
                pool.share(entry)
                pool.release(entry)
        return lacking

    def place(self, pieces: Sequence[Piece]) -> list[int]:
        """Gives each piece a free entry, while there is one. The caller has to fill those before the next step."""
        accounts = self._accounts
        prefix = self._full.prefix
        entries = []
        for kind, end, _ in pieces:
            pool = accounts.pools[kind]
            if not pool.num_free:
                break
            entry = pool.allocate()
            if kind == "full" and end % prefix.block_size == 0:
                accounts.prefix_ids.register(entry, prefix.key_at(end))
                self._full.claim_prefix(end)
            else:
                pool.register(entry, prefix.key_at(end))
            if kind == "state":
                accounts.snapshots.positions[entry] = end
                accounts.draft_log.forget(entry)
            entries.append(entry)
        # Not sooner, or one piece could be given the entry of another.
        for (kind, _, _), entry in zip(pieces, entries, strict=False):
            accounts.pools[kind].release(entry)
        return entries

    def _piece(self, kind: CacheKind, end: int) -> Piece:
        size = self._full.prefix.block_size
        index = (end - 1) // size
        for count in range(len(self._hashes), index + 1):
            # Not `append`, since another thread may be ending the sequence during a search, and come here too.
            self._hashes[count : count + 1] = [self._chained(count - 1, b"next", count * size)]
        return Piece(kind, end, self._chained(index, kind.encode(), end).hex())

    def _chained(self, index: int, label: bytes, end: int) -> bytes:
        """The hash of the blocks before this one, and of what this one holds up to the position `end`."""
        prefix = self._full.prefix
        start = index * prefix.block_size
        before = self._hashes[index]
        if images := prefix.images_between(start, end):
            before = _hash(before, b"images", images)
        return _hash(before, label, prefix.token_ids[start:end].tobytes())


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b" ".join(parts)).digest()
