"""The names and coordinates of several files as one array."""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from gapless._core.extras import installed
from gapless._formats.calendars import calendar_of, same_calendar
from gapless._formats.labels import labelled
from gapless._formats.metadata import RANGES, Coordinate, Metadata, Spacing

_QUANTITY = ("units", "standard_name", "long_name", "channel_names")


def stacked(metadata: Metadata) -> Metadata:
    """Images are stacked in depth, and volumes in time."""
    axes = metadata.axes or ()
    names = ["z", "t"] if {"y", "x"} <= set(axes) <= set("zcyxs") else []
    numbered = ("file" + "_" * count for count in itertools.count())
    new = next(name for name in itertools.chain(names, numbered) if name not in axes)
    return metadata.along((new, *axes))


def common(first: Metadata, every: Iterable[Metadata], is_stacked: bool) -> Metadata:
    """An axis keeps the coordinates or spacing that all files have. A joined one's are joined."""
    axes = first.axes or ()
    joined = None if is_stacked or axes[0] not in first.coordinates else axes[0]
    lost, labels, attrs = set(), [], dict(first.attrs)
    for one in every:
        for key in _QUANTITY:
            if str(one.attrs.get(key)) != str(attrs.get(key)):
                attrs.pop(key, None)
        labels.append(one.coordinates.get(axes[0]))
        pairs = ((name, own, one.coordinates.get(name)) for name, own in first.coordinates.items())
        # guard: coordinates-that-differ-are-dropped
        lost |= {name for name, own, other in pairs if name == joined or not _agree(own, other)}
        bare = first.spacing.keys() - first.coordinates.keys()
        lost |= {name for name in bare if not _alike(first.spacing[name], one.spacing.get(name))}
        lost.update(*(pair for pair, _ in first.angles.items() ^ one.angles.items()))
    kept = dataclasses.replace(first.unplaced(lost), attrs=attrs)
    if joined is None or (label := _concatenated(labels)) is None:
        return kept
    own = labelled([joined], {}, {joined: label})
    return dataclasses.replace(
        kept,
        spacing={**own.spacing, **kept.spacing},
        coordinates={**own.coordinates, **kept.coordinates},
        origin={**own.origin, **kept.origin},
    )


def _alike(first: Spacing, other: Spacing | None) -> bool:
    """Formats keep a spacing in single precision, or as a fraction."""
    if other is None or first[1] != other[1]:
        return False
    return math.isclose(first[0], other[0], rel_tol=1e-5)


def _agree(first: Coordinate, other: Coordinate | None) -> bool:
    """One file may have in single precision what another has in double."""
    other = other and counted_as(first, other)
    if other is None or other.values.shape != first.values.shape:
        return False
    pair = first.values, other.values
    if all(values.dtype.kind == "f" for values in pair):
        rounding = 4 * max(float(np.finfo(values.dtype).eps) for values in pair)
        return bool(np.allclose(*pair, 0, rounding * np.abs(pair[0]).max(initial=0)))
    return bool(np.array_equal(*pair))


def _concatenated(labels: Sequence[Coordinate | None]) -> Coordinate | None:
    first = labels[0]
    counted = [first and label and counted_as(first, label) for label in labels]
    found = [label for label in counted if label is not None]
    if len(found) < len(labels):
        return None
    attrs = found[0].without(RANGES).attrs
    return Coordinate(np.concatenate([label.values for label in found]), attrs)


def counted_as(first: Coordinate, label: Coordinate) -> Coordinate | None:
    """Return a label in the first's units, if it can be. Each file may count from its own date."""
    (units, *packing), (own_units, *own) = map(_meaning, (first, label))
    if own != packing or not same_calendar(first.attrs, label.attrs):
        return None
    if own_units == units:
        return label
    if packing != ["None", "None"] or not installed("cftime"):  # it comes with netCDF4
        return None
    cftime, calendar = importlib.import_module("cftime"), calendar_of(first.attrs)
    try:
        dates = cftime.num2date(label.values, own_units, calendar)
        values = cftime.date2num(dates, units, calendar)
    except (ValueError, TypeError, OverflowError):  # they are no times
        return None
    return None if np.ma.is_masked(dates) else Coordinate(np.asarray(values), first.attrs)


def _meaning(label: Coordinate) -> list[str]:
    return [str(label.attrs.get(key)) for key in ("units", "scale_factor", "add_offset")]
