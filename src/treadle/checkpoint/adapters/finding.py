"""Finds an adapter's files by the name that a user gives: a folder, a file, or a repository on the Hub."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.config import EngineArgs
from treadle.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_HOW_TO_CONVERT = (
    "is a pickle, which can run code and so is never loaded; if you trust it, convert it with"
    f" safetensors.torch.save_file(torch.load({_PICKLE!r}, map_location='cpu', weights_only=True), {WEIGHTS!r})"
)
HUB_NAME = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:[/:](?P<inner>\w[^\0]*)?)?"
)
_MAX_LISTED = 8


def adapter_files(name: str, args: EngineArgs, *, may_download: bool = True, revision: str = "main") -> list[Path]:
    """PEFT's configuration and tensors, or else one GGUF file. What is in the Hub's cache needs no network."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            names = {each.relative_to(path).as_posix() for each in [*path.iterdir(), *path.glob(f"*/{CONFIG}")]}
            return _existing([path / each for each in _choose(str(path), names)])
        if path.is_file():
            return _with_companion(path)
        found = HUB_NAME.fullmatch(name)
        # What starts in a folder that is here was meant as a path.
        is_path = not found or (not found["host"] and Path(path.parts[0]).exists())
    # RuntimeError is for an unknown user after the tilde.
    except (OSError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"cannot read {name!r:.300}: {error}"[:600]) from None
    absent = f"there is no file or folder {str(path.absolute())!r:.300}"
    if is_path or not found:
        raise CheckpointError(absent)
    hub = HubClient(found["repository"], revision, args.download_dir, args.hf_token)
    try:
        return _from_hub(hub, (found["inner"] or "").rstrip("/"), may_download)
    except HubError as error:
        raise HubError(f"{absent}, and the Hub did not give it: {error}") from None


def _existing(files: list[Path]) -> list[Path]:
    for path in files:
        if not path.is_file():
            raise CheckpointError(f"{path.parent} has no file {path.name}")
    return files


def _with_companion(path: Path) -> list[Path]:
    if path.name == CONFIG:
        return _existing([path, path.with_name(WEIGHTS)])
    with path.open("rb") as file:
        if file.read(4) == b"GGUF" or path.suffix == ".gguf":
            return [path]
    if path.suffix in (".bin", ".pt", ".pth"):
        raise CheckpointError(f"{path} {_HOW_TO_CONVERT}")
    if path.suffix != ".safetensors":
        raise CheckpointError(f"{path} is neither a safetensors nor a GGUF file")
    return _existing([path.with_name(CONFIG), path])


def _choose(place: str, names: Collection[str]) -> list[str]:
    """The adapter's files, among those of a folder and of its subfolders."""
    if CONFIG in names and WEIGHTS in names:
        return [CONFIG, WEIGHTS]
    ggufs = sorted(name for name in names if name.endswith(".gguf") and "/" not in name)
    if len(ggufs) == 1:
        return ggufs
    if ggufs:
        raise CheckpointError(f"{place} has several GGUF files, so add one to the path: {_listed(ggufs)}")
    if _PICKLE in names and WEIGHTS not in names:
        raise CheckpointError(f"{place}/{_PICKLE} {_HOW_TO_CONVERT}")
    message = f"{place} has no {WEIGHTS if CONFIG in names else CONFIG}"
    if folders := sorted(name.removesuffix(f"/{CONFIG}") for name in names if name.endswith(f"/{CONFIG}")):
        raise CheckpointError(f"{message}; add one of its folders to the path: {_listed(folders)}")
    if "config.json" in names and CONFIG not in names:
        raise CheckpointError(f"{message}; it seems to be a whole model, and not an adapter")
    raise CheckpointError(message)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (" and more" if len(names) > _MAX_LISTED else "")


def _choose_within(repository: str, inner: str, listing: Collection[str]) -> list[str]:
    if inner in listing and inner.endswith(".gguf"):
        return [inner]
    folder = inner.rpartition("/")[0] if inner.rpartition("/")[2] in (CONFIG, WEIGHTS, _PICKLE) else inner
    prefix = folder and f"{folder}/"
    names = {name.removeprefix(prefix) for name in listing if name.startswith(prefix)}
    if not names:
        raise CheckpointError(f"{repository} has no adapter at {inner!r:.200}")
    return [prefix + name for name in _choose(f"{repository}/{folder}".rstrip("/"), names)]


def _from_hub(hub: HubClient, inner: str, may_download: bool) -> list[Path]:
    """Like a model, a cached adapter stays at its commit."""
    snapshot = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
    if snapshot:
        cached = snapshot.files()
        with contextlib.suppress(CheckpointError):
            names = _choose_within(hub.repository, inner, snapshot.listing() or cached)
            if cached.issuperset(names):
                return [snapshot.folder / name for name in names]
    if not may_download:
        raise CheckpointError(
            f"{f'{hub.repository}/{inner}'.rstrip('/')!r:.300} is neither a file, a folder nor an adapter in the Hub's"
            " cache, and nothing may be downloaded here"
        )
    names = []
    if snapshot:
        # The repository may also hold a model or other adapters, which another commit would put out of the cache.
        with contextlib.suppress(CheckpointError):
            listing = hub.listing(snapshot, None)
            names = _choose_within(hub.repository, inner, listing)
    if not (snapshot and names):
        snapshot, listing = hub.latest()
        names = _choose_within(hub.repository, inner, listing)
    hub.download(snapshot, names)
    hub.adopt(snapshot, listing)
    return [snapshot.folder / name for name in names]
