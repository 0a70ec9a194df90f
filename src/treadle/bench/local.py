"""Runs a workload on an engine in this process."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence

from treadle.api.in_order import run_in_order
from treadle.api.llm_engine import LLMEngine
from treadle.backends.cpu.backend import measure_peaks
from treadle.bench.embedding import MAX_TOKENS
from treadle.bench.workloads import Measurement, Workload
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.executor.capabilities import capabilities_of
from treadle.frontend.pooling.front_end import PoolingInput
from treadle.inputs import PromptType
from treadle.outputs import RequestMetrics
from treadle.pooling_params import PoolingParams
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
        requests: list[RequestMetrics] = []

        def answer() -> int:
            requests.extend(self._answer(workload))
            return workload.num_rated_tokens

        result = self._measure(answer, self._reads_all_weights)
        for times in requests:
            first = times.first_token_time or 0
            last = times.last_token_time or 0
            result.first_token_seconds.append(first - times.arrival_time)
            if times.num_generation_tokens > 1:
                result.between_token_seconds.append((last - first) / (times.num_generation_tokens - 1))
        return result

    def pool(self, prompts: Sequence[PromptType]) -> Measurement:
        """Embeds them, or classifies them if that is what the model does."""
        front_end = self.engine.front_end.pooling
        params = PoolingParams(truncate_prompt_tokens=MAX_TOKENS)
        # A decoder would find the texts of the run before in its cache.
        cache_salt = uuid.uuid4().hex
        inputs = (PoolingInput(prompt, params, cache_salt) for prompt in prompts)
        requests = front_end.make_requests(inputs, front_end.task, map(str, itertools.count()))
        outputs = run_in_order(self.engine.core, requests)
        return self._measure(lambda: sum(len(output.prompt_token_ids) for output in outputs), with_bandwidth=False)

    def _measure(self, work: Callable[[], int], with_bandwidth: bool) -> Measurement:
        """`work` returns the number of tokens that count."""
        executor = self._executor
        before = self.engine.stats
        profile_before, products_before = executor.profile(), executor.multiply_adds()
        start = time.perf_counter()
        num_tokens = work()
        seconds = time.perf_counter() - start
        after = self.engine.stats

        result = Measurement(seconds, num_tokens / seconds)
        if with_bandwidth:
            result.weight_bytes_per_second = (after.num_steps - before.num_steps) * executor.weight_bytes / seconds
        result.profile = {kind: total - profile_before[kind] for kind, total in executor.profile().items()}
        result.profile["python"] = seconds - sum(result.profile.values())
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
