"""Differences that a dead pixel, a no-data value, a pedestal or a larger column would hide. Pure.

Rounding may go by the largest value, so all these could be a transform's. They count only where
they lie as rounding does not.
"""

import math
from collections.abc import Sequence

import numpy as np

from gapless._arrays.cut.trials import thinned
from gapless._arrays.geometry import resized
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_GAIN = 64  # that `fn` may have, by which the rounding of its inputs grows
# In a table: of the largest step between two rows, where more would be a kink, and of a column.
_OF_A_STEP, _OF_THE_RANGE = 2.0**-7, 2.0**-14
_FEWEST_ROWS, _WIDEST_TABLE = 16, 32
_SAMPLE = 65_536
_ROUNDINGS, _NO_DATA = 8, 1e30


def stands_out(
    whole: Array, parts: Array, inputs: Sequence[Array], axis: int | None, terms: int = 1
) -> Array:
    """Mark what differs by much for its own size, and for how the inputs vary.

    In a table that is joined along `axis`, it may also be much for how its own column varies.
    Where nothing is hidden, nothing is marked.
    """
    nothing = np.zeros(whole.shape, bool)
    if not (agreement.epsilon(whole.dtype) and agreement.unequal(whole, parts).any()):
        return nothing
    largest = max(map(agreement.magnitude, (whole, parts)))
    # The results cannot tell that: where they should be 0, they vary by rounding alone.
    # guard: residue-in-a-blank-background-is-no-detail
    size = min(largest, _GAIN * max(map(_spread, inputs), default=0) or math.inf)
    dtypes, roundings = [a.dtype for a in (whole, *inputs)], agreement.ROUNDINGS + math.sqrt(terms)
    allowed = np.asarray(agreement.rounding(dtypes, roundings) * size)
    if axis is not None and _is_table(whole, axis):
        allowed = np.minimum(allowed, _unnoticed(whole, axis))
    elif size == largest:
        return nothing
    with np.errstate(all="ignore"):
        own = agreement.own_rounding(dtypes, roundings) * abs(agreement.numbers(whole))
        excess = agreement.distance(whole, parts) - own - agreement.underflow(whole.dtype)
    marks = np.asarray(excess > allowed)
    return marks if axis is None else beyond_its_column(marks, whole, parts, inputs, axis)


def beyond_its_column(
    marks: Array, whole: Array, parts: Array, inputs: Sequence[Array], axis: int
) -> Array:
    """Drop the marks that a few roundings of the largest value in the same column could explain."""
    if not (agreement.epsilon(whole.dtype) and marks.any()):
        return marks
    largest, column = np.zeros(()), resized(whole.shape, [axis], [1])
    for array in (whole, *inputs):
        if array.ndim == whole.ndim and resized(array.shape, [axis], [1]) == column:
            sizes = np.abs(agreement.numbers(array) * np.ones(1))
            found = sizes.max(axis, keepdims=True, initial=0, where=sizes < _NO_DATA)
            largest = np.maximum(largest, found)
    # guard: peak-rounds-its-whole-column
    allowed = agreement.own_rounding([a.dtype for a in (whole, *inputs)], _ROUNDINGS) * largest
    return np.asarray(marks & ~(agreement.distance(whole, parts) <= allowed))


def _spread(array: Array) -> float:
    array = thinned(array, _SAMPLE)
    # guard: no-data-value-is-no-part-of-the-spread
    values = agreement.numbers(array)[~agreement.outlandish(array)]
    return agreement.magnitude(agreement.distance(values, values[:1]))


def _is_table(array: Array, axis: int) -> bool:
    rows = array.shape[axis]
    return array.ndim <= 2 and rows >= _FEWEST_ROWS and array.size <= _WIDEST_TABLE * rows


def _unnoticed(table: Array, axis: int) -> Array:
    """Return, for each column, a difference that is slight beside its own ups and downs."""
    rows = np.moveaxis(table, axis, 0)
    step, span = (
        np.fmax.reduce(agreement.distance(*pair), 0, keepdims=True)
        for pair in ((rows[1:], rows[:-1]), (rows, rows[len(rows) // 2, None]))
    )
    slight = np.minimum(_OF_A_STEP * step, _OF_THE_RANGE * span)
    return np.moveaxis(np.where(slight > 0, slight, np.inf), 0, axis)
