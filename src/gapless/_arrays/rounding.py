"""Whether rounding explains how a recomputed chunk differs from the saved one.

The same call gives the same bytes, but for another card, another library or atomic additions. So
little is allowed, and nothing for the sake of a few large values, such as those that mark no data.
"""

import math
from collections.abc import Iterable

import numpy as np

from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_SINGLE_ERROR = agreement.own_rounding([np.dtype("f4")])
_FEW_TERMS = 64  # a longer sum's error grows with the root of its length
_OUTLYING = 16  # times the median
_MOST_CANCELLED = 2.0**-7  # of the result: one that was scaled down must not hide behind its inputs
_FEWEST_STEADY, _SAMPLE = 10, 65_536  # elements


def unexplained(result: Array, saved: Array, inputs: Iterable[Array]) -> Array:
    """Mark the elements that differ by more than rounding. Integers and booleans must be equal."""
    marks = np.array(agreement.unequal(result.astype(saved.dtype), saved))
    if not (agreement.epsilon(result.dtype) and marks.any()):
        return marks
    new, old = _wide(result), _wide(saved)
    own = max(_error(result), _error(saved))
    with np.errstate(all="ignore"):
        # guard: rounding-goes-by-each-values-own-size
        marks &= ~(np.abs(new - old) / np.abs(old) <= own)
        if marks.any() and _is_from_larger_terms(new, old, marks, own, list(inputs)):
            marks[...] = False
    return marks


def _is_from_larger_terms(
    result: Array, whole: Array, marks: Array, own: float, inputs: list[Array]
) -> bool:
    """Small values of a sum or a transform have the errors of its terms, which look like noise."""
    new, old = result[marks], whole[marks]
    gaps, finite = new - old, whole[np.isfinite(whole)]
    if not np.isfinite(gaps).all():
        return False
    size, sizes = _usual(old), [_usual(part) for part in inputs]
    # Among blanks, the terms are the few values that were rounded otherwise. A mark never is.
    rounded = _usual(whole[~marks & (result != whole)])
    # guard: outliers-excuse-no-change
    reach = math.sqrt(1 + whole.size / _FEW_TERMS) * max(size, rounded, *sizes)
    # A double may hold what was computed in single precision, but not the large offset of a time.
    spread = min(reach, float(np.abs(finite - finite[0]).max()))
    errors = [min(_error(part), _SINGLE_ERROR) or own for part in inputs]
    cancelled = max(map(math.prod, zip(sizes, errors, strict=True)), default=0.0)
    shift = min(cancelled, _MOST_CANCELLED * max(size, spread)) + min(own, _SINGLE_ERROR) * size
    worst = float(np.abs(gaps).max())
    # A mean that was rounded otherwise shifts all values. Nothing scales them all, but to 0.
    is_scaled = _is_steady(np.where(new == 0, 0, gaps / old))
    # guard: steady-change-is-no-rounding
    if is_scaled or (_is_steady(gaps) and worst > shift):
        return False
    return worst <= shift + spread * max(own, _SINGLE_ERROR, *map(_error, inputs))


def _error(array: Array) -> float:
    """Return the relative error to expect of its values, which may have been widened."""
    error = agreement.own_rounding([array.dtype])
    if 0 < error < _SINGLE_ERROR:
        with np.errstate(all="ignore"):
            single = array.astype("c8" if array.dtype.kind == "c" else "f4")
        return error if agreement.unequal(array, single).any() else _SINGLE_ERROR
    return error


def _usual(array: Array) -> float:
    """Return the largest size but for outliers. A mark counts once, however often it is there."""
    values = array.reshape(-1)
    sizes = np.unique(np.abs(_wide(values[:: values.size // _SAMPLE | 1])))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (
        float(sizes[sizes / _OUTLYING <= sizes[(sizes.size - 1) // 2]][-1]) if sizes.size else 0.0
    )


def _is_steady(values: Array) -> bool:
    """Tell whether nearly all are about the same."""
    middle = np.median(values)
    near = np.abs(values - middle) < np.abs(middle) / 4
    return values.size >= _FEWEST_STEADY and bool(near.mean() >= 0.9)


def _wide(array: Array) -> Array:
    values = agreement.numbers(array)
    return values.astype(np.result_type(values, "f8"))
