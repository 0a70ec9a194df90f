"""The caller's end of a request."""

from treadle.engine.core import Engine
from treadle.engine.reader import OutputReader
from treadle.outputs import CompletionOutput, GenerationStatus, RequestOutput
from treadle.sampling_params import RequestOutputKind
from treadle.sequence import SequenceGroup


class GenerationHandle:
    """Any thread may use it while another steps the engine. No call waits for tokens."""

    def __init__(self, engine: Engine, group: SequenceGroup) -> None:
        self._engine, self._group = engine, group
        self._deltas = self._reader(RequestOutputKind.DELTA)
        self._outputs = self._reader(group.params.output_kind)
        self._wants_every_step = group.params.output_kind is not RequestOutputKind.FINAL_ONLY

    @property
    def request_id(self) -> str:
        return self._group.request_id

    @property
    def status(self) -> GenerationStatus:
        return self._group.status

    def can_read(self) -> bool:
        with self._engine.lock:
            return self._deltas.has_news()

    def read(self) -> dict[int, CompletionOutput]:
        """What is new since the last call, by sequence index; empty if nothing is."""
        with self._engine.lock:
            return {each.index: each for each in self._deltas.read().outputs} if self._deltas.has_news() else {}

    def read_all(self) -> list[CompletionOutput]:
        """The whole sequences so far, best first: beams by score, samples by log-probability."""
        if self.status is GenerationStatus.CANCEL:
            return []
        outputs = self._whole_output().outputs
        return sorted(outputs, key=lambda each: -(each.cumulative_logprob if each.score is None else each.score))

    def stop(self) -> None:
        """Ends the request. The output so far stays readable."""
        self._engine.end(self._group, GenerationStatus.STOP)

    def cancel(self) -> None:
        """Ends the request and drops its output."""
        self._engine.end(self._group, GenerationStatus.CANCEL)

    def pause(self) -> None:
        """The request keeps its place, but is the first to give up blocks."""
        self._engine.set_paused(self._group, True)

    def resume(self) -> None:
        self._engine.set_paused(self._group, False)

    def _next_output(self) -> RequestOutput | None:
        """The news in the form that `output_kind` asks for, apart from what `read` has taken."""
        with self._engine.lock:
            return self._outputs.read() if self._outputs.has_news() else None

    def _whole_output(self) -> RequestOutput:
        with self._engine.lock:
            return self._reader(RequestOutputKind.CUMULATIVE).read()

    def _reader(self, kind: RequestOutputKind) -> OutputReader:
        return OutputReader(self._group, kind, self._engine.model.tokenizer.decode)
