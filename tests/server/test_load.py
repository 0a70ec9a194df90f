import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from benchmarks.servers import NO_SPECULATION, running
from tests.support import SMOL, TREADLE, assert_no_block_is_held, run_cli, wait_until
from treadle.tasks import sampling

COMPLETE = "/v1/completions"
LONG = {"prompt": [5] * 500, "max_tokens": 500, "ignore_eos": True}


def send_and_wait(server, body, receive_buffer=None):
    """Posts over a bare socket, which the test can close or leave unread."""
    connection, content = socket.socket(), json.dumps(body)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", server.port))
    known = set(server.engine.core._tasks)
    head = f"POST {COMPLETE} HTTP/1.0\r\nAuthorization: Bearer k\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    wait_until(lambda: set(server.engine.core._tasks) - known)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("queued", 0), ("prefill", 1), ("decode", 3)])
def test_a_client_that_leaves_is_dropped_before_another_step(serve, stream, phase, steps):
    server = serve({"max_num_seqs": 1}, api_key="k")
    server.gate.closed = True
    ahead = [send_and_wait(server, LONG)] if phase == "queued" else []
    connection = send_and_wait(
        server, LONG | {"stream": stream, "prompt": [6] * (5 if phase == "decode" else 1000), "max_tokens": 20}
    )
    for _ in range(steps):
        server.gate.allow_a_step()
    wait_until(lambda: server.gate.waiting)
    assert server.engine.stats.num_generated_tokens == (steps if phase == "decode" else 0)
    for remaining, leaving in reversed(list(enumerate([*ahead, connection]))):
        leaving.close()
        wait_until(lambda: server.engine.get_num_unfinished_requests() == remaining)  # noqa: B023
    assert_no_block_is_held(server.engine)


def test_a_long_step_keeps_the_stream_alive_and_health_answering(serve):
    server = serve(keep_alive_seconds=0.02)
    server.gate.closed = True
    with server.http.stream("POST", COMPLETE, json={"prompt": "hi", "stream": True}) as reply:
        lines = filter(None, reply.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        assert server.http.get("/health").status_code == server.http.get("/metrics").status_code == 200
        server.gate.open()
        assert "data: [DONE]" in lines


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(serve):
    server = serve()
    body = {"prompt": "hi", "n": 32, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "seed": 0, "stream": True}
    with send_and_wait(server, body, receive_buffer=2048) as connection:
        wait_until(lambda: not server.engine.has_unfinished_requests())
        assert server.http.post(COMPLETE, json={"prompt": "hi"}).status_code == 200
        events = [json.loads(line[6:]) for line in connection.makefile("rb") if line.startswith(b"data: {")]
    sizes = [len(event["choices"][0]["logprobs"]["tokens"]) for event in events if event["choices"][0]["logprobs"]]
    assert sum(sizes) == 32_000
    # What did not fit in the socket was never queued as events: it came in large pieces afterwards.
    assert max(sizes) > 100


def test_a_full_queue_answers_429_and_then_recovers(serve):
    server = serve(max_pending_requests=2)
    server.gate.closed = True
    with send_and_wait(server, LONG), send_and_wait(server, LONG):
        reply = server.http.post(COMPLETE, json={"prompt": "hi"})
    assert (reply.status_code, reply.headers["Retry-After"], reply.json()["error"]["type"]) == (
        429,
        "1",
        "rate_limit_error",
    )
    server.gate.open()
    wait_until(lambda: server.http.post(COMPLETE, json={"prompt": "hi"}).status_code == 200)


def test_one_requests_failure_is_its_own(serve, monkeypatch):
    server, append_token = serve(), sampling.append_token
    monkeypatch.setattr(
        sampling,
        "append_token",
        lambda request, *rest: 1 / 0 if request.prompt == "bad" else append_token(request, *rest),
    )
    bodies = [
        {"prompt": "good", "max_tokens": 300, "ignore_eos": True},
        {"prompt": "bad"},
        {"prompt": "bad", "stream": True},
    ]
    with ThreadPoolExecutor(3) as clients:
        good, bad, streamed = clients.map(lambda body: server.http.post(COMPLETE, json=body), bodies)
    assert (good.json()["usage"]["completion_tokens"], bad.status_code) == (300, 500)
    assert '{"error":' in streamed.text
    assert server.http.get("/health").status_code == 200
    assert_no_block_is_held(server.engine)


def test_a_dead_engine_turns_health_red_and_ends_the_process(tiny_folder):
    broken = "import treadle, treadle.cli.main as cli; treadle.InferEngine.forward = lambda *_: 1 / 0; cli.main()"
    with running([sys.executable, "-c", broken, "serve", tiny_folder], stderr=subprocess.PIPE) as server:
        assert httpx.post(server.url + COMPLETE, json={"prompt": "hi"}).status_code == 503
        assert httpx.get(f"{server.url}/health").status_code == 503
        assert b"error: the engine failed" in server.process.communicate(timeout=30)[1]
        assert server.process.returncode == 1


def test_sigterm_lets_short_answers_finish_and_ends_long_ones_with_an_error(smol):
    with running([TREADLE, "serve", SMOL, "-q", "q8", "--shutdown-timeout", 5, *NO_SPECULATION]) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        short, long = (
            client.completions.create(
                model=SMOL, prompt="Hi", max_tokens=count, stream=True, extra_body={"ignore_eos": True}
            )
            for count in (30, 8000)
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shut down"):
            list(long)
        assert server.process.wait(30) == 0


def test_an_idle_server_uses_no_cpu_and_a_port_in_use_is_one_line(tiny_folder):
    with running([TREADLE, "serve", tiny_folder]) as server:
        httpx.post(server.url + COMPLETE, json=LONG)
        clash = run_cli("serve", tiny_folder, "--port", server.url.rpartition(":")[2])
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()), process.num_ctx_switches()
        time.sleep(1)
        assert (sum(process.cpu_times()), process.num_ctx_switches()) == before
    assert (clash.returncode, clash.stderr.count("\n")) == (1, 1)
    assert "cannot listen" in clash.stderr
