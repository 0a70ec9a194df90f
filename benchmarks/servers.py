"""Starts a server on loopback for the length of a `with` block."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TREADLE = Path(sys.executable).with_name("treadle")
# Answers of a fixed length tend to loop, and lookup would race through those.
NO_SPECULATION = ("--speculative-config", '{"method": "none"}')


class Running(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    startup_seconds: float


def resident_bytes(pid: int | str, field: str = "VmHWM") -> int:
    """The peak or, with VmRSS, those of now."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], **options) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() > start + 300:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.02)
            yield Running(url, process, time.perf_counter() - start)
        finally:
            process.kill()


def flags_for_no_speculation(treadle: Path) -> tuple[str, ...]:
    """For any installation. One that refuses the method "none" is from before speculation was a default."""
    # The flags are checked first, and then the command ends for want of a prompt.
    refusal = subprocess.run([treadle, "generate", "any", *NO_SPECULATION], capture_output=True, text=True).stderr
    return () if "method='none'" in refusal else NO_SPECULATION


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def read_metrics(url: str) -> dict[str, float]:
    """Treadle's metrics by their short names, summed over labels."""
    totals: dict[str, float] = {}
    with urllib.request.urlopen(f"{url}/metrics") as response:
        for line in response.read().decode().splitlines():
            if line.startswith("treadle:"):
                name = line.removeprefix("treadle:").partition("{")[0]
                totals[name] = totals.get(name, 0) + float(line.split()[-1])
    return totals
