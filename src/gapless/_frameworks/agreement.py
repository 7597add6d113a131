"""Whether two results on the host are the same, allowing for NaN and for rounding."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, DType, opaque_name
from gapless._frameworks import tensors

ROUNDINGS = 32
"""How many roundings apart two runs of one algorithm may be, as with two plans for an FFT."""
REDUCED_PRECISION = 2.0**-7
"""How far apart they may be where one of them works in TF32 or half precision inside."""

_SINGLE = 2.0**-23
# Narrow floats are summed in single precision and rounded once, so few roundings are theirs.
_NARROW_ROUNDINGS = 2
_GAP, _SAMPLE = 1024, 4096


def epsilon(dtype: DType) -> float:
    """Return the relative spacing of a dtype's numbers, which is 0 for integers."""
    if opaque_name(dtype) or dtype.type.__module__ == "ml_dtypes":
        name = opaque_name(dtype) or dtype.name
        return 0.0 if "int" in name else 2.0**-7 if dtype.itemsize > 1 else 2.0**-3
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def rounding(dtypes: Iterable[DType], roundings: float = ROUNDINGS) -> float:
    """Return the relative error to expect of work in the coarsest of these dtypes.

    That is at least single precision's, since a double may hold what was computed in it.
    """
    coarsest = max(map(epsilon, dtypes), default=0.0)
    return max(_SINGLE * roundings, coarsest * _NARROW_ROUNDINGS)


def own_rounding(dtypes: Iterable[DType], roundings: float = ROUNDINGS) -> float:
    """Do as `rounding` does, but take doubles at their word."""
    coarsest = max(map(epsilon, dtypes), default=0.0)
    return max(min(coarsest, _SINGLE) * roundings, coarsest * _NARROW_ROUNDINGS)


def underflow(dtype: DType) -> float:
    """Return the size below which a float loses its digits, where sums are at least single."""
    return float(np.finfo("f4" if epsilon(dtype) >= _SINGLE else "f8").tiny)


def numbers(array: Array) -> Array:
    """Return the values in a dtype in which NumPy can compare and subtract them."""
    if opaque_name(array.dtype):
        tensor = tensors.as_tensor(np.ascontiguousarray(array))
        wide = tensor.cfloat() if tensor.is_complex() else tensor.float()
        return np.asarray(wide.numpy()).reshape(array.shape)
    narrow = array.dtype == np.float16 or array.dtype.type.__module__ == "ml_dtypes"
    return array.astype("f4") if narrow else array


def magnitude(array: Array) -> float:
    """Return the largest finite absolute value."""
    values = numbers(array)
    if values.dtype.kind not in "fc":
        return max(float(values.max(initial=0)), -float(values.min(initial=0)))
    sizes = np.abs(values)
    largest = float(sizes.max(initial=0))
    return largest if math.isfinite(largest) else float(sizes[np.isfinite(sizes)].max(initial=0))


