"""Names for a result's axes, where a format needs some, or has only some to offer."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Shape
from gapless._formats import length_units
from gapless._formats.calendars import same_calendar
from gapless._formats.labels import labelled, unpacked_values
from gapless._formats.metadata import Coordinate, Metadata

IMAGE_AXES = "tczyx"
_MIDNIGHT = re.compile(r"[ T]00?:00?(:00?(\.0*)?)?$")  # which xarray drops from the unit of times
MEANING = {"units", "calendar", "scale_factor", "add_offset"}
"""The attributes that say what a coordinate's numbers stand for."""
_LETTERS = {"time": "t", "channel": "c", "channels": "c", "band": "c"}


class Dimension(NamedTuple):
    """What a group has under a name. Its arrays all mean the same by that name."""

    length: int | None  # None: it is no dimension
    coordinate: Coordinate | None = None
    keeps_spacing: bool = True  # an array may state one for it, though it has no coordinate


def image_axes(shape: Shape, colours: bool) -> tuple[str, ...]:
    """Return the names that most images have. Three or four values at the end may be colours."""
    samples = ("s",) if colours and len(shape) >= 3 and shape[-1] in (3, 4) else ()
    count = len(shape) - len(samples)
    if count > len(IMAGE_AXES):
        return numbered_axes(shape)
    return (*IMAGE_AXES[len(IMAGE_AXES) - count :], *samples)


def numbered_axes(shape: Shape) -> tuple[str, ...]:
    """These are xarray's."""
    return tuple(f"dim_{axis}" for axis in range(len(shape)))


def letter(name: str) -> str:
    """Return what microscopy's formats call an axis, if they know it."""
    return _LETTERS.get(name.lower(), name.lower())


def renamed(metadata: Metadata, names: Sequence[str]) -> Metadata:
    new = dict(zip(metadata.axes or names, names, strict=True))
    return Metadata(
        tuple(names),
        {new[name]: value for name, value in metadata.spacing.items()},
        metadata.attrs,
        {new[name]: value for name, value in metadata.coordinates.items()},
        {new[name]: value for name, value in metadata.origin.items()},
    )


def fitted(
    metadata: Metadata, shape: Shape, find: Callable[[str], Dimension | None], fixed_in: str | None
) -> Metadata:
    """Rename the axes whose names mean something else in a group: "x" becomes "x_1".

    With `fixed_in`, which names that group, the user chose them, and that is an error instead.
    """
    # A label of HDF5 may be any text, and these become the names of arrays.
    wanted = [
        name.replace("/", "_").lstrip(".") or "_" for name in metadata.axes or numbered_axes(shape)
    ]
    metadata = renamed(metadata, wanted)
    names: list[str] = []
    for name, length in zip(wanted, shape, strict=True):
        own = metadata.along([name])
        found = find(name)
        # Whoever names a dimension that has no coordinates means that one.
        is_meant = fixed_in is not None and _is_bare(found, length)
        # guard: dimension-keeps-its-meaning
        if is_meant or _suits(found, length, own):
            names.append(name)
            continue
        if fixed_in is not None:
            raise ValueError(
                f"{fixed_in} has a {name!r} already, which is not the result's axis of length "
                f"{length} with its coordinates. Pass another name for it in axes."
            )
        spare = (f"{name}_{number}" for number in itertools.count(1))
        free = (one for one in spare if one not in wanted and one not in names)
        names.append(next(one for one in free if _suits(find(one), length, own)))
    return renamed(metadata, names)


def _is_bare(found: Dimension | None, length: int) -> bool:
    return found is not None and found.length == length and found.coordinate is None


def _suits(found: Dimension | None, length: int, axis: Metadata) -> bool:
    if found is None or found.length != length:
        return found is None
    if found.coordinate is None:
        would_lose = axis.coordinates or (axis.spacing and not found.keeps_spacing)
        return not (length and would_lose)
    if not axis.coordinates:
        return all(_has_spacing(found.coordinate, axis, name) for name in axis.spacing)
    (own,) = axis.coordinates.values()
    both = [one.without(one.attrs.keys() - MEANING) for one in (found.coordinate, own)]
    is_alike = _same_units(found.coordinate.attrs, own.attrs)
    if not is_alike or not np.array_equal(found.coordinate.values, own.values):
        return False
    # Zarr keeps a scale factor in double precision, whatever it was.
    one, other = map(unpacked_values, both)
    return bool(
        np.array_equal(one, other) or (one.size == other.size and np.allclose(one, other, 1e-6, 0))
    )


def _same_units(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if "units" not in first or "units" not in second:
        return True
    units = {_MIDNIGHT.sub("", str(attrs["units"])) for attrs in (first, second)}
    return len(units) == 1 and same_calendar(first, second)


def _has_spacing(coordinate: Coordinate, axis: Metadata, name: str) -> bool:
    """A spacing that comes without an origin may start anywhere."""
    found = labelled([name], {}, {name: coordinate})
    if name not in found.spacing:
        return len(coordinate.values) < 2
    (step, unit), (own_step, own_unit) = found.spacing[name], axis.spacing[name]
    meant = {length_units.name_of(one) for one in (unit, own_unit) if one}
    shift = found.origin[name] - (axis.origin.get(name) or found.origin[name])
    is_even = math.isclose(step, own_step, rel_tol=1e-6) and abs(shift) < abs(step) / 1000
    return len(meant) <= 1 and is_even
