"""What the rest of Treadle expects of its children and of the machine, on whichever system this runs."""

import os
import socket

import psutil
import pytest

from tests.support import wait_until
from treadle.child_environment import child_environment
from treadle.system import host, network, processes

# It leaves out the package's `__init__`, which would import the whole engine.
PRELUDE = """
import sys, types
sys.modules["treadle"] = types.ModuleType("treadle")
sys.modules["treadle"].__path__ = sys.argv[2:]
from treadle.system import host, processes
processes.expect_crashes()
parent = processes.connect_to_parent()
"""
OVERSPENDING = {
    "time": "parent.send(processes.limit_cpu_time(0.1))\nwhile True: pass",
    "memory": """
parent.send(host.limit_memory(20 << 20))
try:
    held = b"a" * (100 << 20)
except MemoryError:
    import os
    os.abort()
parent.recv()
""",
}


@pytest.fixture
def start():
    import treadle

    started = []

    def start(program):
        started.append(processes.start_child(PRELUDE + program, list(treadle.__path__), env=child_environment()))
        return started[-1]

    yield start
    for process, connection in started:
        process.kill()
        process.communicate()
        connection.close()


def test_a_child_answers_and_its_end_is_seen(start):
    process, connection = start("parent.send(parent.recv() * 2)")
    connection.send(b"\n" * 100_000)
    assert connection.recv() == b"\n" * 200_000
    with pytest.raises((EOFError, ConnectionError)):
        connection.recv()
    assert process.wait() == 0


@pytest.mark.parametrize("resource", OVERSPENDING)
def test_a_child_that_goes_beyond_a_bound_is_ended_or_seen_to(start, resource):
    process, connection = start(OVERSPENDING[resource])
    if is_exceeded := connection.recv():
        wait_until(is_exceeded)
    else:
        assert processes.lack_shown_by(process.wait(30)) == resource


def test_a_child_within_its_bounds_is_left_alone(start):
    limits = "[processes.limit_cpu_time(30), host.limit_memory(200 << 20)]"
    _, connection = start(f"parent.send({limits})\nparent.send(parent.recv())")
    assert not any(is_exceeded() for is_exceeded in connection.recv() if is_exceeded)
    connection.send("alive")
    assert connection.recv() == "alive"


def test_the_cores_and_the_memory_are_within_the_machine_s():
    assert 1 <= host.usable_cores() <= os.cpu_count()
    assert 1 << 28 < host.usable_memory() <= psutil.virtual_memory().total


def test_the_port_of_a_running_server_cannot_be_taken():
    with socket.socket() as running, socket.socket() as second:
        network.allow_prompt_restart(running)
        network.allow_prompt_restart(second)
        running.bind(("127.0.0.1", 0))
        running.listen()
        with pytest.raises(OSError, match=r"in use|10048"):
            second.bind(running.getsockname())
