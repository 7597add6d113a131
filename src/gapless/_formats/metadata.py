"""What an array's numbers mean: the names of its axes, where its samples lie, its attributes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array
from gapless._formats.masking import LIMITS

Spacing = tuple[float, str | None]
"""The distance from one sample to the next, and its unit."""
RANGES = (*LIMITS, "actual_range")
"""The attributes of a coordinate that are false of values beyond its ends."""
_NAMING_OTHERS = ("bounds", "climatology", "coordinates", "formula_terms", "ancillary_variables")


class Coordinate(NamedTuple):
    """The position of each sample along one axis, with attributes such as `units`."""

    values: Array
    attrs: Mapping[str, Any]

    def without(self, keys: Collection[str]) -> "Coordinate":
        return Coordinate(self.values, {k: v for k, v in self.attrs.items() if k not in keys})

    def alone(self) -> "Coordinate":
        """Return it as a result has it: no value is missing, and no other variable comes along."""
        return self.without(("_FillValue", *_NAMING_OTHERS))


@dataclass(frozen=True, eq=False)
class Metadata:
    """`spacing`, `origin` and `coordinates` go by the names in `axes`, and may lack some."""

    axes: tuple[str, ...] | None = None
    spacing: Mapping[str, Spacing] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    origin: Mapping[str, float] = field(default_factory=dict)
    """The position of the first sample, in the unit of the spacing. It is 0 where absent."""
    angles: Mapping[frozenset[str], float] = field(default_factory=dict)
    """The degrees between the two axes of each pair that is not at right angles."""

    def indexed(self, index: Sequence[int | range]) -> "Metadata":
        """Describe a view. Each axis has the positions that it keeps, or an int that drops it."""
        if self.axes is None:
            return self
        kept = [(n, at) for n, at in zip(self.axes, index, strict=True) if isinstance(at, range)]
        # One name cannot describe two axes that are cut differently, as those of a matrix may be.
        clear = {name: at for name, at in kept if all(at == to for n, to in kept if n == name)}
        result = replace(self.along(list(clear)), axes=tuple(name for name, _ in kept))
        for name, taken in clear.items():
            result = result._moved(name, taken.start, taken.step)
            if taken.step < 0:
                turned = {pair: 180 - one for pair, one in result.angles.items() if name in pair}
                result = replace(result, angles={**result.angles, **turned})
            if name in self.coordinates:
                old = self.coordinates[name]
                is_whole = len(taken) == len(old.values)
                stale = () if is_whole else ("actual_range",)
                result = result._with_values(name, old.values[taken], stale)
        return result

    def scaled(self, name: str, scale: Fraction) -> "Metadata":
        """Describe an axis with `scale` samples for each of these, which cover the same extent."""
        if scale == 1:
            return self
        step = float(1 / scale)
        first = (step - 1) / 2  # the middle of the first new sample, counted in old ones
        result = self._moved(name, first, step)
        if name not in self.coordinates:
            return result
        old = self.coordinates[name]
        count = -(-len(old.values) * scale.numerator // scale.denominator)
        values = _resampled(name, old, first + step * np.arange(count))
        if values is None:
            return replace(result, coordinates=_without(result.coordinates, name))
        return result._with_values(name, values, RANGES)

    def along(self, axes: Sequence[str]) -> "Metadata":
        """Describe an array with these axes, in this order. A new name has only its name."""
        spacing, coordinates, origin = (
            {name: known[name] for name in axes if name in known}
            for known in (self.spacing, self.coordinates, self.origin)
        )
        angles = {pair: angle for pair, angle in self.angles.items() if pair <= set(axes)}
        return Metadata(tuple(axes), spacing, self.attrs, coordinates, origin, angles)  # type: ignore[arg-type]

    def unplaced(self, names: Collection[str]) -> "Metadata":
        """Leave these axes nothing but their names."""
        others = [name for name in self.axes or () if name not in names]
        return replace(self.along(others), axes=self.axes)

    def _moved(self, name: str, first: float, step: float) -> "Metadata":
        if name not in self.spacing:
            return self
        distance, unit = self.spacing[name]
        start = self.origin.get(name, 0.0) + first * distance
        origin = {**self.origin, name: start} if start else _without(self.origin, name)
        return replace(self, spacing={**self.spacing, name: (distance * step, unit)}, origin=origin)

    def _with_values(self, name: str, values: Array, stale: Collection[str]) -> "Metadata":
        coordinate = Coordinate(values, self.coordinates[name].attrs).without(stale)
        return replace(self, coordinates={**self.coordinates, name: coordinate})


def _without(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}


def _resampled(name: str, old: Coordinate, positions: Array) -> Array | None:
    """Return None where nothing is known to lie between two values, as when they turn back."""
    if old.values.dtype.kind not in "iuf" or len(old.values) < 2:
        return None
    values = old.values.astype(float)
    if not _turns(values):
        return _interpolated(values, positions)
    is_east = str(old.attrs.get("units")).lower().startswith(("degrees_e", "degree_e"))
    is_longitude = is_east or name.casefold() in ("lon", "longitude")
    unwrapped = np.unwrap(values, period=360)
    if not is_longitude or old.attrs.keys() & {"scale_factor", "add_offset"} or _turns(unwrapped):
        return None
    west = -180 if values.min() < 0 else 0
    wrapped: Array = (_interpolated(unwrapped, positions) - west) % 360 + west
    return wrapped


def _turns(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).any() and (steps < 0).any())


def _interpolated(values: Array, positions: Array) -> Array:
    """Unlike `np.interp`, this goes on in a straight line beyond the ends."""
    below = np.floor(positions).astype(int).clip(0, len(values) - 2)
    low, high = values[below], values[below + 1]
    result: Array = low + (high - low) * (positions - below)
    return result
