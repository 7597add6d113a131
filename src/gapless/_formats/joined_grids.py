"""Whether netCDF files, or xarray's Zarr stores, hold one variable on one grid, in order."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array
from gapless._formats.joined_labels import counted_as
from gapless._formats.joined_units import AS_THEY_ARE
from gapless._formats.labels import unpacked_values
from gapless._formats.locations import Location
from gapless._formats.metadata import Coordinate
from gapless._formats.stored import StoredArray

_shared: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


class Grid(NamedTuple):
    """What one file says of its values and their places."""

    location: Location
    axes: tuple[str, ...]
    labels: Sequence[Coordinate | None]  # for each axis

    @classmethod
    def of(cls, array: StoredArray) -> "Grid":
        metadata = array.metadata
        axes = metadata.axes or ()
        labels = [one and _kept_once(one) for one in map(metadata.coordinates.get, axes)]
        return cls(array.location, axes, labels)


def _kept_once(label: Coordinate) -> Coordinate:
    """Thousands of files may have the same long coordinate."""
    values = np.asarray(label.values)
    return label._replace(values=_shared.setdefault((values.dtype, values.tobytes()), values))


def require_one_grid(grids: Sequence[Grid], is_stacked: bool, is_listed: bool) -> None:
    """Whoever lists the files may mean them to differ, but not to be one grid in two orders."""
    for grid in grids[1:]:
        fault = next(_disorders(grid, grids[0], is_stacked), None)
        way_on = f"Write it anew in the same order. {AS_THEY_ARE}"
        if fault is None and not is_listed:
            fault = next(_differences(grid, grids[0], is_stacked), None)
            way_on = "Pass a narrower pattern, or a list of the paths to join them as they are."
        # guard: members-that-do-not-line-up-are-refused
        if fault is not None:
            raise ValueError(
                f"{grid.location} has {fault}, unlike {grids[0].location.path.name}, so their "
                f"values may not line up. {way_on}"
            )


def _disorders(own: Grid, first: Grid, is_stacked: bool) -> Iterator[str]:
    if own.axes != first.axes and set(own.axes) == set(first.axes):
        yield f"the axes {own.axes}"
    for axis, values, expected in _unlike(own, first, is_stacked):
        name = own.axes[axis]
        if _direction(values) * _direction(expected) < 0:
            yield f"{name!r} running the other way"
        if is_reordered(name, values, expected):
            yield f"{name!r} in another order"


def is_reordered(name: str, values: Array, expected: Array) -> bool:
    """Tell whether two coordinates of this name have the same places, but not in one order."""
    if name.casefold().startswith("lon") and _are_numbers(values, expected):
        values, expected = values % 360.0, expected % 360.0
    return not _are_close(values, expected) and _are_close(np.sort(values), np.sort(expected))


def comparable(label: Coordinate, wanted: Coordinate) -> tuple[Array, Array]:
    """Return the values of both, with times counted from one date."""
    return unpacked_values(counted_as(wanted, label) or label), unpacked_values(wanted)


def _differences(own: Grid, first: Grid, is_stacked: bool) -> Iterator[str]:
    if own.location.name != first.location.name:
        yield f"the variable {own.location.name!r}"
    for axis, values, expected in _unlike(own, first, is_stacked):
        # Files are stacked because each has its own times, its own frames or its own one level.
        counts_on = axis == -len(first.axes) and _direction(np.append(expected, values)) != 0
        if not (is_stacked and (counts_on or len(expected) == 1 or _is_time(first, axis))):
            yield f"other coordinates along {own.axes[axis]!r}"


def _unlike(own: Grid, first: Grid, is_stacked: bool) -> Iterator[tuple[int, Array, Array]]:
    """Yield each axis that is not joined and whose coordinates differ, with those of both."""
    # From the last axis, since a file of one step may lack the first.
    for axis in range(-min(len(own.axes), len(first.axes) - (not is_stacked)), 0):
        if (label := own.labels[axis]) and (wanted := first.labels[axis]):
            values, expected = comparable(label, wanted)
            if not _are_close(values, expected):
                yield axis, values, expected


def _direction(values: Array) -> int:
    a, b = values[:-1], values[1:]
    return int(all(b > a)) - int(all(b < a)) if _are_numbers(values) else 0


def _are_numbers(*arrays: Array) -> bool:
    return all(array.dtype.kind in "iuf" for array in arrays)


def _is_time(grid: Grid, axis: int) -> bool:
    label = grid.labels[axis]
    is_called_so = grid.axes[axis].casefold() in ("t", "time", "year", "month", "day")
    return label is not None and (is_called_so or " since " in str(label.attrs.get("units")))


def _are_close(values: Array, expected: Array) -> bool:
    """Programs round a grid differently, but by far less than its step."""
    if values.shape != expected.shape or not _are_numbers(values, expected):
        return bool(np.array_equal(values, expected))
    known = expected[np.isfinite(expected)].astype(float)
    step = np.abs(np.diff(known)).min() if len(known) > 1 else np.inf
    rounding = 4 * float(np.finfo("f4").eps) * np.abs(known).max(initial=0)
    slack = rounding if np.isinf(step) else np.clip(rounding, step / 100, step / 4)
    return bool(np.allclose(values, expected, 0, slack, equal_nan=True))


def require_order(grids: Sequence[Grid], is_stacked: bool) -> None:
    """Raise unless the coordinate along which the files follow one another runs one way."""
    first = grids[0]
    times = (axis for axis in range(len(first.axes)) if _is_time(first, axis))
    axis = next(times, None) if is_stacked else 0
    if axis is None or not first.axes or (wanted := first.labels[axis]) is None:
        return
    points: list[tuple[Any, Location]] = []
    starts = set()
    for grid in grids:
        label = grid.labels[axis] if len(grid.axes) == len(first.axes) else None
        if label is None or (label := counted_as(wanted, label)) is None:
            continue
        values = unpacked_values(label)
        if not _are_numbers(values) or _turn(values.tolist()) is not None:
            return  # they are names, such as the numbers of stations
        starts.update(values[:1].tolist())
        # Stacked forecasts overlap.
        points += [(one, grid.location) for one in (*values[:1], *values[-1:][is_stacked:])]
    # A coordinate that starts again in each file says nothing of their order.
    turn = _turn([value for value, _ in points]) if len(starts) > 1 else None
    # guard: members-out-of-order-are-refused
    if turn is not None:
        one, other = (location.path.name for _, location in points[max(0, turn - 1) : turn + 1])
        raise ValueError(
            f"In the order of their names, the files' {first.axes[axis]!r} turns back, at "
            f"{one if one == other else f'{one} and {other}'}. Pass a list of the paths in the "
            "order that you want, or a narrower pattern."
        )


def _turn(values: Sequence[Any]) -> int | None:
    """Return the first place at which values that rose fall, or values that fell rise."""
    pairs = enumerate(itertools.pairwise(values), 1)
    moves = [(place, b > a) for place, (a, b) in pairs if a != b]
    return next((place for place, rises in moves if rises != moves[0][1]), None)
