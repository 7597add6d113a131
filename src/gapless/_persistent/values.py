"""Checks of what users pass: specs, state, requests and `out`. Nothing is cast at a loss."""

import functools
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from gapless._core.checks import show
from gapless._core.dtypes import Array, DType, native
from gapless._core.spec import Spec, is_number_type
from gapless._native.mailbox import MOST_ARRAYS
from gapless._persistent.layout import Field

# Python's numbers have no width of their own, so they fit any dtype of their kind or a later one.
_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_PYTHONS = {bool: 0, int: 1, float: 2, complex: 3}
_FIX = "Pass a number, or an array of numbers in host memory."


def specs(name: str, given: Any) -> tuple[Spec, ...]:
    found = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(spec, Spec) for spec in found):
        raise TypeError(
            f"{name}={show.repr(given)} is not a Spec. "
            "Pass gl.Spec(shape, dtype) or a tuple of them."
        )
    if len(found) > MOST_ARRAYS:
        raise ValueError(
            f"{name} has {len(found)} arrays. Stack some, to have {MOST_ARRAYS} at most."
        )
    return found


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    """Return a time limit, with infinity for None."""
    if value is None:
        return float("inf")
    fix = f"Pass {'0 or more' if zero else 'more than 0'} seconds, or None for no limit."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={show.repr(value)} is not a number. {fix}")
    limit = float(value)
    if not (limit > 0 or (zero and limit == 0)):
        raise ValueError(f"{name}={value} is no length of time. {fix}")
    return limit


def initial_state(state: Any) -> dict[str, Array | np.generic]:
    """Return arrays in native byte order, and numbers as NumPy's scalars."""
    if state is None:
        return {}
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(
            f"state={show.repr(state)} is not a dict of names. "
            'Pass arrays and numbers by name, as in {"gain": 0.5}.'
        )
    values: dict[str, Array | np.generic] = {}
    for name, value in state.items():
        array = _numbers(f"state {name!r}", value)
        array = array.astype(native(array.dtype), copy=False)
        values[name] = array[()] if isinstance(value, numbers.Number | np.generic) else array
    return values


def conform(field: Field, value: Any) -> Array:
    """Return `value` as a C-contiguous array of the field's shape and dtype."""
    label = f"state {field.name!r}" if field.place == "memory" else field.name
    array = _converted(label, _packed(value), field)
    if array.shape != field.shape:
        raise ValueError(
            f"{label} has shape {array.shape}, but the kernel was built for {field.shape}. "
            "Reshape it, or make another Persistent for this shape."
        )
    return array


def check_out(fields: tuple[Field, ...], out: Any, single: bool) -> tuple[Array, ...]:
    if not single and not (isinstance(out, tuple | list) and len(out) == len(fields)):
        raise TypeError(
            f"out={show.repr(out)} does not match outputs. Pass a tuple of {len(fields)} arrays."
        )
    arrays = (out,) if single else tuple(out)
    for field, array in zip(fields, arrays, strict=True):
        fix = f"Pass an array like np.empty({field.shape}, {field.dtype.name!r})."
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"out for {field.name} is a {type(array).__name__}. {fix}")
        if array.dtype != field.dtype:
            raise TypeError(f"out for {field.name} has dtype {array.dtype}. {fix}")
        if array.shape != field.shape:
            raise ValueError(f"out for {field.name} has shape {array.shape}. {fix}")
        if not (array.flags.writeable and array.flags.c_contiguous):
            raise ValueError(f"out for {field.name} is read-only or not C-contiguous. {fix}")
    return tuple(map(np.asarray, arrays))


def _numbers(label: str, value: Any) -> Array:
    if any(isinstance(entry, np.ma.MaskedArray) for entry in _entries(value)):
        raise TypeError(f"{label} is a masked array, whose mask would be lost. Pass its filled().")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _no_array(label, value, error) from error
    if not is_number_type(array.dtype):
        raise TypeError(f"{label} is {show.repr(value)}, of dtype {array.dtype}. {_FIX}")
    return array


