"""Decides which drafts are worth their rows.

A draft speeds its own sequence up, and its row slows all of the step's sequences down. It is worthwhile if it raises
the geometric mean of their speeds. By the plain sum, a sequence that is copying would hold up all the others.

So a draft is weighed by its *gain*: its chance of being accepted, over the tokens that its sequence expects from the
step without it. For a sequence's first draft, that is just its chance.
"""

import math
from itertools import accumulate

from treadle.engine.speculation.estimates import StepCost

# A draft has to save this many times what it costs, since the estimates are rough.
_MARGIN = 1.1
# The row that opens a kernel's tile may be dear and the next ones cheap, so up to this many are weighed together.
_ROWS_AHEAD = 8


class DraftBudget:
    """The coming step, as drafts are added to it.

    Before any step has been timed, all costs are zero, and no draft is worthwhile.
    """

    def __init__(self, cost: StepCost, num_rows: int, max_rows: int) -> None:
        """`num_rows` are those that the step has without drafts. Each counts as a sequence, be it of a prompt."""
        self.cost = cost
        self._num_sequences = self._num_rows = num_rows
        self._max_rows = max_rows
        self.step_seconds = cost.seconds(num_rows)
        self._drafting_seconds = 0.0

    def seconds_saved(self, gain: float, extra_rows: int = 1, extra_seconds: float = 0.0) -> float:
        """By `extra_rows` more drafts, whose gains have this sum and which take `extra_seconds` to make."""
        if self._num_rows + extra_rows > self._max_rows:
            return -math.inf
        seconds_per_sequence = (self.step_seconds + self._drafting_seconds) / self._num_sequences
        seconds_added = self.cost.seconds(self._num_rows + extra_rows) - self.step_seconds + extra_seconds
        return gain * seconds_per_sequence - _MARGIN * seconds_added

    def is_worthwhile(self, gain: float, extra_rows: int = 1, extra_seconds: float = 0.0) -> bool:
        return self.seconds_saved(gain, extra_rows, extra_seconds) > 0

    def add_best(self, gains: list[float]) -> int:
        """Adds the rows of as many of these drafts as is worthwhile, and returns their number. The best come first."""
        num_added = 0
        while num_more := self._fewest_worthwhile(gains[num_added : num_added + _ROWS_AHEAD]):
            num_added += num_more
            self._num_rows += num_more
            self.step_seconds = self.cost.seconds(self._num_rows)
        return num_added

    def add_drafting_time(self, seconds: float) -> None:
        """Time spent on drafting makes each of the step's tokens dearer, and so a further token worth more."""
        self._drafting_seconds += seconds

    def _fewest_worthwhile(self, gains: list[float]) -> int:
        for num_rows, gain in enumerate(accumulate(gains), 1):
            if self.is_worthwhile(gain, num_rows):
                return num_rows
        return 0
