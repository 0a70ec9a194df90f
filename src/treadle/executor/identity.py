"""The identity of a model's weights: a hash of the files that they came from, and of the tensors replaced since."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.checkpoint.versions import FileVersion, content_hash
from treadle.executor import machine
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Lane, Ranks
from treadle.ops import Floats


@dataclass
class _Replacement:
    """One write of one tensor, and its hash once that has been needed."""

    digest: str | None = None


class WeightsIdentity:
    """Hashes a model's weights. Nothing is hashed until it is asked for, and nothing is hashed twice."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._files_by_rank = ranks.call(RankWorker.loaded_files)
        self._file_hashes: list[str] | None = None
        self._replacements: dict[str, _Replacement] = {}

    def note_replaced(self, name: str) -> None:
        """Called after every write of a tensor, even one that failed part of the way."""
        self._replacements[name] = _Replacement()

    @property
    def replaced_names(self) -> list[str]:
        return list(self._replacements)

    def forget_replacements(self) -> None:
        """The weights will be read from their files again."""
        self._replacements = {}

    def are_files_the_same(self) -> bool:
        """Whether the ranks, after loading again, have read the same files as at first."""
        return self._ranks.call(RankWorker.loaded_files) == self._files_by_rank

    def local_files(self) -> list[FileVersion]:
        """As they were when they were read. Ranks on other hosts have copies of their own, which are left out."""
        return [file for files in self._files_by_rank for file in files] if self._ranks.are_on_this_host else []

    def file_hashes(self) -> list[str]:
        if self._file_hashes is None:
            self._file_hashes = hash_files(self._ranks, self._files_by_rank)
        return list(self._file_hashes)

    def digest(self, read_tensor: Callable[[str], Sequence[Floats]]) -> str:
        """`read_tensor` gives the ranks' slices of a tensor as they hold it, which is what answers depend on."""
        lines = self.file_hashes()
        for name, replacement in sorted(self._replacements.copy().items()):
            if replacement.digest is None:
                hasher = hashlib.sha256()
                for values in read_tensor(name):
                    hasher.update(np.ascontiguousarray(values).data)
                replacement.digest = hasher.hexdigest()
            lines.append(f"{name} {replacement.digest}")
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def hash_files(ranks: Ranks, files_by_rank: Sequence[Sequence[FileVersion]]) -> list[str]:
    """The hashes, in the order of the files' names. Names are left out: a checkpoint may be moved or renamed."""
    if ranks.are_on_this_host:
        # Not on the ranks, where it would hold up steps.
        files = list(dict.fromkeys(file for files in files_by_rank for file in files))
        hashes = _hash_on_threads(files)
    else:
        files = [file for files in files_by_rank for file in files]
        hashes = [each for hashes in ranks.call(RankWorker.hash_loaded_files) for each in hashes]
    # Several hosts may each have a copy of a file, and the copies may differ.
    by_name: dict[str, list[str]] = defaultdict(list)
    for file, file_hash in zip(files, hashes, strict=True):
        copies = by_name[file.prefix + file.path.name]
        if file_hash not in copies:
            copies.append(file_hash)
    return [file_hash for name in sorted(by_name) for file_hash in by_name[name]]


def _hash_on_threads(files: Sequence[FileVersion]) -> list[str]:
    lanes = [Lane("treadle-hash") for _ in range(min(len(files), machine.usable_cores()))]
    stop = threading.Event()
    try:
        futures = [lanes[index % len(lanes)].submit(content_hash, file, stop) for index, file in enumerate(files)]
        return [future.result() for future in futures]
    finally:
        # After Ctrl-C, the threads must not read on to the end of the files.
        stop.set()
        for lane in lanes:
            lane.close()
