"""What a draft costs, and how likely it is to pay. Both are learnt as the engine runs, and change only its speed."""

import math
from collections.abc import Callable

# A draft has to be worth this many times its cost, since the estimates are rough.
_MARGIN = 1.2
# The weight of the latest observation.
_ODDS_RATE, _FLOOR_RATE, _KNEE_RATE = 1 / 32, 1 / 4, 1 / 2
_FIRST_KNEE, _LEAST_KNEE, _GREATEST_KNEE = 8.0, 2.0, 256.0


class StepCost:
    """The seconds of a step: a floor for reading the weights, until at the knee its rows' arithmetic takes as long."""

    def __init__(self) -> None:
        self._floor, self._knee = 0.0, _FIRST_KNEE
        self._previous: tuple[int, float] | None = None

    def __call__(self, num_rows: int) -> float:
        return self._floor * self._floors(num_rows)

    def observe(self, num_rows: int, seconds: float) -> None:
        floor = seconds / self._floors(num_rows)
        # One stalled step should not count for much.
        self._floor += _FLOOR_RATE * (min(floor, 2 * self._floor) - self._floor) if self._floor else floor
        # The machine's speed drifts, so the knee is learnt from how neighbouring steps compare.
        if self._previous:
            rows_before, seconds_before = self._previous
            surprise = max(-0.3, min(0.3, math.log(floor * self._floors(rows_before) / seconds_before)))
            leverage = self._floors(rows_before) ** -2 - self._floors(num_rows) ** -2
            self._knee = max(_LEAST_KNEE, min(_GREATEST_KNEE, self._knee * math.exp(-_KNEE_RATE * surprise * leverage)))
        self._previous = num_rows, seconds

    def _floors(self, num_rows: int) -> float:
        return math.hypot(1, num_rows / self._knee)


class Odds:
    """How often guesses of each kind have been right of late."""

    def __init__(self, prior: Callable[[int], float]) -> None:
        self._prior = prior
        self._rates: dict[int, float] = {}

    def __getitem__(self, kind: int) -> float:
        return self._rates[kind] if kind in self._rates else self._prior(kind)

    def observe(self, kind: int, outcome: float, weight: float = 1.0) -> None:
        self._rates[kind] = self[kind] + weight * _ODDS_RATE * (outcome - self[kind])


class Wager:
    """The coming step, as drafts are added to it. One pays if it raises the tokens expected for each second."""

    def __init__(self, cost: StepCost, num_rows: int, most_rows: int) -> None:
        self._cost, self._num_rows, self._most_rows = cost, num_rows, most_rows
        self._expected_tokens, self._seconds_spent = float(num_rows), 0.0

    def pays(self, chance: float, num_rows: int = 1, seconds: float = 0.0) -> bool:
        """For rows whose chances of being used add up to `chance`, and which take `seconds` to draft."""
        step = self._cost(self._num_rows)
        saved = chance * (step + self._seconds_spent) / self._expected_tokens
        added = self._cost(self._num_rows + num_rows) - step + seconds
        return self._num_rows + num_rows <= self._most_rows and saved > _MARGIN * added

    def place(self, chance: float) -> bool:
        """Adds a row if it pays."""
        if pays := self.pays(chance):
            self._num_rows, self._expected_tokens = self._num_rows + 1, self._expected_tokens + chance
        return pays

    def spend(self, seconds: float) -> None:
        self._seconds_spent += seconds
