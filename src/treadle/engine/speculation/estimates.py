"""What a step costs, and how often drafts are right. Both are learnt as the engine runs."""

from collections import deque
from statistics import median_low

from treadle.engine.speculation.row_costs import RowCosts

# The median of this many steps passes over two stalls, and follows a lasting change from its third step on.
_NUM_REMEMBERED = 5
# Until it has been timed, a step of a draft model is taken to cost this share of a step of its target.
_FIRST_DRAFTING_SHARE = 0.1
# The least and the most steps for which a draft model rests before its times are forgotten.
_LEAST_PATIENCE, _MOST_PATIENCE = 32, 4096
# An acceptance rate's prior counts as this many guesses, and all that came before the latest as no more than so many.
_PRIOR_GUESSES = 8
_MOST_GUESSES = 64


class StepCost:
    """Predicts the seconds of a step from its number of rows. They are 0 until a step has been observed."""

    def __init__(self) -> None:
        self.one_row_seconds = 0.0
        self._rows = RowCosts()
        self._latest: deque[float] = deque(maxlen=_NUM_REMEMBERED)

    def seconds(self, num_rows: int) -> float:
        return self.one_row_seconds * self._rows.relative(num_rows)

    def observe(self, num_rows: int, seconds: float) -> None:
        self._rows.observe(num_rows, seconds)
        self._latest.append(seconds / self._rows.relative(num_rows))
        self.one_row_seconds = median_low(self._latest)


class DraftingCost:
    """Predicts the seconds of a draft model's step, as a share of its target's, so that it follows the machine's drift.

    A model that seems slow is not run, and so is not timed either. Since it may only have been unlucky, its times are
    forgotten after a rest. Each rest is twice as long as the last, so that trying one that is slow costs ever less.
    """

    def __init__(self) -> None:
        self._rows = RowCosts()
        self._target_seconds = 0.0
        self._share = _FIRST_DRAFTING_SHARE
        self._patience = _LEAST_PATIENCE
        self._latest: deque[float] = deque(maxlen=_NUM_REMEMBERED)
        self._forget()

    def begin_step(self, target: StepCost) -> None:
        """Before each step of the target, whether or not the draft model will run."""
        self._target_seconds = target.one_row_seconds
        self._num_steps_rested += 1
        if self._num_steps_rested > self._patience:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._forget()

    def seconds(self, num_rows: float) -> float:
        return self._share * self._target_seconds * self._rows.relative(num_rows)

    def observe(self, num_rows: int, seconds: float) -> None:
        self._rows.observe(num_rows, seconds)
        self._latest.append(seconds / self._rows.relative(num_rows) / self._target_seconds)
        self._share = median_low(self._latest)
        self._num_steps_rested = 0
        self._patience = max(self._patience - 1, _LEAST_PATIENCE)

    def _forget(self) -> None:
        self._share = _FIRST_DRAFTING_SHARE
        # So that it takes three slow steps to outvote the guess.
        self._latest.extend([self._share] * _NUM_REMEMBERED)
        self._num_steps_rested = 0


class AcceptanceRate:
    """How often guesses were right, given that those before them were: a mean at first, and then a moving one."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._num_guesses: float = _PRIOR_GUESSES

    def observe(self, outcome: float, weight: float = 1.0) -> None:
        """Moves the rate towards `outcome`. A guess that was right counts as 1, and one that was wrong as 0."""
        self._num_guesses = min(self._num_guesses + weight, _MOST_GUESSES)
        self.value += weight * (outcome - self.value) / self._num_guesses
