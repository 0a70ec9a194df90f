"""Fetches an image over HTTP, within bounds on its hosts, its bytes and its time."""

import asyncio
import functools
import ssl
import threading
import zlib
from collections.abc import Collection
from concurrent.futures import Future

import httpx

from treadle.config.images import Domain
from treadle.images.picture import UnreadableImageError
from treadle.version import __version__

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": f"treadle/{__version__}", "Accept-Encoding": "identity"}
# Makes zlib take a gzip header as well as its own.
_EITHER_HEADER = zlib.MAX_WBITS | 32


def fetch(address: str, domains: Collection[Domain] | None, max_bytes: int, seconds: float) -> bytes:
    """Stops a little past `max_bytes`, and raises TimeoutError after `seconds`. `domains` of None allows any host."""
    if seconds <= 0:
        raise TimeoutError
    result: Future[bytes] = Future()

    # httpx's own timeouts are for each read, so only cancelling stops a server that sends a byte at a time. The loop
    # has a thread of its own, since the caller's may have a loop already, and a name's look-up cannot be cancelled.
    def run() -> None:
        try:
            result.set_result(asyncio.run(asyncio.wait_for(_follow(address, domains, max_bytes), seconds)))
        except (httpx.HTTPError, httpx.InvalidURL, zlib.error, UnicodeError) as error:
            result.set_exception(UnreadableImageError(f"fetching it failed ({str(error) or repr(error):.100})"))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="treadle-fetch", daemon=True).start()
    return result.result(seconds)


async def _follow(address: str, domains: Collection[Domain] | None, max_bytes: int) -> bytes:
    url = httpx.URL(address)
    async with httpx.AsyncClient(headers=_HEADERS, verify=_tls_context(), timeout=None) as client:
        for num_redirects in range(_MAX_REDIRECTS + 1):
            _check(url, domains, "it redirects to" if num_redirects else "it is at")
            async with client.stream("GET", url, follow_redirects=False) as response:
                if response.next_request is None:
                    return await _body(response, max_bytes)
                url = response.next_request.url
    raise UnreadableImageError(f"it redirects more than {_MAX_REDIRECTS} times")


def _check(url: httpx.URL, domains: Collection[Domain] | None, opening: str) -> None:
    """The URL is the very object that is then fetched, so no second parser can see another host in it."""
    if url.scheme not in _DEFAULT_PORTS or not url.raw_host or not 0 <= (url.port or 0) < 1 << 16:
        raise UnreadableImageError(f"{opening} an address that is not a valid http or https URL")
    hosts = {host.lower().removesuffix(".") for host in (url.host, url.raw_host.decode())}
    ports = (None, _DEFAULT_PORTS[url.scheme] if url.port is None else url.port)
    if domains is not None and not any(each.host in hosts and each.port in ports for each in domains):
        raise UnreadableImageError(f"{opening} {url.netloc.decode():.100}, which is not in --allowed-media-domains")


async def _body(response: httpx.Response, max_bytes: int) -> bytes:
    if not response.is_success:
        raise UnreadableImageError(f"its server answered with status {response.status_code}")
    encoding = response.headers.get("Content-Encoding", "").lower()
    body = bytearray()
    # httpx would inflate each piece whole, however large it became.
    async for piece in response.aiter_raw():
        body += piece
        if len(body) > max_bytes:
            return bytes(body)
    if encoding in ("gzip", "x-gzip", "deflate"):
        return zlib.decompressobj(_EITHER_HEADER).decompress(body, max_bytes + 1)
    return bytes(body)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Reading the certificates takes longer than many a fetch."""
    return httpx.create_ssl_context()
