"""Asks the Hub for commits, listings and files, and says why it could not. Only this module uses the network."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from treadle.checkpoint.hub import resuming
from treadle.checkpoint.hub.offline import why_offline
from treadle.checkpoint.hub.resuming import RemoteFile
from treadle.checkpoint.hub.small_files import SMALL_FILES
from treadle.checkpoint.hub.snapshot import Snapshot, is_commit
from treadle.checkpoint.hub.weight_names import SINGLE_FILE
from treadle.checkpoint.sentence_transformers.modules import MODULES
from treadle.errors import CheckpointError

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

_Result = TypeVar("_Result")

_PARALLEL_REQUESTS = 8
# For a model that could start without the Hub, once that has answered at all.
_LISTING_SECONDS = 10.0
_SECONDS_BEFORE_RETRIES = (1, 3)
_WRITE_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)
_GIVE_A_TOKEN = "give a token with --hf-token, HF_TOKEN or `hf auth login`"

# By endpoint, a request that is past its deadline. While it hangs, the rest of a load does not wait for another.
_overdue: dict[str, threading.Thread] = {}


class HubError(CheckpointError):
    """The Hub did not give what was asked for."""


class CommitGoneError(HubError):
    """The Hub answers, but no longer has a commit that is in the cache."""


def _status(error: BaseException) -> int:
    """0 if there was no answer."""
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _is_passing(error: BaseException) -> bool:
    return _status(error) == HTTPStatus.TOO_MANY_REQUESTS or _status(error) >= HTTPStatus.INTERNAL_SERVER_ERROR


def _within(seconds: float | None, request: Callable[[], _Result]) -> _Result:
    """The client's timeouts cover neither the look-up of a host's name nor its retries."""
    from huggingface_hub import constants

    if seconds is None:
        return request()
    result: Future[_Result] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    thread = _overdue.get(constants.ENDPOINT)
    if thread is None or not thread.is_alive():
        thread = threading.Thread(target=run, name="treadle-hub", daemon=True)
        thread.start()
        thread.join(seconds)
    if not result.done():
        _overdue[constants.ENDPOINT] = thread
        raise TimeoutError("no answer in time")
    return result.result()


@dataclass(frozen=True)
class HubClient:
    """For one revision of one repository. Every failure is a `HubError` that names its cause."""

    repository: str
    revision: str
    download_dir: str | None
    token: str | None = field(repr=False)

    def latest(self) -> tuple[Snapshot, set[str]]:
        """The commit that the revision means now, and its listing."""
        with self._explained():
            # Listing first would spend half a minute on retries when there is no network.
            commit = self._commit_of("config.json", self.revision)
            if is_commit(self.revision):
                commit = self.revision
            elif commit is None and (names := self._list(self.revision)):
                commit = self._commit_of(min(names), self.revision)
            if commit:
                snapshot = Snapshot(self.repository, commit, self.download_dir)
                if names := self._list_commit(snapshot):
                    return snapshot, names
        raise HubError(f"{self.repository} has no files at the revision {self.revision!r}")

    def listing(self, snapshot: Snapshot, wait: float | None) -> set[str]:
        """The names of the commit's files.

        Even if they are on record, the Hub has to answer first, within `wait` seconds: a download retries for minutes.
        """
        with self._explained():
            # Any file of the commit will do, but not one that a file manager has left there.
            cached = {name for name in snapshot.files() if not name.startswith(".")}
            name = "config.json" if "config.json" in cached else min(cached, default="config.json")
            if _within(wait, partial(self._commit_of, name, snapshot.commit)) is None:
                raise CommitGoneError(
                    f"the Hub no longer has the cached commit {snapshot.commit[:10]} of {self.repository};"
                    f" delete {snapshot.folder} to download the model anew"
                )
            if (names := snapshot.listing()) is None:
                names = _within(wait and _LISTING_SECONDS, partial(self._list_commit, snapshot))
                snapshot.record_listing(names)
        return names

    def download(self, snapshot: Snapshot, names: Iterable[str]) -> None:
        """By commit, so that a model is never a mix of revisions."""
        with self._explained(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            from huggingface_hub import hf_hub_download

            names = list(names)
            if resuming.is_wanted(snapshot.blobs):
                weights = [name for name in set(names) - snapshot.files() if name.endswith(resuming.WEIGHT_SUFFIXES)]
                fetched = resuming.fetch_blobs(self.remote_files(snapshot, sorted(weights)), snapshot.blobs)
                resuming.move_unless_linkable(fetched, snapshot.blobs, snapshot.folder)
            options = {"revision": snapshot.commit, "cache_dir": self.download_dir, "token": self.token}
            list(threads.map(partial(hf_hub_download, self.repository, **options), names))

    def remote_files(self, snapshot: Snapshot, names: Iterable[str]) -> list[RemoteFile]:
        """Only their sizes and hashes are fetched, until they are read."""

        def describe(name: str) -> RemoteFile:
            from huggingface_hub import hf_hub_url

            url = hf_hub_url(self.repository, name, revision=snapshot.commit)
            if not (metadata := self._metadata(url)):
                raise HubError(f"{self.repository} has no {name}")
            return RemoteFile(name, metadata.size or 0, metadata.etag or "", partial(self._read, url))

        with self._explained(), ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            return list(threads.map(describe, names))

    def has_moved_from(self, snapshot: Snapshot, wait: float) -> bool:
        """Whether the revision means another commit by now."""
        with self._explained():
            name = min((name for name in snapshot.files() if not name.startswith(".")), default="config.json")
            return _within(wait, partial(self._commit_of, name, self.revision)) != snapshot.commit

    def adopt(self, snapshot: Snapshot, listing: set[str]) -> None:
        """From now on, the revision means this commit in the cache."""
        with self._explained():
            snapshot.record_listing(listing)
            snapshot.record_as(self.revision)

    def _list(self, revision: str) -> set[str]:
        from huggingface_hub import HfApi

        return set(HfApi().list_repo_files(self.repository, revision=revision, token=self.token))

    def _list_commit(self, snapshot: Snapshot) -> set[str]:
        from huggingface_hub.errors import HfHubHTTPError

        with contextlib.suppress(HfHubHTTPError):
            return self._list(snapshot.commit)
        # Some mirrors list only branches, and the branch may have moved on. Then each file is asked for.
        branch = "main" if is_commit(self.revision) else self.revision
        names = self._list(branch)
        if names and self._commit_of(min(names), branch) == snapshot.commit:
            return names
        cached = snapshot.files()
        candidates = sorted({*names, *SMALL_FILES, SINGLE_FILE, MODULES} - cached)
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            commits = threads.map(partial(self._commit_of, revision=snapshot.commit), candidates)
            return cached | {name for name, commit in zip(candidates, commits, strict=True) if commit}

    def _commit_of(self, name: str, revision: str) -> str | None:
        """None if there is no such file at that revision."""
        from huggingface_hub import hf_hub_url

        metadata = self._metadata(hf_hub_url(self.repository, name, revision=revision))
        return metadata.commit_hash if metadata else None

    def _metadata(self, url: str) -> "HfFileMetadata | None":
        from huggingface_hub import constants, get_hf_file_metadata
        from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

        pauses = list(_SECONDS_BEFORE_RETRIES)
        while True:
            try:
                metadata = get_hf_file_metadata(url, token=self.token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except HfHubHTTPError as error:
                if _status(error) == HTTPStatus.NOT_FOUND and not isinstance(error, RepositoryNotFoundError):
                    return None
                if not (pauses and _is_passing(error)):
                    raise
                time.sleep(pauses.pop(0))
            else:
                if not (metadata.commit_hash and is_commit(metadata.commit_hash)):
                    raise ConnectionError("what answers is not a Hub")
                return metadata

    def _read(self, url: str, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """As `RemoteFile.read`. A broken connection is made again, for as long as that gets further."""
        pauses, furthest = list(_SECONDS_BEFORE_RETRIES), start
        with self._explained():
            while start < stop:
                try:
                    for position, piece in self._read_once(url, start, stop):
                        yield position, piece
                        start = position + len(piece)
                    if start < stop:
                        raise ConnectionError("the file ends early")
                except Exception as error:
                    if start > furthest:
                        pauses, furthest = list(_SECONDS_BEFORE_RETRIES), start
                    if not pauses or (_status(error) and not _is_passing(error)):
                        raise
                    time.sleep(pauses.pop(0))

    def _read_once(self, url: str, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        # The session keeps the token from the other hosts that it is sent on to.
        with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for piece in response.iter_bytes():
                yield position, piece[: stop - position]
                if (position := position + len(piece)) >= stop:
                    return

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise HubError(f"cannot fetch {self.repository}: HF_HUB_OFFLINE is set")
        if reason := why_offline():
            raise HubError(f"cannot fetch {self.repository}: {reason}")
        # Loaded here, so that its third of a second counts against no deadline.
        import huggingface_hub.hf_api  # noqa: F401

        try:
            yield
        except HubError:
            raise
        # The Hub's client raises its own errors, its HTTP library's and the system's.
        except Exception as error:
            raise HubError(self._cause(error)) from error

    def _cause(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        name, status = self.repository, _status(error)
        said = getattr(error, "server_message", None) or (f"status {status}" if status else str(error))
        detail = said.strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated: accept its licence at https://huggingface.co/{name}, and {_GIVE_A_TOKEN}"
                f" (the Hub says: {detail})"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self.revision!r} on the Hub"
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return f"{name} has no {error.response.url.path.rpartition('/')[2]}"
        # To a stranger, the Hub answers 401 for a model that does not exist, as it does for a private one.
        is_hidden = status == HTTPStatus.UNAUTHORIZED and "credentials" not in detail
        if is_hidden or status == HTTPStatus.NOT_FOUND or isinstance(error, errors.HFValidationError):
            at = "" if self.revision == "main" else f" with the revision {self.revision!r}"
            return f"{name!r} is neither a folder nor a model on the Hub{at}; if it is private, {_GIVE_A_TOKEN}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"the Hub refused access to {name} ({detail}); check the name, and {_GIVE_A_TOKEN} that may read it"
        if status:
            return f"cannot fetch {name}: the Hub answers with the status {status}; try again later"
        if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
            return f"cannot write {name} to the cache ({error}); give another --download-dir"
        return f"cannot fetch {name}: the Hub at {urlsplit(constants.ENDPOINT).hostname} cannot be reached ({detail})"