def _no_array(label: str, value: Any, error: Exception) -> TypeError:
    return TypeError(f"{label} is {show.repr(value)}, which is no array ({error}). {_FIX}")


def _entries(value: Any) -> list[Any]:
    """Return what nested lists hold. In one array their numbers would all be of one dtype."""
    if not isinstance(value, list | tuple | range):
        return [value]
    if not any(issubclass(kind, list | tuple | range) for kind in set(map(type, value))):
        return list(value)
    return [entry for part in value for entry in _entries(part)]


def _packed(value: Any) -> Any:
    """Return a list of NumPy's numbers of one type as an array, which is checked all at once."""
    if type(value) in (list, tuple) and value and isinstance(value[0], np.number | np.bool_):
        kind = type(value[0])
        if operator.countOf(map(type, value), kind) == len(value):
            return np.array(value, kind)
    return value


def _converted(label: str, value: Any, field: Field) -> Array:
    dtype, entries = field.dtype, _entries(value)
    fitting = {kind for kind, rank in _PYTHONS.items() if rank <= _KINDS[dtype.kind]}
    arrays = [_numbers(label, entry) for entry in _in_doubt(entries, fitting, dtype)]
    for array in arrays:
        _require_no_loss(label, array, field)
    # An object's own conversion need not take a dtype.
    given = arrays[0] if arrays and entries[0] is value else value
    try:
        # NumPy 1 would let them wrap around.
        if dtype.kind in "iu" and (integers := [n for n in entries if type(n) is int]):
            limits = np.iinfo(dtype)
            if min(integers) < limits.min or max(integers) > limits.max:
                raise OverflowError
        with np.errstate(over="raise", under="ignore"):
            return np.asarray(given, dtype, order="C")
    except (OverflowError, FloatingPointError):
        raise ValueError(
            f"{label} is {show.repr(value)}, which is out of the range of {dtype}. "
            "Pass a smaller value, or build the kernel for a wider dtype."
        ) from None
    except (TypeError, ValueError) as error:
        raise _no_array(label, value, error) from error


def _in_doubt(entries: list[Any], fitting: set[type], dtype: DType) -> list[Any]:
    """Leave out those that fit whatever their values. A long list has few types."""
    scalars = (kind for kind in set(map(type, entries)) if issubclass(kind, np.number))
    fitting = fitting | {kind for kind in scalars if _always_fits(np.dtype(kind), dtype)}
    return [
        entry
        for entry in entries
        if type(entry) not in fitting
        if type(entry) is not np.ndarray or not _always_fits(entry.dtype, dtype)
    ]


@functools.lru_cache(maxsize=256)
def _always_fits(given: DType, dtype: DType) -> bool:
    """NumPy takes a double to be safe for integers of 64 bits, of which it holds 53."""
    is_long = given.kind in "iu" and given.itemsize == 8 and dtype.kind in "fc"
    return is_number_type(given) and np.can_cast(given, dtype, "safe") and not is_long


def _require_no_loss(label: str, array: Array, field: Field) -> None:
    dtype = field.dtype
    # guard: large-integers-are-not-rounded
    if np.can_cast(array.dtype, dtype, "safe") and not _is_rounded(array, dtype):
        return
    source = "first value in state" if field.place == "memory" else "Spec"
    raise TypeError(
        f"{label} has dtype {array.dtype}, which does not cast safely to the kernel's {dtype}. "
        f"Give its {source} that dtype or, if the loss is intended, pass "
        f"np.asarray(value, {dtype.name!r})."
    )


def _is_rounded(array: Array, dtype: DType) -> bool:
    if _always_fits(array.dtype, dtype):
        return False
    large = array[np.abs(array.astype("f8")) >= 2**53]
    return any(float(number) != number for number in large.tolist())
