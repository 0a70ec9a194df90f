"""Decides when the cache is enough, what to fetch when it is not, and what to do when the Hub cannot help.

A cached model stays at its commit. If it can start at all, it neither waits long for the Hub nor fails for it.
"""

import contextlib
import logging
from collections.abc import Collection, Container
from pathlib import Path

from treadle.checkpoint.hub.client import CommitGoneError, HubClient, HubError
from treadle.checkpoint.hub.gguf_names import gguf_hint, matching_models, model_names
from treadle.checkpoint.hub.small_files import (
    TOKENIZERS,
    lacking,
    perhaps_lacking,
    pooling_files_lacking,
    pooling_files_perhaps_lacking,
    small_files_among,
)
from treadle.checkpoint.hub.snapshot import Snapshot
from treadle.checkpoint.hub.weight_names import SINGLE_FILE, module_weight_name, weight_names
from treadle.checkpoint.sentence_transformers.modules import MODULES
from treadle.errors import CheckpointError

logger = logging.getLogger("treadle")

# How long the Hub has for its first answer, if the model could start without it.
SHORT_WAIT_SECONDS = 2.0
# A model without weights will most likely need the Hub in any case.
_LONG_WAIT_SECONDS = 10.0

# A load looks at one model several times.
_warned_of: set[Path] = set()


def _warn_once(subject: Path, message: str) -> None:
    if subject not in _warned_of:
        _warned_of.add(subject)
        logger.warning("%s", message)


def fetch_small_files(hub: HubClient, one_of: Collection[str]) -> Snapshot:
    """Unless it has `one_of` these files, the cache alone is of no use to the caller."""
    snapshot = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
    if snapshot is None:
        return _fetch_latest(hub, one_of)
    if not (_wanting(snapshot) or pooling_files_lacking(snapshot.folder, snapshot.listing() or ())):
        return snapshot
    cached = snapshot.files()
    has_weights = any(name.endswith(".safetensors") for name in cached)
    is_usable = not cached.isdisjoint(one_of)
    wait = _LONG_WAIT_SECONDS if "config.json" in one_of and not has_weights else SHORT_WAIT_SECONDS
    try:
        _complete(hub, snapshot, wait if is_usable else None)
    except HubError as error:
        if isinstance(error, CommitGoneError) and not has_weights:
            return _fetch_latest(hub, one_of)
        if not is_usable:
            raise
        _warn_of_wanting(snapshot, error)
    return snapshot


def _fetch_latest(hub: HubClient, one_of: Collection[str]) -> Snapshot:
    snapshot, listing = hub.latest()
    if listing.isdisjoint(one_of):
        raise missing_file_error(hub.repository, one_of, listing)
    _download_small_files(hub, snapshot, listing)
    hub.adopt(snapshot, listing)
    return snapshot


def _download_small_files(hub: HubClient, snapshot: Snapshot, listing: set[str]) -> None:
    # The first files show whether the other tokenizers are needed, and which modules there are.
    first = small_files_among(listing).difference(TOKENIZERS[1:])
    hub.download(snapshot, [*first, *pooling_files_lacking(snapshot.folder, listing)])
    hub.download(snapshot, [*lacking(snapshot.folder, listing), *pooling_files_lacking(snapshot.folder, listing)])


def missing_file_error(model: str, one_of: Collection[str], names: Collection[str]) -> CheckpointError:
    return CheckpointError(f"{model} has no {' or '.join(one_of)}{gguf_hint(names)}")


def _wanting(snapshot: Snapshot) -> list[str]:
    if listing := snapshot.listing():
        return lacking(snapshot.folder, listing)
    return perhaps_lacking(snapshot.folder, snapshot.known_absent())


def _complete(hub: HubClient, snapshot: Snapshot, wait: float | None = None) -> set[str]:
    """Fetches the small files, and returns the listing."""
    listing = hub.listing(snapshot, wait)
    _download_small_files(hub, snapshot, listing)
    return listing


def _warn_of_wanting(snapshot: Snapshot, cause: HubError) -> None:
    if not (names := ", ".join(_wanting(snapshot))):
        return
    if snapshot.listing():
        lack = f"lacks {names}, so"
    else:
        lack = f"may be incomplete, which one start with the Hub would settle. If the model has {names}, then"
    message = f"the cached copy of {snapshot.repository} {lack} end tokens, defaults or prompts may be wrong; {cause}"
    _warn_once(snapshot.folder, message)


