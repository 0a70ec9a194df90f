"""Copies the entries that sequences have finished out of the pools, for the store to write."""

from collections import OrderedDict, defaultdict

from treadle.cache.disk import DiskAccounts, Note
from treadle.cache_layout import CacheKind
from treadle.engine.disk_cache.folder import Write
from treadle.engine.disk_cache.store import BYTES_PER_WRITE, Store
from treadle.executor.infer_engine import InferEngine
from treadle.system import files

# If the disk hangs, the oldest notes are dropped beyond this many.
_MAX_BACKLOG = 1 << 16


class Saver:
    """It never waits for the disk, and holds no entry. Its methods are for the time between steps.

    What the store has no room for stays in a backlog. It is saved later, unless its entry is reused first.
    """

    def __init__(self, accounts: DiskAccounts, executor: InferEngine, store: Store) -> None:
        self._accounts = accounts
        self._executor = executor
        self._store = store
        # By the name of the piece.
        self.backlog: OrderedDict[str, Note] = OrderedDict()

    def take_notes(self) -> None:
        """Only after a step that has succeeded do the entries hold what the notes say."""
        while self._accounts.notes:
            note = self._accounts.notes.popleft()
            self.backlog[note.piece.name] = note
            if len(self.backlog) > _MAX_BACKLOG:
                self.backlog.popitem(last=False)

    def copy_out(self) -> None:
        """Gives the store as much of the backlog as it has room for."""
        writes = {}
        new: dict[CacheKind, list[Note]] = defaultdict(list)
        room = self._store.room
        while self.backlog and room > 0:
            name, note = self.backlog.popitem(last=False)
            room -= BYTES_PER_WRITE
            if self._store.has(name):
                writes[name] = Write(None, _time_of(note))
            elif self._accounts.is_current(note):
                new[note.piece.kind].append(note)
                room -= self._executor.entry_bytes(note.piece.kind)
        for kind, notes in new.items():
            rows = self._executor.read_entries(kind, [note.entry for note in notes])
            writes |= {note.piece.name: Write(row, _time_of(note)) for note, row in zip(notes, rows, strict=True)}
        if writes:
            self._store.put(writes)


def _time_of(note: Note) -> int:
    """Later pieces of a sequence count as older. They are no use without the earlier ones, so they should go first."""
    return note.used_at - note.piece.end * files.TIME_STEP_NS
