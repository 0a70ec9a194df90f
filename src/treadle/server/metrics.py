"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from treadle.api.llm_engine import LLMEngine
from treadle.engine.core import EngineCore
from treadle.engine.observer import EngineStats
from treadle.outputs import GenerationStatus
from treadle.server.lora.metrics import AdapterMetrics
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
_ADAPTER_TOTALS = {"num_adapter_loads": ("lora_loads", "Times that an adapter took a slot.")}


@dataclass(eq=False)
class _Totals:
    """Shows the engine's own counters to Prometheus, added to those of the model's earlier engines."""

    model_name: str
    counters: dict[str, tuple[str, str]]
    stats: EngineStats = field(default_factory=EngineStats)
    earlier: dict[str, int] = field(default_factory=dict)

    def turn_to(self, stats: EngineStats) -> None:
        self.earlier = {name: self._total(name) for name in self.counters}
        self.stats = stats

    def collect(self) -> Iterator[CounterMetricFamily]:
        for field_name, (name, text) in self.counters.items():
            family = CounterMetricFamily(f"treadle:{name}", text, labels=["model_name"])
            family.add_metric([self.model_name], self._total(field_name))
            yield family

    def _total(self, field_name: str) -> int:
        return self.earlier.get(field_name, 0) + int(getattr(self.stats, field_name))


class Metrics:
    """One model's, which outlast its stays in memory. It is the engine's `Observer`."""

    def __init__(self, model_name: str, has_adapters: bool, is_loaded: Callable[[], bool]) -> None:
        self._has_adapters = has_adapters
        self.registry = registry = CollectorRegistry()
        self._model_name = model_name
        self._engine: EngineCore | None = None
        self._of_adapters: AdapterMetrics | None = None
        self._totals = _Totals(model_name, _TOTALS | _ADAPTER_TOTALS if has_adapters else _TOTALS)
        registry.register(self._totals)

        def gauge(name: str, text: str, read: Callable[[EngineCore], float]) -> None:
            family = Gauge(f"treadle:{name}", text, ["model_name"], registry=registry)
            family.labels(model_name).set_function(lambda: read(self._engine) if self._engine else 0)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"treadle:{name}", text, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, text: str) -> Histogram:
            family = Histogram(f"treadle:{name}_seconds", text, ["model_name"], registry=registry, buckets=_SECONDS)
            return family.labels(model_name)

        def cache_in_use(engine: EngineCore) -> float:
            return engine.scheduler.cache_manager.usage

        gauge("num_requests_running", "Requests that have been admitted.", lambda core: len(core.scheduler.running))
        gauge("num_requests_waiting", "Requests in the queue.", lambda core: len(core.scheduler.waiting))
        gauge("kv_cache_usage_perc", "The share of cache blocks in use, from 0 to 1.", cache_in_use)
        gauge("model_loaded", "1 while the model is in memory, and its engine works.", lambda _: is_loaded())
        self._loads = counter("model_loads", "Times that the model was loaded.")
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

    def attach(self, engine: LLMEngine) -> None:
        self._engine = engine.core
        engine.core.observer = self
        self._totals.turn_to(engine.core.stats)
        self._loads.inc()
        if self._has_adapters:
            self._of_adapters = AdapterMetrics(engine, self._model_name)
            self.registry.register(self._of_adapters)

    def detach(self) -> None:
        if self._of_adapters:
            self.registry.unregister(self._of_adapters)
        self._engine = self._of_adapters = None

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


@dataclass(eq=False)
class _Merged:
    """Prometheus wants each metric once, with the samples of all models."""

    models: list[Metrics]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for model in self.models:
            for family in model.registry.collect():
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        yield from families.values()


def exposition(models: list[Metrics]) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Merged(models))
    return generate_latest(registry)
