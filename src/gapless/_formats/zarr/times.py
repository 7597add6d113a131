"""The times of an array outside any group, which has only its attributes to keep them in."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gapless._core.dtypes import Array
from gapless._formats.metadata import Coordinate
from gapless._formats.request import json_part

KEY = "axis_times"
_MOST_LISTED = 100_000  # every reader parses the attributes to open the array


def as_attributes(coordinates: Mapping[str, Coordinate]) -> dict[str, Any]:
    """Return the coordinates that count from a date."""
    found = {}
    for name, coordinate in coordinates.items():
        values, is_time = (
            np.asarray(coordinate.values),
            " since " in str(coordinate.attrs.get("units")),
        )
        if is_time and (numbers := _numbers(values)):
            found[name] = {**numbers, "dtype": values.dtype.name, "attrs": json_part(coordinate)}
    return {KEY: found} if found else {}


def from_attributes(attrs: Mapping[str, Any], lengths: Mapping[str, int]) -> dict[str, Coordinate]:
    found = {}
    for name, length in lengths.items():
        # The attribute may lack this axis, or be another program's.
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            entry = attrs[KEY][name]
            # guard: times-of-a-resized-array-are-dropped
            if entry["count"] == length and (values := _values(entry)).shape == (length,):
                found[name] = Coordinate(values, dict(entry["attrs"]))
    return found


def _numbers(values: Array) -> dict[str, Any] | None:
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        return None
    if len(values) > 1:
        first, second = values[:2].tolist()
        even = {"count": len(values), "first": first, "step": second - first}
        # guard: uneven-times-are-listed
        if np.array_equal(_values({**even, "dtype": values.dtype}), values):
            return even
    is_short = len(values) <= _MOST_LISTED
    return {"count": len(values), "values": values.tolist()} if is_short else None


def _values(entry: Mapping[str, Any]) -> Array:
    if "values" in entry:
        return np.array(entry["values"], entry["dtype"])
    first, step = np.array(entry["first"]), np.array(entry["step"])
    values: Array = (first + step * np.arange(entry["count"])).astype(entry["dtype"])
    return values
