"""The caller's end of a request."""

from typing import TYPE_CHECKING

from treadle.errors import EngineStateError
from treadle.outputs import CompletionOutput, GenerationStatus, RequestOutput, VectorOutput
from treadle.request import Request
from treadle.sampling_params import RequestOutputKind
from treadle.tasks.pooling import PoolingTask
from treadle.tasks.task import Task

if TYPE_CHECKING:
    from treadle.engine.core import EngineCore


class GenerationHandle:
    """Reads and steers one request. Any thread may use it while another steps the engine. No call waits for tokens.

    It has no state of its own, so all handles on one request are interchangeable.
    """

    def __init__(self, engine: "EngineCore", group: Task) -> None:
        self._core = engine
        self._task = group

    @property
    def request(self) -> Request:
        return self._task.request

    @property
    def request_id(self) -> str:
        return self._task.request.request_id

    @property
    def status(self) -> GenerationStatus:
        return self._task.status

    def can_read(self) -> bool:
        with self._core.lock:
            return self._task.delta_reader.has_news(self._task)

    def read(self) -> dict[int, CompletionOutput]:
        """What is new since the last call, by sequence index; empty if nothing is."""
        with self._core.lock:
            if not self.can_read():
                return {}
            return {each.index: each for each in self._task.delta_reader.read(self._task).outputs}

    def read_all(self) -> list[CompletionOutput]:
        """The whole sequences so far, best first: beams by score, samples by log-probability."""
        if self.status is GenerationStatus.CANCEL:
            return []
        outputs = self.whole_output().outputs
        return sorted(outputs, key=lambda each: -(each.cumulative_logprob if each.score is None else each.score))

    def next_output(self) -> RequestOutput | None:
        """What `LLMEngine.step` returns: the news in the form of `output_kind`, if any. `read` does not affect it."""
        with self._core.lock:
            reader = self._task.output_reader
            return reader.read(self._task) if reader.has_news(self._task) else None

    def whole_output(self) -> RequestOutput:
        """All of the request so far, whatever has been read."""
        with self._core.lock:
            return self._task.reader_type(RequestOutputKind.CUMULATIVE).read(self._task)

    def pooled_output(self) -> VectorOutput:
        """The result of a pooling request that has ended."""
        if not isinstance(self._task, PoolingTask):
            raise EngineStateError(f"the request {self.request_id!r} generates, and has no vector")
        return self._task.output()

    def stop(self) -> None:
        """Ends the request. The output so far stays readable."""
        self._core.end(self._task, GenerationStatus.STOP)

    def cancel(self) -> None:
        """Ends the request and drops its output."""
        self._core.end(self._task, GenerationStatus.CANCEL)

    def pause(self) -> None:
        """The request keeps its place, but is the first to give up blocks."""
        self._core.set_paused(self._task, True)

    def resume(self) -> None:
        self._core.set_paused(self._task, False)
