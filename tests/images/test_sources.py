"""Data URLs, files and fetching. Every address is that of a server which the test runs on loopback."""

import asyncio
import base64
import gzip
import os
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
import typer
from typer.testing import CliRunner

from tests.images.files import noise, read, reader, saved
from treadle import EngineArgs, InvalidRequestError
from treadle.cli.list_flags import CommandWithLists
from treadle.cli.options import with_flags
from treadle.images.sources import Sources

# Its base64 needs padding.
PNG = next(data for width in range(20, 30) if len(data := saved(noise(9, width))) % 3)
DIGEST = read(PNG).digest
INFLATING = gzip.compress(bytes(30 << 20))


def test_data_urls_as_clients_write_them():
    text = base64.b64encode(PNG).decode()
    assert {"+", "/", "="} <= set(text)
    for url in (
        *(f"data:{header},{text}" for header in ("image/png;base64", "image/jpeg;base64", ";base64", "image/png", "")),
        f" DATA:image/png;charset=utf-8;BASE64, {text}\n",
        f"data:image/png;base64,{text.rstrip('=')}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png;base64,data:image/png;base64,{text}",
        "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(PNG).decode()}",
        f"data:image/png,{quote(PNG)}",
    ):
        assert read(url).digest == DIGEST
    for url, cause in [
        (f"data:image/png;base64,{PNG!r}", "not valid base64"),
        ("data:image/png;base64,\ud800é", "not valid base64"),
        ("data:image/png;base64", "must be like"),
        ("data:image/png;base64,", "empty"),
        ("data:image/svg+xml,<svg/>", "SVG"),
        (__file__, "pathlib.Path"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(url)


@pytest.fixture
def folder(tmp_path):
    """Beside it are a secret, and a folder whose name starts with its own."""
    for name in ("open/inner/a b.png", "open-not/a.png", "secret.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(PNG)
    return tmp_path / "open"


def test_files_within_the_folder(folder):
    path = folder / "inner/a b.png"
    (folder / "link.png").symlink_to(path)
    (alias := folder.parent / "alias").symlink_to(folder)
    urls = [path.as_uri(), f"file:{path}", f"FILE://localhost{path}", f"file://{alias}/inner/../link.png"]
    for allowed in (folder, str(alias)):
        assert {each.digest for each in reader(allowed_local_media_path=allowed).read(urls, "images")} == {DIGEST}
    assert read(path).digest == DIGEST
    with pytest.raises(InvalidRequestError, match="--allowed-local-media-path names no folder"):
        read(path.as_uri())


def test_nothing_leads_out_of_the_folder(folder):
    (folder / "link.png").symlink_to(folder.parent / "secret.png")
    (folder / "up").symlink_to(folder.parent)
    os.mkfifo(folder / "pipe")
    with (folder / "huge").open("wb") as file:
        file.truncate(1 << 34)
    leaving = ["/../secret.png", "/%2e%2e/secret.png", "/link.png", "/up/secret.png", "-not/a.png", "/../missing.png"]
    for ending, cause in [
        *[(each, "it is outside the folder") for each in leaving],
        *[(each, "not a regular file") for each in ("", "/inner", "/pipe")],
        ("/missing.png", "No such file"),
        ("/a%00.png", "not a valid path"),
        ("/huge", "max_image_bytes"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(f"file://{folder}{ending}", allowed_local_media_path=folder, max_image_bytes="1M")


def test_a_link_that_appears_after_the_check_is_not_followed(folder, monkeypatch):
    (folder.parent / "open-not/a b.png").write_bytes(PNG)
    open_descriptor = os.open

    def swapping(*arguments, **options):
        if not (folder / "inner").is_symlink():
            (folder / "inner").rename(folder / "moved")
            (folder / "inner").symlink_to(folder.parent / "open-not")
        return open_descriptor(*arguments, **options)

    monkeypatch.setattr(os, "open", swapping)
    with pytest.raises(InvalidRequestError, match="cannot be opened"):
        read((folder / "inner/a b.png").as_uri(), allowed_local_media_path=folder)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls.append(self.path)
        route, _, rest = self.path[1:].partition("/")
        # The client hangs up on those that never end.
        with suppress(ConnectionError):
            if route in ("to", "loop"):
                self.answer(302, b"", {"Location": unquote(rest) or "/loop"})
            elif route in ("gzip", "inflating"):
                self.answer(200, gzip.compress(PNG) if route == "gzip" else INFLATING, {"Content-Encoding": "gzip"})
            elif route == "long":
                self.answer(200, b"", {})
                for _ in range(1000):
                    self.wfile.write(bytes(1 << 16))
            elif route == "drip":
                for byte in b"HTTP/1.0 200 OK\r\nX: " + b"a" * 200:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.05)
            else:
                time.sleep(0.2 if route == "slow" else 0)
                self.answer(404 if route == "missing" else 200, PNG, {})
        self.server.answered.set()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.answered = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as server:
        yield server


@pytest.fixture
def forbidden():
    with serving() as server:
        yield server
        assert not server.calls


def test_fetching_from_an_allowed_host(server):
    port = server.server_port
    for url, domains in [
        (f"{server.url}/a.png", ["127.0.0.1"]),
        (f"{server.url}/gzip", [server.host]),
        (f"{server.url}/to//to//a.png", "localhost, 127.0.0.1"),
        (f"{server.url}/to/http://localhost:{port}/a.png", ["127.0.0.1", "localhost"]),
        (f" HTTP://name:word@LocalHost:{port}/a b.png", ["LOCALHOST."]),
    ]:
        assert read(url, allowed_media_domains=domains).digest == DIGEST

    async def within_a_loop():
        return read(server.url, allowed_media_domains=[server.host])

    assert asyncio.run(within_a_loop()).digest == DIGEST


def test_a_fetch_goes_through_the_environments_proxy(server, forbidden, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    assert read(f"{forbidden.url}/a.png", allowed_media_domains=[forbidden.host]).digest == DIGEST
    assert server.calls == [f"{forbidden.url}/a.png"]


def test_an_address_that_the_user_typed_needs_no_flag(server):
    sources = Sources(EngineArgs("unused").image_config(), is_trusted=True)
    assert sources.bytes_of(f"{server.url}/to//a.png") == PNG


def test_no_address_or_redirect_leaves_the_domains(server, forbidden, folder):
    with pytest.raises(InvalidRequestError, match="--allowed-media-domains names no host"):
        read(forbidden.url)
    allowed = f"localhost:{server.server_port}"
    for target, domain in [
        (forbidden.url, "localhost"),
        (f"http://localhost@{forbidden.host}/", "localhost"),
        (f"http://{allowed}@{forbidden.host}/", allowed),
        (f"http://localhost\\@{forbidden.host}/", "localhost"),
        (f"{forbidden.url}#@localhost/", "localhost"),
        (f"{forbidden.url}?@localhost/", "localhost"),
        (f"http://localhost:{forbidden.server_port}/", allowed),
    ]:
        for url, opening in [(target, "is at"), (f"http://{allowed}/to/{quote(target)}", "redirects to")]:
            with pytest.raises(InvalidRequestError, match=f"it {opening} .* not in --allowed-media-domains"):
                read(url, allowed_media_domains=[domain])
    for target in (f"//{forbidden.host}/", f"file://localhost{folder}/inner/a%20b.png"):
        with pytest.raises(InvalidRequestError, match="it redirects to"):
            read(f"http://{allowed}/to/{quote(target)}", allowed_media_domains=allowed, allowed_local_media_path=folder)
    with pytest.raises(InvalidRequestError, match="not in --allowed-media-domains"):
        read(f"http://localhost:{forbidden.server_port}/", allowed_media_domains=["host", "local", "localhost.test"])


def test_a_failed_fetch_names_its_cause(server):
    for url, cause in [
        (f"{server.url}/missing", "status 404"),
        (f"{server.url}/loop", "redirects more than 5 times"),
        (f"https://{server.host}/", "fetching it failed"),
        (f"{server.url}/\0", "fetching it failed"),
        (f"{server.url}/\ud800", "fetching it failed"),
        ("http:///a.png", "not a valid http"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(url, allowed_media_domains=[server.host])
    assert server.calls.count("/loop") == 6


@pytest.mark.parametrize("route", ["long", "inflating"])
def test_a_fetch_stops_at_the_limit_of_bytes(server, route):
    images = reader(allowed_media_domains=[server.host], max_image_bytes="100k")
    images.read([server.url], "images")
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match="max_image_bytes"):
            images.read([f"{server.url}/{route}"], "images")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_the_fetches_of_a_prompt_share_their_time(server):
    images = reader(allowed_media_domains=[server.host], max_image_fetch_seconds=1)
    with pytest.raises(InvalidRequestError, match="1 s that max_image_fetch_seconds allows"):
        images.read([f"{server.url}/drip"], "images")
    # The connection is closed too: the server would go on for 11 s.
    assert server.answered.wait(5)
    with pytest.raises(InvalidRequestError, match=r"image [2-5] .* max_image_fetch_seconds"):
        images.read([f"{server.url}/slow"] * 20, "images")


@pytest.mark.parametrize(
    "words",
    [
        "model --allowed-media-domains a.test b.test:80 ::1 --seed 1",
        "--allowed_media_domains a.test --allowed-media-domains b.test:80 [::1] -- model",
        "--allowed-media-domains=a.test,b.test:80,::1 model",
    ],
)
def test_the_command_line_takes_several_domains(words):
    app = typer.Typer(context_settings={"token_normalize_func": lambda name: name.replace("_", "-")})
    found = []

    @app.command(cls=CommandWithLists, context_settings=app.info.context_settings)
    @with_flags
    def command(args):
        found.append((args.model, args.image_config().domains))

    CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert found == [("model", (("a.test", None), ("b.test", 80), ("::1", None)))]
