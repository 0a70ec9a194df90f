"""Runs a workload on an engine in this process."""

import time
from dataclasses import dataclass, field

from treadle.api.llm_engine import LLMEngine
from treadle.bench.workloads import Workload
from treadle.sampling_params import RequestOutputKind, SamplingParams


@dataclass
class Measurement:
    seconds: float
    tokens_per_second: float
    # Each step reads the weights once.
    weight_bytes_per_second: float | None = None
    # Seconds by kind of work.
    profile: dict[str, float] = field(default_factory=dict)
    # For each request, the seconds to its first token, and the mean seconds between its later ones.
    first_token_seconds: list[float] = field(default_factory=list)
    between_token_seconds: list[float] = field(default_factory=list)


def run_in_process(engine: LLMEngine, workload: Workload) -> Measurement:
    pending = list(enumerate(workload.requests))[::-1]
    steps_before, profile_before = engine.stats.num_steps, engine.infer_engine.profile()
    first_token, between_tokens = [], []
    start = time.perf_counter()
    while pending or engine.has_unfinished_requests():
        while pending and engine.get_num_unfinished_requests() < workload.concurrency:
            number, (prompt, count) = pending.pop()
            params = SamplingParams(
                temperature=0, max_tokens=count, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
            )
            engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
        for output in engine.step():
            times = output.metrics
            first_token.append((times.first_token_time or 0) - times.arrival_time)
            if times.num_generation_tokens > 1:
                between_tokens.append(
                    ((times.last_token_time or 0) - (times.first_token_time or 0)) / (times.num_generation_tokens - 1)
                )
    seconds = time.perf_counter() - start
    profile = {kind: total - profile_before[kind] for kind, total in engine.infer_engine.profile().items()}
    profile["python"] = seconds - sum(profile.values())
    weight_bytes = (engine.stats.num_steps - steps_before) * engine.infer_engine.weight_bytes
    return Measurement(
        seconds, workload.num_rated_tokens / seconds, weight_bytes / seconds, profile, first_token, between_tokens
    )
