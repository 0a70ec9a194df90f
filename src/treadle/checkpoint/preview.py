"""Lets a GGUF model on the Hub be looked at before it is downloaded.

A file that is not on disk gets a stand-in: a sparse file of its size, with its header and otherwise zeros.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from treadle.checkpoint.gguf.header import MAX_HEADER_BYTES, Header, forget_header, read_header
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.fetch import SHORT_WAIT_SECONDS, find_gguf
from treadle.checkpoint.hub.gguf_names import DEFAULT_LABEL, matching_models
from treadle.checkpoint.hub.mmproj_names import mmprojs_in_repository
from treadle.checkpoint.hub.resuming import RemoteFile
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.errors import CheckpointError
from treadle.system import files

_FIRST_BYTES = 1 << 18
# The configuration has the values of these tensors, which are short vectors.
_ROPE_FACTORS = "rope_"


class GgufPreview(NamedTuple):
    model: Path
    # Or else why the one that it should have is not at hand. None if it has none.
    mmproj: Path | str | None
    # Of the model's own files. 0 if they are all on disk.
    missing_bytes: int


def preview_gguf(repository: Repository, scratch: Path, mmproj: str | None = None) -> GgufPreview:
    """Stand-ins go into `scratch`. `mmproj` is the name of one of the repository's files, in place of the usual one."""
    hub, label = repository.hub, repository.gguf_label or DEFAULT_LABEL
    snapshot = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
    cached = snapshot.files() if snapshot else set()
    listing = (snapshot and snapshot.listing()) or cached
    models = matching_models(listing, label)
    if snapshot and models and cached.issuperset(models[0]):
        model, missing_bytes = snapshot.folder / models[0][0], 0
    else:
        snapshot, listing, models = find_gguf(hub, snapshot, label)
        model, missing_bytes = _stand_in(hub, snapshot, models[0], scratch)

    if mmproj:
        choices = [parts[0] for parts in matching_models(listing, mmproj)]
    else:
        choices = mmprojs_in_repository(models[0][0], listing)
    if not choices:
        return GgufPreview(model, mmproj and f"{hub.repository} has no file {mmproj!r}", missing_bytes)
    if cached_choices := [name for name in choices if (snapshot.folder / name).is_file()]:
        return GgufPreview(model, snapshot.folder / cached_choices[0], missing_bytes)
    try:
        # A model that is on disk does without the Hub.
        if not missing_bytes:
            hub.listing(snapshot, SHORT_WAIT_SECONDS)
        return GgufPreview(model, _stand_in(hub, snapshot, choices[:1], scratch)[0], missing_bytes)
    except CheckpointError as error:
        return GgufPreview(model, f"{choices[0]} is not on disk, and {error}", missing_bytes)


def _stand_in(hub: HubClient, snapshot: Snapshot, parts: list[str], scratch: Path) -> tuple[Path, int]:
    """The first part, with the others beside it, and the bytes of those that are not on disk."""
    cached = snapshot.files().intersection(parts)
    missing = hub.remote_files(snapshot, [name for name in parts if name not in cached])
    # Parts that are on disk get one too, since not every user may make links.
    for file in [*(_on_disk(snapshot, name) for name in cached), *missing]:
        path = scratch / Path(file.name).name
        try:
            _write_stand_in(file, path)
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(path), f"{hub.repository}'s {file.name}")) from None
    return scratch / Path(parts[0]).name, sum(file.size for file in missing)


def _on_disk(snapshot: Snapshot, name: str) -> RemoteFile:
    path = snapshot.folder / name

    def read(start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        with path.open("rb") as file:
            file.seek(start)
            yield start, file.read(stop - start)

    return RemoteFile(name, path.stat().st_size, "", read)


def _write_stand_in(file: RemoteFile, path: Path) -> None:
    files.create_sparse(path, file.size)
    start, stop = 0, min(file.size, _FIRST_BYTES)
    _copy(file, path, start, stop)
    with path.open("rb") as stand_in:
        if stand_in.read(4) != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file")
    # Nothing says how long a header is.
    while not (header := _header_within(path, stop, is_final=stop >= min(file.size, MAX_HEADER_BYTES))):
        start, stop = stop, min(file.size, 2 * stop)
        _copy(file, path, start, stop)
    for tensor in header.tensors.values():
        if tensor.name.startswith(_ROPE_FACTORS):
            _copy(file, path, tensor.offset, tensor.offset + tensor.row_bytes)


def _header_within(path: Path, num_bytes: int, is_final: bool) -> Header | None:
    # The last header is kept by its file's time, which may not have moved on.
    forget_header()
    if is_final:
        return read_header(path)
    with contextlib.suppress(CheckpointError):
        header = read_header(path)
        # The zeros after those bytes may also pass for the end of a header.
        if any(tensor.offset <= num_bytes for tensor in header.tensors.values()):
            return header
    return None


def _copy(file: RemoteFile, path: Path, start: int, stop: int) -> None:
    with path.open("r+b") as stand_in:
        for position, piece in file.read(start, stop):
            if position < start - MAX_HEADER_BYTES:
                raise HubError(f"{path} cannot be read in parts from this Hub")
            stand_in.seek(position)
            stand_in.write(piece)
