"""Metadata from named dimensions, coordinates and attributes, as several formats keep them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gapless._core.dtypes import Array, native, travels
from gapless._core.packing import packing_of
from gapless._formats.metadata import Coordinate, Metadata

_OWN = ("axis_names", "axis_spacing", "axis_units", "axis_origin")  # written by gapless


def labelled(
    names: Sequence[Any],
    attrs: Mapping[str, Any],
    coordinates: Mapping[str, Coordinate] | None = None,
) -> Metadata:
    """`names` has one entry for each axis, which is empty where it has no name."""
    public = {key: value for key, value in attrs.items() if key not in _OWN}
    if not any(names):
        return Metadata(attrs=public)
    axes = tuple(str(name or f"dim_{axis}") for axis, name in enumerate(names))
    steps, units, origins = (_for_each(attrs.get(key), axes) for key in _OWN[1:])
    spacing = {name: (float(steps[name]), units.get(name) or None) for name in _numbers(steps)}
    origin = {name: float(origins[name]) for name in _numbers(origins)}
    kept = {name: one for name, given in (coordinates or {}).items() if (one := usable(given))}
    for name, coordinate in kept.items():
        if (even := _even(unpacked_values(coordinate))) is not None:
            origin[name], spacing[name] = even[0], (even[1], _unit(coordinate))
    return Metadata(axes, spacing, public, kept, origin)


def usable(coordinate: Coordinate) -> Coordinate | None:
    """Return it as numbers, or as NumPy's text however that was stored. Anything else is None."""
    values = np.asarray(coordinate.values)
    if values.ndim == 2 and values.dtype == "S1":  # netCDF's classic model has no strings
        values = np.array([row.tobytes() for row in values], "S")
    if values.ndim != 1 or values.dtype.kind not in "SUOT":
        return coordinate if values.ndim == 1 and travels(values.dtype) else None
    texts = list(map(readable, values.tolist()))
    if not all(isinstance(text, str) for text in texts):
        return None
    ended = [text.partition("\0")[0] for text in texts]  # C leaves any bytes after the end
    # No file can hold the surrogates that `os.listdir` makes of a name's stray bytes.
    written = [text.encode(errors="backslashreplace").decode() for text in ended]
    return Coordinate(np.array(written, str), coordinate.without(["_Encoding"]).attrs)


def readable(value: Any) -> Any:
    """Return an attribute with text as `str`, and a lone number by itself."""
    if isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= 1:
        value = value.reshape(())[()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO":
        return list(map(readable, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def shortest(number: Any) -> float:
    """Return the decimal that a number of single precision was meant to be."""
    return float(str(number))


def _for_each(values: Any, axes: tuple[str, ...]) -> dict[str, Any]:
    entries = np.atleast_1d(() if values is None else values).tolist()
    return dict(zip(axes, entries, strict=True)) if len(entries) == len(axes) else {}


def _numbers(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if isinstance(value, int | float) and value]


def unpacked_values(coordinate: Coordinate) -> Array:
    stored = np.asarray(coordinate.values)
    try:
        packing = packing_of(coordinate.attrs, stored.dtype)
    except ValueError:
        return np.empty(0)
    if packing is None:
        return stored
    unpacked = np.empty(stored.shape, packing.dtype)
    return np.asarray(packing.unpack(stored.astype(native(stored.dtype)), unpacked))


def _even(values: Array) -> tuple[float, float] | None:
    """Return the first value and the step, if there is one step but for rounding."""
    if values.dtype.kind not in "iuf" or len(values) < 2 or not np.isfinite(values).all():
        return None
    if values.dtype.kind != "f":
        steps = np.diff(values.astype("i8"))
        return (float(values[0]), float(steps[0])) if steps.min() == steps.max() != 0 else None
    first, last = shortest(values[0]), shortest(values[-1])
    step = (last - first) / (len(values) - 1)
    rounding = 4 * float(np.finfo(values.dtype).eps) * max(abs(first), abs(last))
    error = np.abs(values - np.linspace(first, last, len(values))).max()
    is_even = step and error <= min(max(rounding, abs(step) * 1e-4), abs(step) / 10)
    return (first, float(f"{step:.12g}")) if is_even else None


def _unit(coordinate: Coordinate) -> str | None:
    unit = coordinate.attrs.get("units")
    return unit.partition(" since ")[0] or None if isinstance(unit, str) else None
