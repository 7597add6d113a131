"""Where chunks, halos and tiles lie. Pure arithmetic, in constant time and memory for any size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gapless._core.dtypes import Array

BOUNDARIES = (None, "constant", "edge", "reflect", "symmetric", "wrap")


class Extent(NamedTuple):
    """One chunk along one axis: `low` halo, the core from `start` to `stop`, `pad`, `high` halo."""

    start: int
    stop: int
    low: int
    high: int
    pad: int

    @property
    def first(self) -> int:
        """The position of the first element in the input. It is negative in a boundary."""
        return self.start - self.low

    @property
    def length(self) -> int:
        return self.low + self.stop - self.start + self.pad + self.high


class Trim(NamedTuple):
    """The length that a result must have along an axis, and the part of it that is kept."""

    length: int
    kept: slice

    def fits(self, arrays: Sequence[Any], axes: Sequence[int]) -> bool:
        """Tell whether each has a row for each position along its axis. Totals have no `axes`."""
        pairs = zip(arrays, axes, strict=True)
        return bool(axes) and all(array.shape[axis] == self.length for array, axis in pairs)


@dataclass(frozen=True)
class Cut:
    """How one axis is cut. `step`, `low` and `high` are multiples of the scale's denominator."""

    axis: int  # as the user gave it, so it may be negative
    length: int
    step: int
    low: int = 0
    high: int = 0
    scale: Fraction = Fraction(1)
    boundary: str | None = None
    padded: bool = False
    unit: int = 1  # `fn` can take a cut at any multiple of this
    auto: bool = False  # whether gapless chose the step

    @property
    def bounded(self) -> bool:
        """Whether there is a halo at the array's ends too."""
        return self.boundary is not None

    @property
    def count(self) -> int:
        # guard: empty-input-makes-one-chunk
        return max(1, -(-self.length // self.step))

    def extent(self, number: int) -> Extent:
        return self.extent_from(number * self.step) if self.length else Extent(0, 0, 0, 0, 0)

    def extent_from(self, start: int) -> Extent:
        stop = min(start + self.step, self.length)
        pad = start + self.step - stop if self.padded else 0
        if self.bounded:
            return Extent(start, stop, self.low, self.high, pad)
        return Extent(start, stop, min(self.low, start), min(self.high, self.length - stop), pad)

    def scaled(self, length: int) -> int:
        return -(-length * self.scale.numerator // self.scale.denominator)

    def trim(self, extent: Extent, crop: bool) -> Trim:
        """Without `crop`, `fn` has consumed the halo, and only padding is left to cut."""
        core = extent.stop - extent.start
        given, skip = (extent.length, self.scaled(extent.low)) if crop else (core + extent.pad, 0)
        return Trim(self.scaled(given), slice(skip, skip + self.scaled(core)))


class Chunk:
    """One chunk or tile: an extent for each cut."""

    __slots__ = ("extents", "plan")

    def __init__(self, plan: "Plan", extents: tuple[Extent, ...]) -> None:
        self.plan, self.extents = plan, extents

    @property
    def start(self) -> int | tuple[int, ...]:
        return tuple(e.start for e in self.extents) if self.plan.tiled else self.extents[0].start

    @property
    def stop(self) -> int | tuple[int, ...]:
        return tuple(e.stop for e in self.extents) if self.plan.tiled else self.extents[0].stop

    @property
    def size(self) -> int:
        """The number of positions in the core, over all the cut axes."""
        return math.prod([e.stop - e.start for e in self.extents])

    def trim(self, number: int) -> Trim:
        """Return that of its result along the cut of this `number`."""
        return self.plan.cuts[number].trim(self.extents[number], self.plan.crop)

    @property
    def scaled_sides(self) -> list[int]:
        """The lengths of its cropped result."""
        pairs = zip(self.plan.cuts, self.extents, strict=True)
        return [cut.scaled(extent.stop - extent.start) for cut, extent in pairs]

    @property
    def core(self) -> tuple[Any, ...]:
        parts = [slice(e.low, e.low + e.stop - e.start) for e in self.extents]
        axes, ndim = self.plan.axes, self.plan.ndim
        if ndim is None and max(axes) < 0:
            return (..., *index_along(-min(axes), axes, parts))
        reach = max(axis % (ndim or max(axes) + 1) for axis in axes) + 1
        return index_along(ndim or reach, axes, parts)[:reach]


@dataclass(frozen=True)
class Plan:
    """All the chunks of a call, in C order of the cuts."""

    cuts: tuple[Cut, ...]
    tiled: bool = False
    crop: bool = True
    scaled: bool = False  # whether the user gave a scale, which results are then held to
    ndim: int | None = None  # of the inputs, if they agree

    # Every chunk asks for these.
    axes: tuple[int, ...] = field(init=False, repr=False)
    has_halo: bool = field(init=False, repr=False)
    trims: bool = field(init=False, repr=False)
    """Whether results are cut down, which needs their length to be known."""

    def __post_init__(self) -> None:
        has_halo = any(cut.low or cut.high for cut in self.cuts)
        trims = (self.crop and has_halo) or any(cut.padded for cut in self.cuts)
        vars(self).update(axes=tuple(cut.axis for cut in self.cuts), has_halo=has_halo, trims=trims)

    @property
    def order(self) -> list[int]:
        """The numbers of the cuts, from that along which the chunks move most slowly."""
        return list(range(len(self.cuts)))

    @property
    def count(self) -> int:
        return math.prod(cut.count for cut in self.cuts)

    @property
    def size(self) -> int:
        return math.prod(cut.length for cut in self.cuts)

    @property
    def sides(self) -> list[int]:
        """The lengths of the first chunk's core."""
        return [min(cut.step, cut.length) for cut in self.cuts]

    @property
    def boundary(self) -> str | list[str | None] | None:
        """One mode, if all the cuts have it."""
        modes = [cut.boundary for cut in self.cuts]
        return modes[0] if len(set(modes)) == 1 else modes

    @property
    def looks_around(self) -> bool:
        """Whether a chunk reads elements outside its own core: in a halo, or to fill padding."""
        repeats = any(cut.boundary not in (None, "constant") for cut in self.cuts)
        return self.has_halo or (self.trims and repeats)

    def size_before(self, index: int) -> int:
        """Return the number of positions in the chunks before this one."""
        if index >= self.count:
            return self.size
        total, slab = 0, 1
        for number, extent in enumerate(self.chunk(index).extents):
            total += slab * extent.start * math.prod(c.length for c in self.cuts[number + 1 :])
            slab *= extent.stop - extent.start
        return total

    def chunk(self, index: int) -> Chunk:
        extents = []
        for cut in reversed(self.cuts):
            index, number = divmod(index, cut.count)
            extents.append(cut.extent(number))
        return Chunk(self, tuple(reversed(extents)))

    def chunks(self, run: range, in_place: bool = False) -> Iterator[Chunk]:
        return map(self.chunk, run)


def index_along(ndim: int, axes: Any, parts: Any) -> tuple[slice, ...]:
    """Return the index that takes `parts` along `axes`, and all of every other axis."""
    index = [slice(None)] * ndim
    for axis, part in zip(axes, parts, strict=True):
        index[axis] = part
    return tuple(index)


def lengths_along(shape: Any, axes: Any) -> list[int | None]:
    """Return the length of each of `axes`, and None for one that the shape lacks."""
    return [shape[axis] if -len(shape) <= axis < len(shape) else None for axis in axes]


def resized(shape: Any, axes: Any, lengths: Any) -> tuple[int, ...]:
    result = list(shape)
    for axis, length in zip(axes, lengths, strict=True):
        result[axis] = length
    return tuple(result)


def fold(start: int, stop: int, length: int, boundary: str) -> Array:
    """Return the element that `np.pad` puts at each position from `start` to `stop`."""
    positions = np.arange(start, stop)
    if boundary == "wrap":
        return positions % length
    if boundary == "edge" or length == 1:
        return positions.clip(0, length - 1)
    repeats_edge = boundary == "symmetric"
    period = 2 * length - (0 if repeats_edge else 2)
    # guard: halo-may-be-longer-than-array
    phase = positions % period
    return np.where(phase < length, phase, period - repeats_edge - phase)
