"""The metrics of a server with adapters."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric

from treadle.api.llm_engine import LLMEngine
from treadle.tasks.task import Task


def _names(tasks: Iterable[Task]) -> str:
    return ",".join(sorted({task.request.lora_request.name for task in tasks if task.request.lora_request}))


@dataclass(eq=False)
class AdapterMetrics:
    """Routers read `lora_requests_info` to send a request where its adapter is. As in vLLM, its value is the time."""

    engine: LLMEngine
    model_name: str

    def collect(self) -> Iterator[Metric]:
        core = self.engine.core
        with core.lock:
            tasks = list(core.scheduler.running)
            running = _names(task for task in tasks if not task.awaits_adapter)
            waiting = _names([*(task for task in tasks if task.awaits_adapter), *core.scheduler.waiting])
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters", "model_name"]
        info = GaugeMetricFamily("treadle:lora_requests_info", "The adapters of unfinished requests.", labels=labels)
        info.add_metric([str(self.engine.args.max_loras), running, waiting, self.model_name], time.time())
        yield info
