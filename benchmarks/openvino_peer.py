"""OpenVINO GenAI as a peer. It has no server, so `compare` runs this in OpenVINO's own environment.

Each line of standard input is a workload, and is answered with the seconds that it took.
"""

import itertools
import json
import sys
import time
from collections import deque

import numpy as np
import openvino
import openvino_genai as genai

_request_ids = itertools.count()


def seconds_for(
    pipeline: genai.ContinuousBatchingPipeline, requests: list[tuple[list[int], int]], concurrency: int
) -> float:
    queue, expected_lengths, start = deque(requests), {}, time.perf_counter()
    while queue or expected_lengths:
        if queue and len(expected_lengths) < concurrency:
            prompt, count = queue.popleft()
            settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
            expected_lengths[
                pipeline.add_request(next(_request_ids), openvino.Tensor(np.int64([prompt])), settings)
            ] = count
            continue
        pipeline.step()
        for handle in list(expected_lengths):
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                (answer,) = handle.read_all()
                if len(answer.generated_ids) != expected_lengths.pop(handle):
                    raise SystemExit("OpenVINO skipped tokens")
    return time.perf_counter() - start


if __name__ == "__main__":
    config = genai.SchedulerConfig()
    config.cache_size, config.max_num_batched_tokens, config.enable_prefix_caching = 4, 512, True
    loaded = genai.ContinuousBatchingPipeline(sys.argv[1], config, "CPU")
    print("ready", flush=True)
    for line in sys.stdin:
        print(seconds_for(loaded, *json.loads(line)), flush=True)
