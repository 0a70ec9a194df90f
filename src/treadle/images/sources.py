"""Finds the bytes of an image file. A string may have come over HTTP, so it reaches only what the engine allows."""

import binascii
import os
import re
import stat
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import BinaryIO
from urllib.parse import unquote_to_bytes

from treadle.config.images import ImageConfig
from treadle.images.picture import UnreadableImageError
from treadle.system import files

_PIECE_BYTES = 1 << 20
_SCHEME = re.compile(r"\s*(data|file|https?):", re.IGNORECASE)
_BASE64_TEXT = re.compile(r"[\w\s+/=-]*")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    """For the images of one prompt, whose fetches share their time. `is_trusted` lets a string reach anything."""

    def __init__(self, config: ImageConfig, is_trusted: bool = False) -> None:
        self._config = config
        self._is_trusted = is_trusted
        self._fetch_seconds_left = config.max_image_fetch_seconds

    def bytes_of(self, given: str | os.PathLike[str] | bytes | bytearray | memoryview) -> bytes:
        if isinstance(given, str):
            data = self._at_address(given)
        else:
            data = self._in_file(Path(given)) if isinstance(given, os.PathLike) else bytes(given)
        limit = self._config.max_image_bytes
        if len(data) > limit:
            raise UnreadableImageError(f"it has more than the {limit} bytes that max_image_bytes allows")
        return data

    def _at_address(self, address: str) -> bytes:
        match = _SCHEME.match(address)
        if match is None and self._is_trusted:
            # Path's own method raises for a name such as ~draft.png.
            return self._in_file(Path(os.path.expanduser(address)))  # noqa: PTH111
        if match is None:
            raise UnreadableImageError(
                f"{address!r:.40} is not a data, http, https or file URL; in Python, give a file as a pathlib.Path"
            )
        scheme = match[1].lower()
        if scheme == "data":
            return _in_data_url(address)
        return self._at_file_url(address.strip()) if scheme == "file" else self._fetched(address.strip())

    def _fetched(self, url: str) -> bytes:
        from treadle.images.fetching import fetch

        if not (self._is_trusted or self._config.domains):
            raise UnreadableImageError("it is not a data URL, and --allowed-media-domains names no host to fetch from")
        domains = None if self._is_trusted else self._config.domains
        start = monotonic()
        try:
            return fetch(url, domains, self._config.max_image_bytes, self._fetch_seconds_left)
        except TimeoutError:
            limit = self._config.max_image_fetch_seconds
            raise UnreadableImageError(f"fetching took the {limit:g} s that max_image_fetch_seconds allows") from None
        finally:
            self._fetch_seconds_left -= monotonic() - start

    def _at_file_url(self, url: str) -> bytes:
        folder = self._config.folder
        if folder is None and not self._is_trusted:
            raise UnreadableImageError("it is not a data URL, and --allowed-local-media-path names no folder to read")
        path = files.path_of_url(url)
        if path is None:
            raise UnreadableImageError(f"a file URL must be like {files.EXAMPLE_URL}")
        return self._in_file(path, None if self._is_trusted else folder)

    def _in_file(self, path: Path, folder: Path | None = None) -> bytes:
        try:
            with path.open("rb") if folder is None else _open_within(folder, path) as file:
                pieces = iter(partial(file.read, _PIECE_BYTES), b"")
                return b"".join(islice(pieces, self._config.max_image_bytes // _PIECE_BYTES + 1))
        except UnreadableImageError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "it is not a valid path"
            raise UnreadableImageError(f"{str(path)!r:.200} cannot be opened: {reason}") from None


def _open_within(folder: Path, path: Path) -> BinaryIO:
    descriptor = files.open_within(folder, path)
    if descriptor is None:
        raise UnreadableImageError("it is outside the folder of --allowed-local-media-path")
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise UnreadableImageError("it is not a regular file")
        return os.fdopen(os.dup(descriptor), "rb")
    finally:
        os.close(descriptor)


def _in_data_url(url: str) -> bytes:
    """The media type is passed over, since the bytes tell their format."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise UnreadableImageError("a data URL must be like data:image/png;base64,...")
    try:
        if "base64" not in header.lower() and not _BASE64_TEXT.fullmatch(payload):
            return unquote_to_bytes(payload)
        try:
            return binascii.a2b_base64(payload, strict_mode=True)
        except ValueError:
            # A client may have put a whole data URL where only its base64 belongs.
            digits = unquote_to_bytes(payload.rpartition("base64,")[2]).translate(_FROM_URL_SAFE, b" \t\r\n=")
            return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise UnreadableImageError("its data is not valid base64") from None
