"""Turns what calibration saw of a matrix's inputs into a factor for each of them.

A rotation spreads rounding errors evenly over a row's weights, and an input multiplies the error that it meets. So a
large input is scaled down and its weights up, after which they are rounded more finely than the others. The product's
error is least when each factor is the input's mean square to the power of -1/4.
"""

import numpy as np
from numpy.typing import NDArray

# An input that was quiet during calibration may not be so later. So each counts as having also had the usual size: in
# this share of the rows, and in this many more, which matter for an expert that few tokens reached.
_USUAL_SHARE = 0.01
_USUAL_ROWS = 8
# No input counts for more than this many times the usual.
_MOST_RELATIVE_SQUARE = 1e12


def input_factors(squares: NDArray[np.float64], num_rows: int) -> NDArray[np.float32]:
    """`squares` has each input's sum over the rows. Every operation here gives the same bits on any machine."""
    active = squares[squares > 0]
    if not (active.size and np.isfinite(squares).all()):
        return np.ones(len(squares), np.float32)
    relative = np.minimum(squares / np.median(active), _MOST_RELATIVE_SQUARE)
    smoothed = relative + _USUAL_SHARE + _USUAL_ROWS / num_rows
    return (1 / np.sqrt(np.sqrt(smoothed))).astype(np.float32)
