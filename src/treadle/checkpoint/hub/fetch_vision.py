"""Fetches what only images need. A cached model is complete without it, so this waits for the first image."""

import logging
from pathlib import Path

from treadle.checkpoint.hub.client import HubClient, HubError
from treadle.checkpoint.hub.fetch import SHORT_WAIT_SECONDS
from treadle.checkpoint.hub.gguf_names import matching_models
from treadle.checkpoint.hub.mmproj_names import mmproj_files, mmprojs_in_repository
from treadle.checkpoint.hub.small_files import IMAGE_SETTINGS, read_image_settings
from treadle.checkpoint.hub.snapshot import Snapshot

logger = logging.getLogger("treadle")


class UnknownFilesError(HubError):
    """The cache has no listing and the Hub gives none, so the repository may not have such a file at all."""


def fetch_image_settings(hub: HubClient, snapshot: Snapshot) -> None:
    listing, cached, absent = snapshot.listing(), snapshot.files(), snapshot.known_absent()
    wanting = [
        name for name in IMAGE_SETTINGS if name not in cached and (name in listing if listing else name not in absent)
    ]
    if not wanting:
        return
    is_usable = read_image_settings(snapshot.folder) is not None
    try:
        listing = hub.listing(snapshot, SHORT_WAIT_SECONDS if is_usable else None)
        hub.download(snapshot, listing.intersection(wanting))
    except HubError as error:
        if not is_usable:
            raise HubError(f"the cached copy of {hub.repository} lacks its {IMAGE_SETTINGS[0]}; {error}") from error


def fetch_mmproj(hub: HubClient, model: Path) -> tuple[Path | None, list[str]]:
    """From the commit that the model's file is of. Also returns the names of that commit's files."""
    snapshot = Snapshot.holding(model, hub.repository, hub.download_dir)
    model_name = model.absolute().relative_to(snapshot.folder.absolute()).as_posix()
    cached, listing = snapshot.files(), snapshot.listing()
    choices = mmprojs_in_repository(model_name, listing or cached)
    spares = [name for name in choices if name in cached]
    if listing is None and not choices:
        try:
            listing = hub.listing(snapshot, SHORT_WAIT_SECONDS)
        except HubError as error:
            raise UnknownFilesError(f"none is cached ({error})") from error
        choices = mmprojs_in_repository(model_name, listing)
    names = sorted(listing or cached)
    if not choices:
        return None, names
    try:
        return _fetched(hub, snapshot, choices[0], SHORT_WAIT_SECONDS if spares else None), names
    except HubError as error:
        if not spares:
            raise
        logger.warning("using %s, since %s", spares[0], error)
        return snapshot.folder / spares[0], names


def lists_mmproj(hub: HubClient, model: Path) -> bool:
    snapshot = Snapshot.holding(model, hub.repository, hub.download_dir)
    model_name = model.absolute().relative_to(snapshot.folder.absolute()).as_posix()
    return bool(mmprojs_in_repository(model_name, snapshot.listing() or snapshot.files()))


def fetch_named_mmproj(hub: HubClient, model: Path, name: str) -> Path:
    snapshot = Snapshot.holding(model, hub.repository, hub.download_dir)
    names = snapshot.listing() or snapshot.files()
    if not (_files_named(name, names) or snapshot.listing()):
        names = hub.listing(snapshot, None)
    if not (found := _files_named(name, names)):
        choices = ", ".join(mmproj_files(names)) or "none"
        raise HubError(f"the mmproj {name!r} is neither a file here nor one of {hub.repository}, which has: {choices}")
    return _fetched(hub, snapshot, found[0], None)


def _files_named(name: str, names: set[str]) -> list[str]:
    return [parts[0] for parts in matching_models(names, name)] if name.lower().endswith(".gguf") else []


def _fetched(hub: HubClient, snapshot: Snapshot, name: str, wait: float | None) -> Path:
    if not (snapshot.folder / name).is_file():
        try:
            # A download would retry for minutes if the Hub is out of reach.
            hub.listing(snapshot, wait)
            hub.download(snapshot, [name])
        except HubError as error:
            raise HubError(f"the cached copy of {hub.repository} lacks {name}; {error}") from error
    return snapshot.folder / name
