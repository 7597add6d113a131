"""Differences that a dead pixel, a no-data value, a pedestal or a larger column would hide. Pure.

Rounding may go by the largest value, so all these could be a transform's. They count only where
they lie as rounding does not.
"""

from collections.abc import Sequence

import numpy as np

from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_OF_A_STEP = 2.0**-7  # of the largest between two rows. More would show as a kink.
_OF_THE_RANGE = 2.0**-14
_FEWEST_ROWS, _NEIGHBOURS = 4, 4096


def stands_out(
    whole: Array, parts: Array, inputs: Sequence[Array], axis: int | None, terms: int = 1
) -> Array:
    """Mark what differs by much for its own size, and for how its column varies along `axis`.

    Without an axis, or with too few rows, neighbouring values tell that.
    """
    marks = agreement.unequal(whole, parts)
    if not (agreement.epsilon(whole.dtype) and marks.any()):
        return marks
    dtypes = [array.dtype for array in (whole, *inputs)]
    relative = agreement.own_rounding(dtypes, agreement.ROUNDINGS + terms**0.5)
    with np.errstate(all="ignore"):
        excess = agreement.distance(whole, parts) - relative * abs(agreement.numbers(whole))
    marks &= excess > agreement.underflow(whole.dtype)
    if not marks.any():
        return marks
    if axis is None or whole.shape[axis] < _FEWEST_ROWS:
        (values,) = agreement.tamed(whole.reshape(-1)[:: whole.size // _NEIGHBOURS | 1])
        return np.asarray(marks & (excess > _unnoticed(values)))
    rows, marked, excess = (np.moveaxis(array, axis, 0) for array in (whole, marks, excess))
    columns = np.s_[:, marked.any(0)]
    marked[columns] &= excess[columns] > _unnoticed(rows[columns])
    return marks


def _unnoticed(rows: Array) -> Array:
    """Return, for each column, a difference that is slight beside its own ups and downs."""
    step, span = _largest(rows[1:], rows[:-1]), _largest(rows, rows[len(rows) // 2, None])
    return np.asarray(np.minimum(_OF_A_STEP * step, _OF_THE_RANGE * span))


def _largest(first: Array, second: Array) -> Array:
    distances = agreement.distance(first, second)
    # guard: step-to-a-no-data-value-does-not-count
    distances[agreement.outlandish(distances)] = 0
    return np.asarray(distances.max(0, initial=0))
