"""Clients that are silent, slow or many do no harm to the others."""

import contextlib
import http.client
import json
import resource
import select
import socket
import threading
import time

import httpx
import psutil
import pytest

from benchmarks.servers import running
from tests.support import TREADLE, wait_until
from treadle.server import acceptor, process
from treadle.server.repeated_logs import MAX_REPEATS
from treadle.system import network

BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
REQUEST = HEAD % len(BODY) + BODY
UNFINISHED = {"nothing": b"", "headers": REQUEST[:40], "body": REQUEST[:-5]}
LARGE_REPLY_BYTES = 24 << 20
TIMEOUT = 0.3


@pytest.fixture(params=["asyncio", "uvloop"])
def serve(serve, request, monkeypatch):
    """With each loop that uvicorn may find installed, and with a route whose reply fills any socket."""
    monkeypatch.setattr(network, "EVENT_LOOP", request.param)
    create_app = process.create_app

    def with_large_reply(catalog):
        app = create_app(catalog)
        app.get("/large")(lambda: "a" * (LARGE_REPLY_BYTES - 2))
        return app

    monkeypatch.setattr(process, "create_app", with_large_reply)
    return serve


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def open_and_send(port, data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
            connection.sendall(data)
            return connection

        yield open_and_send


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def status_on(connection):
    reply = reply_on(connection)
    reply.read()
    return reply.status


def wait_until_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def is_quiet(connection):
    return not select.select([connection], [], [], 0)[0]


def room_for(capacity, monkeypatch):
    monkeypatch.setattr(network, "raise_descriptor_limit", lambda: capacity)


def test_a_silent_client_is_dropped_wherever_it_stops(serve, connect):
    server = serve(connection_timeout=TIMEOUT)
    silent = [connect(server.port, data) for data in UNFINISHED.values()]
    for data in (UNFINISHED["headers"], UNFINISHED["body"]):
        reused = connect(server.port, REQUEST)
        assert status_on(reused) == 200
        assert status_on(connect(server.port, REQUEST)) == 200
        reused.sendall(data)
        silent.append(reused)
    for connection in silent:
        wait_until_closed(connection)


def test_a_client_that_never_reads_is_dropped(serve, connect, caplog):
    connection = connect(serve(connection_timeout=TIMEOUT).port, b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n")
    wait_until(lambda: "--connection-timeout" in caplog.text)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        reply_on(connection).read()


def test_a_wait_for_an_answer_and_a_pause_between_requests_are_not_silence(serve, connect):
    server = serve(connection_timeout=TIMEOUT)
    kept_alive = connect(server.port, REQUEST)
    assert status_on(kept_alive) == 200
    server.gate.closed = True
    waiting = connect(server.port, REQUEST)
    for _ in range(3):
        wait_until_closed(connect(server.port))
    server.gate.open()
    kept_alive.sendall(REQUEST)
    assert (status_on(waiting), status_on(kept_alive)) == (200, 200)


@pytest.mark.slow
def test_a_slow_upload_and_a_slow_reader_outlast_the_timeout(serve, connect):
    server = serve(connection_timeout=1.5)
    reader = reply_on(connect(server.port, b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n"))
    uploader = connect(server.port, HEAD % len(BODY))
    num_read = 0
    for byte in BODY:
        time.sleep(0.12)
        uploader.sendall(bytes([byte]))
        num_read += len(reader.read(512 << 10))
    assert (status_on(uploader), num_read + len(reader.read())) == (200, LARGE_REPLY_BYTES)


def test_the_oldest_idle_connections_make_way_and_requests_stay(serve, connect, monkeypatch):
    room_for(8, monkeypatch)
    server = serve(connection_timeout=3600)
    server.gate.closed = True
    waiting = connect(server.port, REQUEST)
    uploading = connect(server.port, UNFINISHED["body"])
    wait_until(lambda: server.gate.waiting)
    idle = [connect(server.port, UNFINISHED["headers" if index % 2 else "nothing"]) for index in range(30)]
    assert server.http.get("/health").status_code == 200
    for connection in idle[:20]:
        wait_until_closed(connection)
    assert is_quiet(idle[-1])
    server.gate.open()
    uploading.sendall(REQUEST[-5:])
    assert (status_on(waiting), status_on(uploading)) == (200, 200)


def test_stalled_uploads_make_way_if_nothing_is_idle(serve, connect, monkeypatch):
    room_for(4, monkeypatch)
    server = serve(connection_timeout=3600)
    for _ in range(6):
        connect(server.port, UNFINISHED["body"])
    assert server.http.get("/health").status_code == 200


def test_more_requests_than_there_is_room_for_wait_their_turn(serve, connect, monkeypatch, caplog):
    room_for(4, monkeypatch)
    server = serve()
    server.gate.closed = True
    connections = [connect(server.port, REQUEST) for _ in range(12)]
    wait_until(lambda: caplog.text.count("all 4 connections are in use") == MAX_REPEATS)
    server.gate.open()
    assert [status_on(connection) for connection in connections] == [200] * 12


def test_a_request_that_lies_unread_behind_a_busy_loop_does_not_make_way(serve, connect, monkeypatch):
    room_for(2, monkeypatch)
    server = serve()
    held_up = threading.Event()
    connections = [connect(server.port), connect(server.port)]
    make_room = acceptor.Acceptor._make_room

    def make_room_late(self):
        if not held_up.is_set():
            held_up.set()
            for connection in connections[:2]:
                connection.sendall(REQUEST)
            time.sleep(0.3)
        make_room(self)

    monkeypatch.setattr(acceptor.Acceptor, "_make_room", make_room_late)
    connections.append(connect(server.port, REQUEST))
    assert held_up.wait(30)
    assert [status_on(connection) for connection in connections] == [200] * 3


def test_no_body_is_awaited_that_no_route_would_get(serve, connect):
    def status(server, start):
        return status_on(connect(server.port, start + b" HTTP/1.1\r\nHost: a\r\nContent-Length: 16000000\r\n\r\n"))

    starts = [b"POST /health", b"GET /health", b"POST /", b"POST /nothing", b"PUT /v1/completions"]
    with_key, without_key = serve(api_key="k"), serve()
    assert [status(with_key, start) for start in [*starts, b"POST /v1/completions"]] == [405, 200, 405, 401, 401, 401]
    assert [status(without_key, start) for start in starts] == [405, 200, 405, 404, 405]


def test_headers_may_be_long_but_not_endless(serve, connect):
    server = serve(connection_timeout=3600)
    assert server.http.get("/health", headers={"Cookie": "a" * 200_000}).status_code == 200
    connection = connect(server.port, b"GET /health HTTP/1.1\r\nCookie: ")
    with pytest.raises(ConnectionError):
        connection.sendall(b"a" * (64 << 20))


@pytest.mark.parametrize(("limits", "expected"), [((64, 4096), (4096, 3968)), ((256, 256), (256, 128))])
def test_the_soft_limit_is_raised_as_far_as_the_hard_one_allows(limits, expected, monkeypatch):
    current = [limits]
    monkeypatch.setattr(resource, "getrlimit", lambda _: current[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: current.append(new))
    capacity = network.raise_descriptor_limit()
    assert (current[-1][0], capacity) == expected


def test_a_server_with_few_descriptors_serves_through_a_crowd_and_logs_little(tiny_folder, tmp_path, connect):
    log = tmp_path / "log"
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", TREADLE, "serve", tiny_folder, "--num-threads", 1]
    with log.open("w") as file, running([*command, "--connection-timeout", 3600], stderr=file) as server:
        port = httpx.URL(server.url).port
        for _ in range(260):
            connect(port)
        assert status_on(connect(port, REQUEST)) == 200
        assert psutil.Process(server.process.pid).num_fds() < 100
        for _ in range(50):
            assert status_on(connect(port, b"\0\r\n\r\n")) == 400
            assert status_on(connect(port, b"GET /v1/models HTTP/1.0\r\n\r\n")) == 200
        server.process.terminate()
        server.process.wait()
    lines = log.read_text().splitlines()
    assert f"left out {50 - MAX_REPEATS} more like this: Invalid HTTP request received." in lines
    assert sum(line.startswith("GET /v1/models") for line in lines) == 50
    assert len(lines) < 50 + 3 * MAX_REPEATS
