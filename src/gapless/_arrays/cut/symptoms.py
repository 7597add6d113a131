"""Whether a difference between a chunk's result and its parts' is the cut's doing. Pure.

Rounding is small, and lies anywhere. Where it flips an `argmax` or a threshold, that is rare.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gapless._arrays.cut import detail
from gapless._arrays.cut.trials import take, thinned
from gapless._arrays.cut.vectors import fit, norm
from gapless._arrays.geometry import index_along
from gapless._core.dtypes import Array
from gapless._frameworks import agreement
from gapless._frameworks.agreement import REDUCED_PRECISION

# The share of the varied elements that rounding may flip: in one kernel, and between two.
_FLIPS, _FLIPS_ACROSS_KERNELS = 0.01, 0.1
_FLIPS_IN_ONE_SHAPE = 1e-4  # of a count, with no halo
_GROSS, _DRIFT = 2.0**-4, 2.0**-10
_FITTED, _FEWEST_FITTED, _FEWEST_SLID = 65_536, 32, 256  # elements
_ROUGH_ROWS, _FEW_ROWS = 1024, 128
_FEWEST_LEANING = 10  # so many roundings all go one way once in 500 times

Pair = tuple[Array, Array]


def beyond_rounding(whole: Array, parts: Array, inputs: Sequence[Array], terms: int = 1) -> Array:
    """Mark what differs by more than the dtypes explain, in sums of so many terms."""
    if not agreement.epsilon(whole.dtype):
        return agreement.unequal(whole, parts)
    dtypes = [array.dtype for array in (whole, *inputs)]
    relative = agreement.rounding(dtypes, agreement.ROUNDINGS + math.sqrt(terms))
    return agreement.apart(whole, parts, relative, agreement.underflow(whole.dtype))


def suspect(
    whole: Array, parts: Array, inputs: Sequence[Array], axis: int | None, terms: int = 1
) -> Array:
    """Mark what is beyond rounding, and what stands out among smaller values."""
    marks = beyond_rounding(whole, parts, inputs, terms)
    # guard: large-value-hides-no-suspect
    return np.asarray(marks | detail.stands_out(whole, parts, inputs, axis, terms))


def beyond_doubt(
    whole: Array, parts: Array, inputs: Sequence[Array], terms: int, tiny: bool = False
) -> Array:
    """Mark where two totals differ by more than reduced precision or cancellation explains.

    A long sum may drift by a few parts in a hundred. A `tiny` one cannot, and its counts are exact.
    """
    epsilon = agreement.epsilon(whole.dtype)
    floats = [array for array in inputs if epsilon or agreement.epsilon(array.dtype)]
    if not floats or whole.dtype.kind == "b" or (tiny and not epsilon):
        return agreement.unequal(whole, parts)
    # What is far below one rounding of a no-data value has not been near it.
    # guard: no-data-value-excuses-no-total
    if max(map(agreement.magnitude, (whole, parts))) < _DRIFT * agreement.cancellation(floats):
        floats = [agreement.tamed(array)[0] for array in floats]
    relative = max(REDUCED_PRECISION / 2 if tiny else _GROSS, 4 * epsilon)
    return agreement.apart(
        whole, parts, relative, agreement.cancellation(floats, terms) * bool(epsilon)
    )


def reaches_across(
    whole: Array, masked: Array, inputs: Sequence[Array], axis: int, place: int, by_sign: bool
) -> Array | None:
    """Mark what changed when rows beyond the halo were replaced, unless rounding did that.

    The shape was the same, and so were the kernels. Only a transform, a running sum or a statistic
    that cancels spreads the rounding of far rows, by the size of the inputs. With `by_sign`, a few
    differences are enough if they go one way.
    """
    marks = beyond_rounding(whole, masked, inputs)
    if not marks.any():
        return None
    if gathers(marks, axis, place):
        return marks
    leans = functools.partial(_leans, whole, masked, axis, place)
    if agreement.epsilon(whole.dtype):
        # Rounding goes either way, unlike a running maximum's fault.
        if leans(marks):
            noise = _noise(_bulk(whole), inputs)
        else:
            # A running sum is as many times as large as its rows, and so is its rounding.
            summed = agreement.cancellation(inputs) * whole.shape[axis] / agreement.ROUNDINGS
            # guard: running-sum-may-round
            noise = max(_noise(whole, inputs), min(summed, _DRIFT * agreement.magnitude(whole)))
        marks &= agreement.apart(whole, masked, 0.0, noise)
    # guard: few-flips-that-go-one-way-are-a-fault
    return marks if _share(marks, whole) > _FLIPS or (by_sign and leans(marks)) else None


def reaches_across_in_detail(
    whole: Array, masked: Array, inputs: Sequence[Array], axis: int, place: int
) -> Array | None:
    """Do as `reaches_across` does, for what is small beside other values."""
    marks = suspect(whole, masked, inputs, axis)
    # guard: detail-must-lie-unlike-rounding
    is_fault = gathers(marks, axis, place) or _keeps_its_sign(whole, masked, marks, axis)
    # Over a few rows no fault has room to go on for long.
    # guard: few-rows-need-no-long-run
    if not is_fault and whole.shape[axis] <= _FEW_ROWS:
        # A transform would reach every row.
        spares_a_row = not np.moveaxis(marks, axis, 0).reshape(whole.shape[axis], -1).any(1).all()
        marks = detail.beyond_its_column(marks, whole, masked, inputs, axis)
        sides = (np.split(array, [place], axis) for array in (whole, masked, marks))
        going_on, pairs = np.sum(list(map(_signs_kept, *sides, (axis, axis))), 0)
        is_local = spares_a_row and crowds(whole, masked, marks, axis, place)
        is_fault = is_local or going_on >= max(_FEWEST_FITTED, 0.9 * pairs)
    return marks if is_fault else None


def follows_position(
    whole: Array, parts: Array, inputs: Sequence[Array], axis: int, place: int | None
) -> Array | None:
    """Mark what changed when rows moved into shorter chunks, unless another kernel did that."""
    marks = beyond_rounding(whole, parts, inputs)
    if agreement.epsilon(whole.dtype):
        marks &= agreement.apart(whole, parts, _across_kernels(whole), _noise(whole, inputs, 1.0))
    if not marks.any():
        return None
    at_cut = place is not None and gathers(marks, axis, place)
    return marks if at_cut or _share(marks, whole) > _FLIPS_ACROSS_KERNELS else None


def recurs(
    whole: Array, parts: Array, inputs: Sequence[Array], axis: int, place: int
) -> Array | None:
    """Mark what a cut has changed in several trials, which are stacked along the last axis."""
    marks = beyond_rounding(whole, parts, inputs)
    at_cut = np.moveaxis(marks, axis, 0)[max(0, place - 2) : place + 2]
    # In so many trials, rounding may flip one element that happens to lie there.
    if np.count_nonzero(at_cut) < 2:
        return None
    if gathers(marks, axis, place):
        return marks
    # Smooth data may show nothing in most of them.
    trials = zip(np.moveaxis(whole, -1, 0), np.moveaxis(parts, -1, 0), strict=True)
    faults = (follows_position(*trial, inputs, axis, None) is not None for trial in trials)
    return marks if sum(faults) > 1 else follows_position(whole, parts, inputs, axis, place)


def drifts(whole: Array, part: Array, moved: Array, inputs: Sequence[Array]) -> bool:
    """Tell whether a part got another gain or offset by moving within a chunk of the same shape.

    That adds up over the array, however slight it is in a chunk. Rounding goes either way, and is
    small beside how the values vary.
    """
    a, b, every = (
        agreement.numbers(thinned(array, _FITTED)).reshape(-1) * np.ones(1)
        for array in (part, moved, whole)
    )
    finite = np.isfinite(a) & np.isfinite(b)
    a, b, every = a[finite], b[finite], every[np.isfinite(every)]
    if len(a) < _FEWEST_FITTED or not every.any():
        return False
    level = (a + b) / _rms(every)
    explained = _rms(fit(np.stack([np.ones(len(a)), level - level.mean()]), a - b)[1])
    least = max(_DRIFT, 4 * agreement.epsilon(whole.dtype)) * _rms(every)
    varying, spread = every - every.mean(), np.abs(every - np.median(every.real)).mean()
    # guard: offset-hides-no-other-values
    if np.abs(a - b).mean() > least + spread / 8 + _noise(varying, inputs, 1.0):
        return True
    return explained > max(0.9 * _rms(a - b), least + _noise(varying, inputs))


def slides(part: Array, moved: Array) -> bool:
    """Tell whether a part was sampled a little to one side once it had moved, as `zoom` does it.

    The difference then follows the part's slopes. Rounding does not.
    """
    axes = [axis for axis, length in enumerate(part.shape) if length > 2]

    def inner(array: Array, along: int | None = None, by: int = 0) -> Array:
        steps = {axis: by * (axis == along) for axis in axes}
        rows = [slice(1 + step, array.shape[axis] - 1 + step) for axis, step in steps.items()]
        some = thinned(array[index_along(array.ndim, axes, rows)], _FITTED)
        return np.asarray(agreement.numbers(some).reshape(-1) * np.ones(1))

    with np.errstate(all="ignore"):
        slopes = (inner(part, axis, 1) - inner(part, axis, -1) for axis in axes)
        table = np.stack([inner(moved) - inner(part), *slopes])
    table = table[:, np.isfinite(table).all(0)]
    gaps, terms = table[0], table[1:]
    if not axes or np.count_nonzero(gaps) < _FEWEST_SLID:
        return False
    shifts, explained = fit(terms, gaps)
    least = agreement.own_rounding([part.dtype], 4) * agreement.magnitude(inner(part))
    # Positions that are worked out in single precision slide too, the more the further they lie.
    # guard: rounded-positions-are-no-shift
    is_far = np.abs(shifts).max() > max(part.shape) * agreement.rounding([], 4)
    return bool(is_far) and _rms(explained) > max(_rms(gaps) / 2, least)


def differ_alike(
    first: Pair, second: Pair, inputs: Sequence[Array], axis: int, slack: float
) -> int:
    """Count where one pair of results differs, if nearly all of it is so in the other pair too.

    The differences may be apart by `slack` of their size.
    """
    marks = suspect(*first, inputs, axis)
    with np.errstate(all="ignore"):
        ours, theirs = (
            np.subtract(*(agreement.numbers(array)[marks] * np.ones(1) for array in pair))
            for pair in (first, second)
        )
        alike = (abs(ours - theirs) <= slack * abs(ours)) | ~(
            np.isfinite(ours) | np.isfinite(theirs)
        )
    count = int(np.count_nonzero(alike & agreement.unequal(*second)[marks]))
    return count if count > 0.9 * alike.size else 0


def crowds(whole: Array, parts: Array, marks: Array, axis: int, place: int) -> bool:
    """Tell whether the rows at a place have some marks, and differ more often than by flips."""
    a, b, near = (take(x, axis, slice(max(0, place - 2), place + 2)) for x in (whole, parts, marks))
    is_common = np.count_nonzero(agreement.unequal(a, b)) > _FLIPS * near.size
    if not is_common:  # no rounding makes a NaN
        near = near & (np.isnan(agreement.numbers(a)) != np.isnan(agreement.numbers(b)))
    return bool(np.count_nonzero(near) >= _FEWEST_LEANING)


def lies_near(marks: Array, axis: int, place: int, reach: int) -> bool:
    near = np.moveaxis(marks, axis, 0)[max(0, place - reach) : place + reach]
    return bool(np.count_nonzero(near) == np.count_nonzero(marks))


def are_close(whole: Array, parts: Array) -> bool:
    """Tell whether the rounding of another kernel could explain every difference."""
    relative = _across_kernels(whole) if agreement.epsilon(whole.dtype) else 0.0
    return whole.shape == parts.shape and not agreement.apart(whole, parts, relative).any()


def are_far_apart(whole: Array, parts: Array) -> bool:
    """Tell whether two totals or selections differ by more than flips at a threshold could."""
    if whole.shape != parts.shape:
        return abs(whole.size - parts.size) > _FLIPS * whole.size
    return bool(agreement.apart(whole, parts, _GROSS).any())


def do_not_add_up(first: Array, second: Array) -> bool:
    """Tell whether two counts from calls of one shape differ by more than rounding could flip."""
    return bool(agreement.apart(first, second, _FLIPS_IN_ONE_SHAPE).any())


def telling_places(result: Array, axis: int) -> Array:
    """Mark the places where a cut would show: those next to a change of the result."""
    changes = np.concatenate([[False], agreement.changes_along(result, axis), [False]])
    return np.asarray(changes | np.roll(changes, 1) | np.roll(changes, -1))


def is_rough(array: Array, axis: int) -> bool:
    """Tell whether its first rows turn up or down about as often as noise, which hides no cut."""
    values = agreement.numbers(np.moveaxis(array, axis, 0)[:_ROUGH_ROWS]).real
    rises = values[1:] > values[:-1]
    # Noise turns at two rows in three. Of just two rows, every other value goes unlike the last.
    rises, least = (rises, 0.6) if len(rises) > 1 else (rises.reshape(-1), 0.45)
    turns = rises[1:] != rises[:-1]
    return turns.size >= _ROUGH_ROWS // 2 and bool(np.count_nonzero(turns) > least * turns.size)


def has_sorted_column(array: Array, axis: int) -> bool:
    """Tell whether any value of a row nearly always goes one way, as a time does."""
    values = np.moveaxis(agreement.numbers(array).real, axis, 0)
    rises, falls = np.sum(values[1:] > values[:-1], 0), np.sum(values[1:] < values[:-1], 0)
    return bool(np.any(np.maximum(rises, falls) > 0.9 * (rises + falls)))


def courses(rows: Array, axis: int) -> int:
    """Count the ways in which the values of up to nine rows rise and fall."""
    values = np.moveaxis(agreement.numbers(rows).real, axis, 0)
    return int(np.count_nonzero(np.bincount(np.packbits(values[1:] > values[:-1], 0).reshape(-1))))


def tells_of_combine(first: Array, second: Array, adds: bool) -> bool:
    """Tell whether a wrong `combine` would have shown. Beside a 0, a sum is also a maximum."""
    if adds:
        return bool(np.any((agreement.numbers(first) != 0) & (agreement.numbers(second) != 0)))
    return first.shape != second.shape or bool(agreement.unequal(first, second).any())


def keeps_to_a_part(whole: Array, first: Array, second: Array, combined: Array) -> bool:
    """Tell whether a total lies far closer to one of its parts than to the two combined."""
    if not whole.size or not whole.shape == first.shape == second.shape == combined.shape:
        return False
    nearest = np.minimum(agreement.distance(whole, first), agreement.distance(whole, second))
    return bool(50 * np.sum(nearest) < np.sum(agreement.distance(whole, combined)))


def lies_between(whole: Array, first: Array, second: Array, combined: Array) -> bool:
    """Tell whether two totals differ by a fair share of what their parts do, as means would."""
    if not whole.shape == first.shape == second.shape == combined.shape:
        return False
    gap = np.sum(agreement.distance(first, second))
    return bool(gap / 7 < np.sum(agreement.distance(whole, combined)) <= gap)


def _bulk(array: Array) -> Array:
    """Return the finite values about their mean, with outliers pulled in."""
    values = agreement.numbers(array)
    finite = values[np.isfinite(values)].astype(np.result_type(values, "f8"))
    sizes = np.abs(finite - finite.mean()) if finite.size else finite
    return np.asarray(np.minimum(sizes, 4 * _rms(sizes)))


def _keeps_its_sign(whole: Array, parts: Array, marks: Array, axis: int) -> bool:
    """Tell whether a marked difference nearly always goes on in the next row, the same way."""
    going_on, _ = _signs_kept(whole, parts, marks, axis)
    return bool(going_on >= max(_FEWEST_FITTED, 0.9 * np.count_nonzero(marks)))


def _signs_kept(whole: Array, parts: Array, marks: Array, axis: int) -> tuple[int, int]:
    """Count the marks that go on in the next row: the same way, and either way."""
    above = np.moveaxis(agreement.numbers(whole).real > agreement.numbers(parts).real, axis, 0)
    rows = np.moveaxis(marks, axis, 0)
    pairs = rows[1:] & rows[:-1]
    return int(np.count_nonzero(pairs & (above[1:] == above[:-1]))), int(np.count_nonzero(pairs))


def _leans(whole: Array, parts: Array, axis: int, place: int, marks: Array) -> bool:
    """Tell whether all the marks on one side of the cut go one way, as when a threshold moves."""
    above = agreement.numbers(whole).real > agreement.numbers(parts).real
    sides = zip(*(np.split(array, [place], axis) for array in (above, marks)), strict=True)
    return any(
        np.count_nonzero(marked) >= _FEWEST_LEANING and agreement.is_uniform(ways[marked])
        for ways, marked in sides
    )


def _rms(values: Array) -> float:
    return norm(values) / math.sqrt(max(1, len(values)))


def _across_kernels(result: Array) -> float:
    return 4 * max(REDUCED_PRECISION, agreement.epsilon(result.dtype))


def _noise(whole: Array, inputs: Sequence[Array], most: float = _GROSS) -> float:
    """Return what the rounding of large inputs may leave in a result, at `fn`'s own gain."""
    size, found = agreement.magnitude(whole), 0.0
    for array in inputs:
        values = agreement.numbers(array).reshape(-1)
        values = values[np.isfinite(values)].astype(np.result_type(values, "f8"))
        if len(values) > 2 and (spread := float(values.std())):
            # A high-pass filter keeps only what is rough in its input.
            roughness = float(np.median(np.abs(np.diff(values, 2))))
            gain = max(size / spread, size / max(size, roughness) if size else 0.0)
            found = max(found, gain * agreement.cancellation([array]))
    return min(found, most * size)


def gathers(marks: Array, axis: int, place: int) -> bool:
    """Tell whether the marks begin at the cut, and nearly all lie close to it."""
    rows = np.moveaxis(marks, axis, 0)
    reach = len(rows) // 8
    if not reach or not rows[max(0, place - 2) : place + 2].any():
        return False
    # A shift or a transform wraps around, and then the chunk's own ends differ too.
    near = np.zeros(len(rows), bool)
    near[max(0, place - reach) : place + reach] = near[:reach] = near[-reach:] = True
    return bool(np.count_nonzero(rows[near]) >= 0.9 * np.count_nonzero(marks))


def _share(marks: Array, whole: Array) -> float:
    """Return the marks as a share of what is not background, which would dilute them."""
    varied = np.count_nonzero(agreement.foreground(whole))
    return int(np.count_nonzero(marks)) / max(1, int(varied))
