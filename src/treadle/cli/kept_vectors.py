"""The vectors that an unfinished `treadle embed` has made, in an SQLite file beside its output.

A vector is found by the hash of its text, so no change to the input can give a text another's vector, and none loses
work. The file is scratch, and not a stored format: the fingerprint in it names the version of Treadle.
"""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from treadle.errors import ConfigError, TreadleError
from treadle.ops import Floats

_SUFFIX = ".treadle-vectors"
# This much work is lost to `kill -9` or a power cut.
_SECONDS_BETWEEN_COMMITS = 1.0
# Pages of the default size would hold two vectors of 384 values, and leave a quarter empty.
_PAGE_BYTES = 32768


class Embedding(NamedTuple):
    """The result for one text."""

    vector: Floats
    is_truncated: bool


class KeptVectors:
    """They were all made under one fingerprint."""

    def __init__(self, path: Path, database: sqlite3.Connection, fingerprint: str) -> None:
        self.path = path
        self._database = database
        self._fingerprint = fingerprint
        self._next_commit = 0.0
        database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        database.execute("CREATE TABLE IF NOT EXISTS vectors (fingerprint, text_hash, vector, is_truncated)")
        earlier = database.execute("SELECT fingerprint FROM vectors LIMIT 1").fetchone()
        if earlier and earlier[0] != fingerprint:
            raise ConfigError(
                f"{path} holds the work of another model, other settings or another version of Treadle;"
                " go on as that run began, or delete the file to start again"
            )
        self.is_empty = not earlier
        self._is_continued = bool(earlier)
        # A first run looks nothing up, and is spared the scattered writes of an index.
        if self._is_continued:
            database.execute("CREATE INDEX IF NOT EXISTS by_text ON vectors (text_hash)")
            (self._last_earlier,) = database.execute("SELECT max(rowid) FROM vectors").fetchone()

    def find(self, text: str) -> Embedding | None:
        """Among those of earlier runs."""
        if not self._is_continued:
            return None
        query = "SELECT vector, is_truncated FROM vectors WHERE text_hash = ? AND rowid <= ?"
        found = self._database.execute(query, (_hash(text), self._last_earlier)).fetchone()
        return Embedding(np.frombuffer(found[0], "<f4"), bool(found[1])) if found else None

    def add(self, text: str, embedding: Embedding) -> None:
        row = self._fingerprint, _hash(text), embedding.vector.astype("<f4").tobytes(), embedding.is_truncated
        self._database.execute("INSERT INTO vectors VALUES (?, ?, ?, ?)", row)
        self.is_empty = False
        if time.monotonic() >= self._next_commit:
            self._database.commit()
            self._next_commit = time.monotonic() + _SECONDS_BETWEEN_COMMITS


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def kept_vectors_path(output_path: Path) -> Path:
    return Path(f"{output_path}{_SUFFIX}")


@contextlib.contextmanager
def keeping_vectors(path: Path, fingerprint: str) -> Iterator[KeptVectors]:
    """The caller holds the output's lock. SQLite's own would fail on some network file systems."""
    # `as_uri` would give a network path a host, which SQLite refuses.
    uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?nolock=1"
    kept = None
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            kept = KeptVectors(path, database, fingerprint)
            try:
                yield kept
            finally:
                database.commit()
    except sqlite3.Error as error:
        raise TreadleError(f"cannot keep the finished vectors in {path}: {error}") from None
    finally:
        if kept and kept.is_empty:
            path.unlink(missing_ok=True)