def fetch_pooling_files(hub: HubClient, snapshot: Snapshot, is_embedder: bool) -> None:
    """Vectors that are pooled in another way look as good as the right ones, so a lack of these files is refused."""
    if not _pooling_files_wanting(snapshot):
        return
    try:
        _complete(hub, snapshot, SHORT_WAIT_SECONDS)
    except HubError as error:
        names = _pooling_files_wanting(snapshot)
        # The files in folders are those that modules.json names.
        is_sure = snapshot.listing() is not None or any("/" in name for name in names)
        message = f"the cached copy of {snapshot.repository} {'lacks' if is_sure else 'may lack'} {', '.join(names)}"
        if is_sure or (is_embedder and MODULES in names):
            raise HubError(
                f"{message}, which can say how the model pools; {error}. Start it once with the Hub, or to use it as"
                f" it is, give the folder {snapshot.folder} as the model"
            ) from error
        _warn_once(snapshot.folder / MODULES, f"{message}, so prompts, lengths or activations may be wrong; {error}")


def _pooling_files_wanting(snapshot: Snapshot) -> list[str]:
    if listing := snapshot.listing():
        return pooling_files_lacking(snapshot.folder, listing)
    return pooling_files_perhaps_lacking(snapshot.folder, snapshot.known_absent())


def fetch_module_weights(hub: HubClient, snapshot: Snapshot, module: str) -> Path:
    """Those of the module of sentence-transformers' that has this folder."""
    with contextlib.suppress(CheckpointError):
        return snapshot.folder / module_weight_name(hub.repository, module, snapshot.files())
    try:
        listing = _complete(hub, snapshot)
    except HubError as error:
        raise HubError(f"the cached copy of {hub.repository} lacks {module}/{SINGLE_FILE}; {error}") from error
    name = module_weight_name(hub.repository, module, listing)
    hub.download(snapshot, [name])
    return snapshot.folder / name


def fetch_weights(hub: HubClient, snapshot: Snapshot, wanted: Container[str]) -> list[Path]:
    """The files that hold the tensors of these names."""
    cached = snapshot.files()
    with contextlib.suppress(CheckpointError):
        names = weight_names(hub.repository, snapshot.folder, cached, wanted)
        if cached.issuperset(names):
            return [snapshot.folder / name for name in names]
    # A rank on another host may not have the index yet.
    listing = _complete(hub, snapshot)
    names = weight_names(hub.repository, snapshot.folder, listing, wanted)
    hub.download(snapshot, names)
    return [snapshot.folder / name for name in names]


def fetch_gguf(hub: HubClient, label: str) -> Path:
    """The first file of the model, with its other parts beside it."""
    snapshot = Snapshot.cached(hub.repository, hub.revision, hub.download_dir)
    if snapshot is None:
        return _download_gguf(hub, None, label)
    cached = snapshot.files()
    models = matching_models(snapshot.listing() or cached, label)
    if models and cached.issuperset(models[0]):
        return snapshot.folder / models[0][0]
    # A worse match, or one that was left behind when some tool moved the branch.
    places = [snapshot, *snapshot.others()] if hub.revision == "main" else [snapshot]
    spares = [each.folder / parts[0] for each in places for parts in matching_models(each.files(), label)]
    try:
        return _download_gguf(hub, snapshot, label, SHORT_WAIT_SECONDS if spares else None)
    except HubError as error:
        if not spares:
            raise
        _warn_once(spares[0], f"using {spares[0]}, which may not be the file that {label} means today; {error}")
        return spares[0]


def find_gguf(
    hub: HubClient, snapshot: Snapshot | None, label: str, wait: float | None = None
) -> tuple[Snapshot, set[str], list[list[str]]]:
    """A commit, its listing, and the parts of each model there that the label could mean.

    It is the cached commit if that has the type, so that the types that are cached already stay in use.
    """
    listing: set[str] = set()
    if snapshot:
        with contextlib.suppress(CommitGoneError):
            listing = hub.listing(snapshot, wait)
    if not (snapshot and matching_models(listing, label)):
        snapshot, listing = hub.latest()
    models = matching_models(listing, label)
    if not models:
        choices = ", ".join(model_names(listing)) or "none"
        raise HubError(f"{hub.repository} has no GGUF file of the type {label}; it has: {choices}")
    return snapshot, listing, models


def _download_gguf(hub: HubClient, snapshot: Snapshot | None, label: str, wait: float | None = None) -> Path:
    snapshot, listing, models = find_gguf(hub, snapshot, label, wait)
    if others := ", ".join(parts[0] for parts in models[1:]):
        logger.warning("taking %s for %s; to have %s, give its name in place of the type", models[0][0], label, others)
    hub.download(snapshot, models[0])
    hub.adopt(snapshot, listing)
    return snapshot.folder / models[0][0]