def outlandish(array: Array) -> Array:
    """Mark what is not finite, or lies beyond a wide gap above some of the other sizes."""
    sizes = np.abs(numbers(array))
    sample = sizes.reshape(-1)[:: sizes.size // _SAMPLE | 1]
    sample = np.sort(sample[np.isfinite(sample) & (sample > 0)]).astype("f8")
    rest = np.append(sample[len(sample) // 64 :], np.inf)
    below_gaps = rest[:-1][rest[1:] / _GAP > rest[:-1]]
    return np.asarray(~(sizes <= np.float64(below_gaps[0] * _GAP if len(sample) else 0)))


def tamed(*arrays: Array) -> list[Array]:
    """Return them with 0 wherever one is outlandish, such as at a dead pixel."""
    marks = np.any(list(map(outlandish, arrays)), 0)
    return [np.where(marks, np.zeros((), array.dtype), array) for array in arrays]


def unequal(first: Array, second: Array) -> Array:
    """Mark the elements that differ at all. NaN equals NaN."""
    a, b = numbers(first), numbers(second)
    marks = np.asarray(a != b)
    if a.dtype.kind in "fc" and marks.any():
        marks &= ~(np.isnan(a) & np.isnan(b))
    return marks


def apart(first: Array, second: Array, relative: float, absolute: float = 0.0) -> Array:
    """Mark the elements that differ by more than `absolute` and `relative` of the largest value.

    Rounding in a transform or a product goes by the largest term, not by each element's own size.
    """
    marks = unequal(first, second)
    if not (relative or absolute) or not marks.any():
        return marks
    allowed = absolute + relative * max(magnitude(first), magnitude(second))
    return np.asarray(marks & ~(distance(first, second) <= allowed))


def difference(first: Array, second: Array, inputs: Iterable[Array] = ()) -> str | None:
    """Say how two results differ by more than rounding, or return None if they do not.

    `inputs` are what they were computed from. Their dtypes bound the precision, and their size
    the error of a result in which large terms cancel. Integers and booleans must be equal.
    """
    if first.shape != second.shape:
        return f"shape {first.shape} against {second.shape}"
    if first.dtype.newbyteorder("=") != second.dtype.newbyteorder("="):
        return f"dtype {first.dtype} against {second.dtype}"
    marks = unequal(first, second)
    if epsilon(first.dtype) and marks.any():
        inputs = list(inputs)
        relative = rounding(array.dtype for array in (first, *inputs))
        noise = cancellation(inputs)
        # A result that is small because it was scaled down must not hide behind its inputs.
        # guard: dead-pixel-hides-no-difference
        pairs = [first, second], tamed(first, second)
        each = (
            apart(a, b, relative, min(noise, REDUCED_PRECISION * magnitude(a))) for a, b in pairs
        )
        marks = np.asarray(np.logical_or(*each))
    return describe(first, second, marks) if marks.any() else None


def cancellation(inputs: Iterable[Array], terms: int = 1) -> float:
    """Return the error that may be left where so many terms of the inputs' size cancel."""
    errors = (magnitude(array) * min(epsilon(array.dtype) or _SINGLE, _SINGLE) for array in inputs)
    return ROUNDINGS * math.sqrt(terms) * max(errors, default=0.0)


def describe(first: Array, second: Array, marks: Array) -> str:
    """Name the worst of the marked elements, and count them."""
    gaps = np.nan_to_num(distance(first, second), nan=np.inf)
    worst = int(np.where(marks, gaps, -1).argmax())
    a, b = (_show(numbers(array).flat[worst].item()) for array in (first, second))
    count = f", and {np.count_nonzero(marks)} of {marks.size} values differ" * (marks.size > 1)
    return f"{a} against {b}{count}"


def changes_along(array: Array, axis: int) -> Array:
    """Mark each position along an axis, but the first, that differs from the one before it."""
    rows = np.moveaxis(array, axis, 0)
    return np.asarray(unequal(rows[1:], rows[:-1]).any(axis=tuple(range(1, array.ndim))))


def varies_along(array: Array, axis: int) -> bool:
    """Tell whether any position does. A large array mostly shows that in its first rows."""
    rows = np.moveaxis(array, axis, 0)
    return any(changes_along(some, 0).any() for some in (rows[: 2 + len(rows) // 256], rows))


def foreground(array: Array) -> Array:
    """Mark what is unlike the commonest value of a sample."""
    sample = numbers(array.reshape(-1)[:: array.size // 1001 | 1])
    kinds, counts = np.unique(sample, return_counts=True)
    return unequal(array, kinds[counts.argmax(), ...])


def is_uniform(array: Array) -> bool:
    """Tell whether all its elements are the same, so that agreeing with it proves little."""
    return array.size == 0 or not unequal(array, array[(slice(1),) * array.ndim + (...,)]).any()


def distance(first: Array, second: Array) -> Array:
    a, b = numbers(first), numbers(second)
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(np.subtract(a, b, dtype=np.result_type(a, b, "f4"))))


def _show(number: Any) -> str:
    return f"{number:.8g}" if isinstance(number, float | complex) else str(number)
