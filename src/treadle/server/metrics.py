"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from treadle.engine.core import EngineCore
from treadle.engine.observer import EngineStats
from treadle.outputs import GenerationStatus
from treadle.tasks.task import Task

_SECONDS = [0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640]
# The counters that the engine keeps itself, by their fields of EngineStats.
_TOTALS = {
    "num_preemptions": ("num_preemptions", "Times that a request gave up blocks."),
    "num_restored_tokens": ("external_prefix_cache_hits", "Tokens found in the prefix cache on disk."),
    "num_encoded_tiles": ("encoded_image_tiles", "Tiles of images that the vision encoder has computed."),
    "num_drafts": ("spec_decode_num_drafts", "Times that a sequence had drafts in a step."),
    "num_draft_tokens": ("spec_decode_num_draft_tokens", "Draft tokens checked."),
    "num_accepted_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens accepted."),
}


@dataclass(eq=False)
class _Totals:
    """Shows the engine's own counters to Prometheus."""

    stats: EngineStats
    model_name: str

    def collect(self) -> Iterator[CounterMetricFamily]:
        for field, (name, text) in _TOTALS.items():
            family = CounterMetricFamily(f"treadle:{name}", text, labels=["model_name"])
            family.add_metric([self.model_name], getattr(self.stats, field))
            yield family


class Metrics:
    """The engine's `Observer`, which keeps what it sees in `registry`."""

    def __init__(self, engine: EngineCore, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Totals(engine.stats, model_name))
        self._model_name = model_name

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"treadle:{name}", text, ["model_name"], registry=registry).labels(model_name).set_function(read)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"treadle:{name}", text, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, text: str) -> Histogram:
            family = Histogram(f"treadle:{name}_seconds", text, ["model_name"], registry=registry, buckets=_SECONDS)
            return family.labels(model_name)

        def cache_in_use() -> float:
            return engine.scheduler.cache_manager.usage

        gauge("num_requests_running", "Requests that have been admitted.", lambda: len(engine.scheduler.running))
        gauge("num_requests_waiting", "Requests in the queue.", lambda: len(engine.scheduler.waiting))
        gauge("kv_cache_usage_perc", "The share of cache blocks in use, from 0 to 1.", cache_in_use)
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been read.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens = histogram("inter_token_latency", "Between a request's tokens.")
        self._queued = histogram("request_queue_time", "From a request's arrival to its first step.")
        self._latency = histogram("e2e_request_latency", "From a request's arrival to its end.")
        labels = ["model_name", "finished_reason"]
        self._ended = Counter("treadle:request_success", "Requests ended, by reason.", labels, registry=registry)

    def tokens_generated(self, task: Task, count: int, now: float) -> None:
        self._generated.inc(count)
        if task.metrics.last_token_time:
            self._between_tokens.observe(now - task.metrics.last_token_time)
        else:
            self._first_token.observe(now - task.metrics.arrival_time)
            self._count_prompt(task)

    def request_ended(self, task: Task) -> None:
        metrics = task.metrics
        # A prompt is counted with its first token, and a request may finish without generating any.
        if task.status is GenerationStatus.FINISHED and metrics.first_token_time is None:
            self._count_prompt(task)
        if metrics.time_in_queue is not None:
            self._queued.observe(metrics.time_in_queue)
        self._latency.observe((metrics.finished_time or 0) - metrics.arrival_time)
        self._ended.labels(self._model_name, task.results[0].finish_reason).inc()

    def _count_prompt(self, task: Task) -> None:
        self._prompt_tokens.inc(len(task.request.prompt_token_ids))
        self._queries.inc(len(task.request.prompt_token_ids))
        self._hits.inc(task.num_cached_tokens)
