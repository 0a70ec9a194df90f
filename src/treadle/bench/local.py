"""Runs a workload on an engine in this process."""

import time
from collections import deque

from treadle.api.llm_engine import LLMEngine
from treadle.backends.cpu.backend import measure_peaks
from treadle.bench.workloads import Measurement, Workload
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.capabilities import capabilities_of
from treadle.outputs import RequestMetrics
from treadle.sampling_params import RequestOutputKind, SamplingParams


class LocalEngine:
    """What `treadle bench` measures if it is given a model and no server."""

    def __init__(self, args: EngineArgs, with_peaks: bool = False) -> None:
        self.engine = LLMEngine(args)
        self._executor = self.engine.infer_engine
        if with_peaks and not capabilities_of(self._executor.get_dist_config()).has_profile:
            raise ConfigError("--profile needs the native back end")
        self.max_model_len = self.engine.max_model_len
        # How much of a mixture of experts a step reads depends on its tokens.
        self._reads_all_weights = not any(weight.num_experts for weight in self._executor.plan.whole.weights)
        self._with_peaks = with_peaks

    def run(self, workload: Workload) -> Measurement:
        executor = self._executor
        before = self.engine.stats
        profile_before, products_before = executor.profile(), executor.multiply_adds()
        start = time.perf_counter()
        requests = self._answer(workload)
        seconds = time.perf_counter() - start
        after = self.engine.stats

        result = Measurement(seconds, workload.num_rated_tokens / seconds)
        if self._reads_all_weights:
            result.weight_bytes_per_second = (after.num_steps - before.num_steps) * executor.weight_bytes / seconds
        result.profile = {kind: total - profile_before[kind] for kind, total in executor.profile().items()}
        result.profile["python"] = seconds - sum(result.profile.values())
        for times in requests:
            first = times.first_token_time or 0
            last = times.last_token_time or 0
            result.first_token_seconds.append(first - times.arrival_time)
            if times.num_generation_tokens > 1:
                result.between_token_seconds.append((last - first) / (times.num_generation_tokens - 1))
        # Measured anew beside each run, since a shared machine's limits drift.
        if self._with_peaks:
            products = executor.multiply_adds() - products_before
            # A GGUF file mixes formats.
            ((commonest, _),) = products.most_common(1)
            bandwidth, arithmetic = measure_peaks(commonest, executor.get_dist_config().num_threads or 1)
            if result.weight_bytes_per_second:
                result.peaks["GB/s"] = result.weight_bytes_per_second / 1e9, bandwidth / 1e9
            reached = products.total() / result.profile["matmul"]
            result.peaks["G multiply-adds/s in matmul"] = reached / 1e9, arithmetic / 1e9
        return result

    def _answer(self, workload: Workload) -> list[RequestMetrics]:
        engine = self.engine
        pending = deque(enumerate(workload.requests))
        finished = []
        params = SamplingParams(
            temperature=workload.temperature, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
        )
        while pending or engine.has_unfinished_requests():
            while pending and engine.get_num_unfinished_requests() < workload.concurrency:
                number, (prompt, count) = pending.popleft()
                engine.add_request(str(number), {"prompt_token_ids": prompt}, params.replace(max_tokens=count))
            finished += [output.metrics for output in engine.step()]
        return finished
