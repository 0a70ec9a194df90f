"""Learns how the time of a step grows with its rows."""

import functools
import math
from bisect import bisect_right
from itertools import pairwise

import numpy as np

# Between two of these numbers of rows, time is taken to grow as one power of the rows. The last has no end.
_KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128)
_LOG_STARTS = [math.log(start) for start in _KNOTS[:-1]]
_WIDTHS = np.diff(np.log(_KNOTS))
_MIDDLES = np.array([math.sqrt(start * end) for start, end in pairwise(_KNOTS)])

# A power is 0 while a step only waits for the weights, and 1 once it is bound by arithmetic. The first guess is half
# way at this many rows.
_FIRST_KNEE_ROWS = 8
_FIRST_POWERS = 1 / (1 + (_FIRST_KNEE_ROWS / _MIDDLES) ** 2)
# The guess is taken to be off by about this much, and in the same direction for similar numbers of rows.
_FIRST_ERROR = 0.25
_FIRST_COVARIANCE = _FIRST_ERROR**2 * np.minimum.outer(_MIDDLES, _MIDDLES) / np.maximum.outer(_MIDDLES, _MIDDLES)
# No row is free, whatever the noise suggests.
_LEAST_POWER = 0.02
# The standard deviation of the logarithm of two equal steps' ratio. A surprise of more than so many standard deviations
# is cut to that, since it is more likely a stall.
_NOISE = 0.07
_MOST_SURPRISE = 2
# What was learnt fades over this many steps, so that rows which once seemed dear are tried again.
_MEMORY_STEPS = 2000
# Early on, a single stall can be all that is known. So the memory starts short, and each pair of steps adds this much.
_MEMORY_STEPS_FOR_A_PAIR = 16
# A step empties the CPU's caches, and the first calls of NumPy after it are slow. So the curve is fitted only once in
# so many steps, unless it was wrong by more than the noise explains.
_STEPS_BETWEEN_FITS = 32


class RowCosts:
    """The time of a step, in units of the time of one row alone.

    No formula fits all models and machines: a dense model's first few rows are nearly free and the later ones are not,
    a mixture of experts pays most for the first, and kernels take rows in tiles. So the curve may have any shape. It is
    fitted by a Kalman filter to the ratios of neighbouring steps' times, in which the machine's drift cancels.
    """

    def __init__(self) -> None:
        self._powers = _FIRST_POWERS
        self._covariance = _FIRST_COVARIANCE
        self._previous_step: tuple[int, float] | None = None
        # Since the last fit: the steps, and for neighbours of unequal size, their rows and the log of their ratio.
        self._num_steps = 0
        self._pairs: list[tuple[int, int, float]] = []
        self._memory_steps = _MEMORY_STEPS_FOR_A_PAIR
        self._tabulate()

    def relative(self, num_rows: float) -> float:
        log_rows = math.log(num_rows)
        index = bisect_right(_LOG_STARTS, log_rows) - 1
        log_cost, power = self._table[index]
        return math.exp(log_cost + power * (log_rows - _LOG_STARTS[index]))

    def observe(self, num_rows: int, seconds: float) -> None:
        rows_before, seconds_before = self._previous_step or (num_rows, seconds)
        self._previous_step = num_rows, seconds
        self._num_steps += 1
        is_surprised = False
        if num_rows != rows_before:
            log_ratio = math.log(seconds / seconds_before)
            self._pairs.append((rows_before, num_rows, log_ratio))
            predicted = math.log(self.relative(num_rows) / self.relative(rows_before))
            is_surprised = abs(log_ratio - predicted) > _MOST_SURPRISE * _NOISE
        if is_surprised or self._num_steps >= _STEPS_BETWEEN_FITS:
            self._fit()

    def _fit(self) -> None:
        self._fade()
        for rows_before, num_rows, log_ratio in self._pairs:
            self._learn(_spans(num_rows) - _spans(rows_before), log_ratio)
        self._tabulate()
        self._memory_steps = min(self._memory_steps + len(self._pairs) * _MEMORY_STEPS_FOR_A_PAIR, _MEMORY_STEPS)
        self._num_steps = 0
        self._pairs = []

    def _fade(self) -> None:
        kept = math.exp(-self._num_steps / self._memory_steps)
        self._powers = kept * self._powers + (1 - kept) * _FIRST_POWERS
        self._covariance = kept**2 * self._covariance + (1 - kept**2) * _FIRST_COVARIANCE

    def _learn(self, spans: np.ndarray, log_ratio: float) -> None:
        """It sums products by itself, since `@` would have BLAS map its large buffers."""
        influence = (self._covariance * spans).sum(axis=1)
        variance = float((influence * spans).sum()) + _NOISE**2
        limit = _MOST_SURPRISE * math.sqrt(variance)
        surprise = log_ratio - float((self._powers * spans).sum())
        self._powers = self._powers + influence * (max(-limit, min(limit, surprise)) / variance)
        # Otherwise either the step or the curve was far off, so the curve has become no surer.
        if abs(surprise) < limit:
            self._covariance = self._covariance - influence[:, None] * (influence / variance)

    def _tabulate(self) -> None:
        """For each stretch between knots: the logarithm of the cost at its start, and its power."""
        self._table: list[tuple[float, float]] = []
        log_cost = 0.0
        for fitted, width in zip(self._powers.tolist(), _WIDTHS.tolist(), strict=True):
            power = max(fitted, _LEAST_POWER)
            self._table.append((log_cost, power))
            log_cost += power * width


@functools.lru_cache(maxsize=128)
def _spans(num_rows: int) -> np.ndarray:
    """How much of each stretch lies below this number of rows, on a logarithmic scale."""
    spans: np.ndarray = np.clip(math.log(num_rows) - np.array(_LOG_STARTS), 0, [*_WIDTHS[:-1], math.inf])
    return spans
