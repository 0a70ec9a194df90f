"""The models and adapters in the Hub's cache. One repository may have several, in several commits."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from treadle.checkpoint.adapters.finding import CONFIG, WEIGHTS
from treadle.checkpoint.adapters.telling import is_gguf_adapter
from treadle.checkpoint.files import read_json
from treadle.checkpoint.hub.gguf_names import label_of, model_parts
from treadle.checkpoint.hub.mmproj_names import mmprojs_in_repository
from treadle.checkpoint.hub.resuming import WEIGHT_SUFFIXES, partial_files
from treadle.checkpoint.hub.small_files import lacking, pooling_files_lacking
from treadle.checkpoint.hub.snapshot import Snapshot, hub_cache, is_commit
from treadle.checkpoint.hub.weight_names import INDEX, SINGLE_FILE
from treadle.cli.on_disk.entry import Entry, judged
from treadle.errors import CheckpointError

_STORAGE_PREFIX = "models--"
_CUT_SHORT = "its download has not ended"


def hub_entries(download_dir: str | None) -> list[Entry]:
    entries = []
    for storage in sorted(hub_cache(download_dir).glob(f"{_STORAGE_PREFIX}*")):
        name = storage.name.removeprefix(_STORAGE_PREFIX).replace("--", "/", 1)
        try:
            entries += _of_repository(name, storage, download_dir)
        except (CheckpointError, OSError) as error:
            entries.append(Entry(name=name, source="hub", container=None, path=str(storage)).marked("damaged", error))
    return entries


def _of_repository(name: str, storage: Path, download_dir: str | None) -> list[Entry]:
    base = Entry(name=name, source="hub", container=None, path=str(storage))
    entries = []
    for commit, revision in _revisions(storage).items():
        snapshot = Snapshot(name, commit, download_dir)
        # What tools have left of other commits is seldom more than a configuration.
        if revision == "main" or any(each.endswith(WEIGHT_SUFFIXES) for each in snapshot.files()):
            at_commit = replace(base, revision=None if revision == "main" else revision, path=str(snapshot.folder))
            entries += [
                *_safetensors(at_commit, snapshot),
                *_ggufs(at_commit, snapshot),
                *_adapters(at_commit, snapshot),
            ]
    for path, file_name in partial_files(storage / "blobs").items():
        entries = _with_partial_file(entries, base, path, file_name)
    # --lora takes no revision.
    return [
        replace(each, name=each.path, revision=None) if each.kind == "adapter" and each.revision else each
        for each in entries
    ]


def _revisions(storage: Path) -> dict[str, str]:
    """By each cached commit, the best name for it."""
    revisions = {path.name: path.name for path in storage.glob("snapshots/*") if is_commit(path.name)}
    for path in sorted((storage / "refs").rglob("*"), key=lambda path: path.name == "main"):
        with contextlib.suppress(OSError, ValueError):
            if (commit := path.read_text(encoding="utf-8").strip()) in revisions:
                revisions[commit] = path.relative_to(storage / "refs").as_posix()
    return revisions


def _safetensors(base: Entry, snapshot: Snapshot) -> Iterator[Entry]:
    cached, listing = snapshot.files(), snapshot.listing()
    names = listing or cached
    is_beside_others = CONFIG in names or any(name.endswith(".gguf") for name in names)
    if "config.json" not in cached or (is_beside_others and SINGLE_FILE not in names and INDEX not in names):
        return
    own = [name for name in cached if not name.endswith((".gguf", CONFIG, WEIGHTS))]
    entry = replace(base, container="safetensors").with_files(snapshot.folder / name for name in own)
    entry = judged(entry, listing)
    if entry.status == "ready" and listing:
        wanting = lacking(snapshot.folder, listing)
        if entry.kind != "generate":
            wanting += pooling_files_lacking(snapshot.folder, listing)
        if wanting:
            entry = entry.marked("incomplete", f"it lacks {', '.join(wanting)}")
    yield entry


def _ggufs(base: Entry, snapshot: Snapshot) -> Iterator[Entry]:
    cached = snapshot.files()
    names = snapshot.listing() or cached
    for parts in model_parts(cached):
        first = snapshot.folder / parts[0]
        entry = replace(base, container="GGUF", path=str(first))
        if first.is_file() and is_gguf_adapter(first):
            yield replace(entry, name=f"{base.name}/{parts[0]}", kind="adapter").with_files([first])
            continue
        mmprojs = [name for name in mmprojs_in_repository(parts[0], names) if name in cached]
        entry = replace(entry, name=f"{base.name}:{label_of(parts[0], {*names, *parts})}")
        entry = entry.with_files(snapshot.folder / name for name in [*parts, *mmprojs[:1]])
        yield judged(entry) if cached.issuperset(parts) else entry.marked("incomplete", "it lacks some of its parts")


def _adapters(base: Entry, snapshot: Snapshot) -> Iterator[Entry]:
    paths = map(PurePosixPath, snapshot.files())
    for folder in sorted({path.parent for path in paths if path.name in (CONFIG, WEIGHTS)}):
        files = [snapshot.folder / folder / name for name in (CONFIG, WEIGHTS)]
        entry = replace(base, name=str(base.name / folder), container="safetensors", kind="adapter")
        entry = replace(entry, path=str(files[0].parent)).with_files(files)
        try:
            read_json(files[0])
        except CheckpointError as error:
            yield entry.marked("damaged", error)
        else:
            absent = [path.name for path in files if not path.is_file()]
            yield entry.marked("incomplete", f"it lacks {absent[0]}") if absent else entry


def _with_partial_file(entries: list[Entry], base: Entry, path: Path, file_name: str) -> list[Entry]:
    """It counts towards the incomplete model that it is a part of, or else stands for one."""
    is_gguf = file_name.endswith(".gguf")
    name = base.name
    if is_gguf and (models := model_parts([file_name])):
        name += f":{label_of(models[0][0], models[0])}"
    partial = replace(base, name=name, container="GGUF" if is_gguf else "safetensors").with_files([path])
    for index, entry in enumerate(entries):
        if entry.name == name and entry.status == "incomplete":
            joined = replace(entry, size_bytes=entry.size_bytes + partial.size_bytes, modified=partial.modified)
            return [*entries[:index], joined.marked("incomplete", _CUT_SHORT), *entries[index + 1 :]]
    # A model that is ready may be on its way to a newer commit, or to its vision encoder.
    is_listed = any(entry.name == name for entry in entries) or "mmproj" in file_name.lower()
    return entries if is_listed else [*entries, partial.marked("incomplete", _CUT_SHORT)]
