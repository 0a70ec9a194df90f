"""Tells the name of an adapter from that of a model, for the commands that take either. No weights are fetched."""

import re
from collections.abc import Collection
from pathlib import Path

from treadle.checkpoint import repository_of
from treadle.checkpoint.adapters.finding import CONFIG, HUB_NAME, WEIGHTS
from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.checkpoint.hub.weight_names import INDEX, SINGLE_FILE
from treadle.config import EngineArgs

# The converter writes this key second. Between it and its value lie a type and a length.
_ADAPTER_TYPE = re.compile(rb"GGUF.*general\.type.{12}adapter", re.DOTALL)
_PEEKED_BYTES = 1 << 12


def hub_of(args: EngineArgs) -> HubClient | None:
    """For the repository of a model or an adapter. None if the name is that of something here."""
    repository = repository_of(args)
    if repository.is_local:
        return None
    if found := HUB_NAME.fullmatch(args.model):
        return HubClient(found["repository"], args.revision or "main", args.download_dir, args.hf_token)
    return repository.hub


def is_gguf_adapter(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_ADAPTER_TYPE.match(file.read(_PEEKED_BYTES)))


def names_an_adapter(args: EngineArgs) -> bool:
    path = Path(args.model).expanduser()
    if path.is_dir():
        return _holds_only_adapters([each.name for each in path.iterdir()])
    if path.is_file():
        return path.name in (CONFIG, WEIGHTS) or is_gguf_adapter(path)
    hub, found = hub_of(args), HUB_NAME.fullmatch(args.model)
    if not (hub and found):
        return False
    inner = (found["inner"] or "").rstrip("/")
    # Only an adapter is named by a path within its repository.
    if inner and args.model[found.start("inner") - 1] == "/":
        return True
    snapshot = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
    try:
        snapshot, names = (snapshot, snapshot.listing() or snapshot.files()) if snapshot else hub.latest()
    except HubError as error:
        raise repository_of(args).with_hint(error) from None
    if f"{inner}/{CONFIG}" in names or (not inner and _holds_only_adapters(names)):
        return True
    ggufs = [name for name in names if name.endswith(".gguf") and inner in ("", name)]
    if len(ggufs) != 1 or (not inner and "config.json" in names):
        return False
    if (snapshot.folder / ggufs[0]).is_file():
        return is_gguf_adapter(snapshot.folder / ggufs[0])
    (file,) = hub.remote_files(snapshot, ggufs)
    return bool(_ADAPTER_TYPE.match(file.beginning(_PEEKED_BYTES)))


def _holds_only_adapters(names: Collection[str]) -> bool:
    """Some trainers save the base model's config.json beside an adapter."""
    if CONFIG in names:
        return INDEX not in names and SINGLE_FILE not in names
    return "config.json" not in names and any(name.endswith(f"/{CONFIG}") for name in names)
