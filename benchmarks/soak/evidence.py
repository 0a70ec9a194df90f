"""What the server's metrics, its log and its folders say: which mechanisms were used, and what went wrong unseen."""

import contextlib
import re
import time
from collections import Counter
from pathlib import Path

from benchmarks.servers import read_metrics
from benchmarks.soak.models import PREFIX_CACHE_BYTES

_COUNTERS = {
    "model loads": "model_loads_total",
    "adapters put in a slot": "lora_loads_total",
    "preemptions": "num_preemptions_total",
    "tokens found in the prefix cache": "prefix_cache_hits_total",
    "tokens read from disk": "external_prefix_cache_hits_total",
    "image tiles encoded": "encoded_image_tiles_total",
    "draft tokens accepted": "spec_decode_num_accepted_tokens_total",
}
_LINES = {
    "models that left memory": r"leaves memory for",
    "clients that left before their prompt was read": r"status=499 total=",
    "clients that left before any output": r"status=499 prompt_tokens=\d+ total=",
    "clients that left within their answer": r"status=499 .* output_tokens=",
}
# A client that has left cannot see these.
_FAILURE = re.compile(r"status=5|^Traceback|error:")
_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


def left_over(url: str) -> dict[str, float]:
    """The server needs a moment to see the last clients leave."""
    for _ in range(100):
        metrics = read_metrics(url)
        if not (busy := {name: metrics[name] for name in _GAUGES if metrics[name]}):
            break
        time.sleep(0.1)
    return busy


class Evidence:
    def __init__(self, url: str, folder: Path) -> None:
        self.faults: list[str] = []
        self._url = url
        self._folder = folder
        self._counts = Counter[str]()
        self._log_offset = 0
        self._prefix_files: set[Path] = set()
        self._weight_files: dict[int, int] = {}

    def gather(self) -> None:
        """After each round."""
        if busy := left_over(self._url):
            self.faults.append(f"left over at rest: {busy}")
        self._read_log()
        self._look_at_prefixes()
        self._look_at_weights()

    def mechanisms(self) -> dict[str, int]:
        metrics = read_metrics(self._url)
        return {name: int(metrics[counter]) for name, counter in _COUNTERS.items()} | self._counts

    def _read_log(self) -> None:
        with (self._folder / "soaked.log").open(errors="replace") as log:
            log.seek(self._log_offset)
            text, self._log_offset = log.read(), log.tell()
        self._counts.update({name: len(re.findall(pattern, text)) for name, pattern in _LINES.items()})
        self.faults += [f"in the log: {line}" for line in text.splitlines() if _FAILURE.search(line)][:3]

    def _look_at_prefixes(self) -> None:
        sizes = {}
        for path in self._folder.glob(f"prefixes/*/{'?' * 64}"):
            # The last writes may still be making room.
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        if sum(sizes.values()) > PREFIX_CACHE_BYTES:
            self.faults.append(f"the prefix cache has {sum(sizes.values())} bytes on disk")
        self._counts["prefix files seen to be replaced"] += len(self._prefix_files - sizes.keys())
        self._prefix_files = set(sizes)

    def _look_at_weights(self) -> None:
        """A load that maps a file gives it a new time. One that packs the weights again makes a new file."""
        times = {each.st_ino: each.st_mtime_ns for each in map(Path.stat, self._folder.glob("cache/weights/*.packed"))}
        mapped = [inode for inode, before in self._weight_files.items() if times.get(inode, before) > before]
        self._counts["loads from the weight cache"] += len(mapped)
        self._weight_files = times
