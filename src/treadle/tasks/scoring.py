"""Scores a prompt and generates nothing, which `max_tokens=0` asks for."""

from treadle.decoding.rows import RowRequests, RowResult
from treadle.sequence import Sequence
from treadle.tasks.output import OutputReader
from treadle.tasks.task import Task


class _ScoreReader(OutputReader):
    """The prompt's log-probabilities are the whole answer, so a caller gets them as they come."""

    def _has_progress(self, task: Task) -> bool:
        # The entry of the prompt's first token is there from the start, and is no news.
        return self._num_prompt_ready(task) > max(1, self._num_prompt_given)

    def _echoes_logprobs(self, task: Task) -> bool:
        return True


class ScoringTask(Task):
    """A request that generates nothing, and ends as soon as its prompt is computed."""

    reader_type = _ScoreReader

    def _request_next(self, sequence: Sequence, last_row: int, rows: RowRequests) -> None:
        """There is no next token."""

    def _accept_next(self, ready: list[Sequence], rows: list[RowResult]) -> int:
        self.cut_short("length")
        return 0
