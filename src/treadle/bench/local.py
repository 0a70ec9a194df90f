"""Runs a workload on an engine in this process."""

import time

from treadle.api.llm_engine import LLMEngine
from treadle.bench.workloads import Measurement, Workload
from treadle.config import EngineArgs
from treadle.sampling_params import RequestOutputKind, SamplingParams


class LocalEngine:
    def __init__(self, args: EngineArgs) -> None:
        self.engine = LLMEngine(args)
        self.max_model_len = self.engine.max_model_len

    def run(self, workload: Workload) -> Measurement:
        engine = self.engine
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
                        ((times.last_token_time or 0) - (times.first_token_time or 0))
                        / (times.num_generation_tokens - 1)
                    )
        seconds = time.perf_counter() - start
        profile = {kind: total - profile_before[kind] for kind, total in engine.infer_engine.profile().items()}
        profile["python"] = seconds - sum(profile.values())
        weight_bytes = (engine.stats.num_steps - steps_before) * engine.infer_engine.weight_bytes
        return Measurement(
            seconds, workload.num_rated_tokens / seconds, weight_bytes / seconds, profile, first_token, between_tokens
        )
