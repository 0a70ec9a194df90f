"""From the start of a server on a GGUF file to its first token, beside llama.cpp's. See docs/performance.md.

python -m benchmarks.gguf_startup --llama-server PATH MODEL.gguf

The servers take turns, with the file in the page cache. For each first start, Treadle's cache is a new, empty folder.
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.compare import over_http
from benchmarks.servers import TREADLE
from treadle.executor.machine import usable_cores

_SECONDS_TO_SAVE = 300


def one_turn(model: Path, llama_server: Path) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE_DIR"] = folder
        with over_http(TREADLE, "serve", model) as server:
            seconds["Treadle, first"] = server.first_token_seconds
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            while not any(Path(folder).rglob("*.packed")):
                if time.monotonic() > deadline:
                    raise SystemExit("the packed weights were not saved")
                time.sleep(0.1)
        # The kernel is still writing the new file to the disk, which would slow what follows.
        os.sync()
        with over_http(TREADLE, "serve", model) as server:
            seconds["Treadle, later"] = server.first_token_seconds
    with over_http(llama_server, "-m", model, "-t", usable_cores(), "-fa", "on", "-np", 1, "-c", 8192) as server:
        seconds["llama.cpp"] = server.first_token_seconds
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--repeat", type=int, default=5)
    options = parser.parse_args()
    # This one only brings the files into the page cache.
    one_turn(options.model, options.llama_server)
    turns = defaultdict(list)
    for _ in range(options.repeat):
        for label, seconds in one_turn(options.model, options.llama_server).items():
            turns[label].append(seconds)
    spreads = {label: [round(pick(each), 2) for pick in (median, min, max)] for label, each in turns.items()}
    print(json.dumps({"seconds_median_least_most": spreads}))


if __name__ == "__main__":
    main()
