"""Rounding that `fn` amplifies, as a recursive filter with poles close to 1 does.

Any change sets such a filter on another course of roundings, for good, so no halo helps. To swap a
few rows at the front does that too, but barely moves what truly depends on far rows.
"""

from typing import Any

import numpy as np

from gapless._arrays.cut.trials import Trials, take, thinned
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

FEWEST_ROWS = 1024
_SWAPPED = 2  # rows
_SLACK, _COMMON, _SAMPLE = 4, 0.1, 65_536


def stirred(trials: Trials, block: Any, axis: int) -> Any:
    """Return the rows with a few at the front in another order."""
    parts = slice(_SWAPPED, 2 * _SWAPPED), slice(_SWAPPED), slice(2 * _SWAPPED, None)
    return trials.join(axis, *(take(block, axis, part) for part in parts))


def explains(whole: Array, parts: Array, again: Array, axis: int) -> bool:
    """Tell whether the parts differ about as little as the result of `stirred` rows does."""
    if not (agreement.epsilon(whole.dtype) and whole.shape == parts.shape == again.shape):
        return False
    # Away from the swap, and from the end, to which a transform wraps around.
    middle = slice(whole.shape[axis] // 4, whole.shape[axis] * 3 // 4)
    noise = take(_gaps(whole, again), axis, middle)
    values = agreement.numbers(thinned(whole, _SAMPLE))
    values = values[np.isfinite(values)]
    if not values.size or np.count_nonzero(noise) <= _COMMON * noise.size:
        return False
    spread = np.median(np.abs(values - np.median(values.real)))
    # guard: own-noise-is-slight
    is_slight = noise.max() < agreement.REDUCED_PRECISION * spread
    # guard: own-noise-hides-no-larger-fault
    return bool(is_slight and _gaps(whole, parts).max() <= _SLACK * noise.max())


def _gaps(first: Array, second: Array) -> Array:
    return np.where(agreement.unequal(first, second), agreement.distance(first, second), 0)
