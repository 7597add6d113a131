"""Checks of what users pass: specs, state, requests and `out`. Nothing is cast at a loss."""

import numbers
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
    array = _numbers(label, value)
    if array.shape != field.shape:
        raise ValueError(
            f"{label} has shape {array.shape}, but the kernel was built for {field.shape}. "
            "Reshape it, or make another Persistent for this shape."
        )
    if _is_pythons(value) and _KINDS[array.dtype.kind] <= _KINDS[field.dtype.kind]:
        return _narrow(label, value, array, field.dtype)
    if not np.can_cast(array.dtype, field.dtype, "safe"):
        raise TypeError(
            f"{label} has dtype {array.dtype}, which does not cast safely to the kernel's "
            f"{field.dtype}. If the loss is intended, pass np.asarray(value, {field.dtype.name!r})."
        )
    return np.asarray(array, field.dtype, order="C")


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
    fix = "Pass a number, or an array of numbers in host memory."
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{label} is a masked array, whose mask would be lost. Pass its filled().")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{label} is {show.repr(value)}, which is no array. {fix}") from error
    if not is_number_type(array.dtype):
        raise TypeError(f"{label} is {show.repr(value)}, of dtype {array.dtype}. {fix}")
    return array


def _is_pythons(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_pythons, value))
    return type(value) in (bool, int, float, complex)


def _narrow(label: str, value: Any, array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    kept = np.isfinite(narrow) == np.isfinite(array) if dtype.kind in "fc" else narrow == array
    if not np.all(kept):
        raise ValueError(
            f"{label} is {show.repr(value)}, which is out of the range of {dtype}. "
            "Pass a smaller value, or build the kernel for a wider dtype."
        )
    return narrow
