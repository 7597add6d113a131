"""Where one of `map`'s results is joined: an array that was given, or one made as results come."""

import abc
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gapless._arrays.geometry import index_along, lengths_along, resized
from gapless._arrays.operands import Index, Operand
from gapless._arrays.segments import Segments
from gapless._core.dtypes import NARROW_FLOATS, Array, DType, Layout, Shape, opaque_name
from gapless._core.sizes import MIB
from gapless._core.spelling import option
from gapless._devices.device import Device
from gapless._devices.results import new_result

_JOINING_STEP = 64 * MIB
_FORECASTS = 4  # results that foretell one joined length, after which it counts as known


class Region(NamedTuple):
    operand: Operand
    at: Index


class Placement(NamedTuple):
    """What one chunk's result asks of an output."""

    layout: Layout
    axes: Shape  # of the result, not negative
    starts: Shape | None  # None: straight after the result before
    totals: Shape | None  # the joined lengths, where they are known
    rest: float  # the input from this chunk on, in lengths of this chunk


class Output(abc.ABC):
    slow = False
    """Whether writing to it should have a thread."""

    def __init__(self) -> None:
        self._joined = 0
        self._first: Layout | None = None
        self._checked: object = None  # the form of the last result

    def place(self, placement: Placement) -> Region:
        """Return where a result goes. Results come in order."""
        layout, axes = placement.layout, placement.axes
        lengths = list(map(layout.shape.__getitem__, axes))
        if (form := (layout, axes, placement.totals)) != self._checked:
            self._check(placement)
            self._checked = form
        starts = placement.starts or (self._joined,)
        region = self._region(placement, starts, lengths)
        self._joined += lengths[0]
        return region

    def _check(self, placement: Placement) -> None:
        """Raise if results of this form cannot be joined here."""
        shape, axes = placement.layout.shape, placement.axes
        first = (self._first or placement.layout).shape
        if len(shape) != len(first) or shape != resized(first, axes, lengths_along(shape, axes)):
            raise ValueError(
                f"A result of shape {shape} cannot be joined to an earlier one of shape "
                f"{first}. Pass the axis along which they differ as {option('out_axis')}."
            )
        self._first = self._first or placement.layout

    @abc.abstractmethod
    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region: ...

    @abc.abstractmethod
    def join(self, device: Device) -> None:
        """Called when all results are written: check that the array is whole, or make it so."""

    @abc.abstractmethod
    def publish(self) -> Any:
        """Called when every output has been joined: return what the caller gets."""

    def close(self) -> None:  # noqa: B027
        """Called last, whether or not the call has failed."""


def spanning(ndim: int, axes: Shape, starts: Shape, lengths: Sequence[int]) -> Index:
    return index_along(ndim, axes, map(slice, starts, map(operator.add, starts, lengths)))


def _casts_safely(source: DType, target: DType) -> bool:
    if source == target or opaque_name(target):
        return source == target or source.name == opaque_name(target)
    if name := opaque_name(source):
        # ml_dtypes gives NumPy types of the same names.
        holds = target.name == name or np.can_cast(np.float32, target, "safe")
        return name.startswith(NARROW_FLOATS) and holds
    return np.can_cast(source, target, "safe")


class ExistingOutput(Output):
    def __init__(self, operand: Operand) -> None:
        super().__init__()
        self.operand = operand
        self.slow = not isinstance(operand.host, np.ndarray)
        self._open_axis: int | None = None  # along which the results' total is not known ahead

    def _check(self, placement: Placement) -> None:
        super()._check(placement)
        out, (shape, dtype), axes = self.operand, placement.layout, placement.axes
        same_rank = len(out.shape) == len(shape)
        totals = placement.totals or [out.shape[axes[0]] if same_rank else -1]
        # guard: out-of-wrong-shape-is-refused
        if not same_rank or resized(shape, axes, totals) != out.shape:
            wanted = str(resized(shape, axes, totals)).replace("-1", "n")
            raise ValueError(
                f"{out.name} has shape {out.shape}, but results of shape {shape} join to {wanted}. "
                f"Pass an out of that shape, or another {option('out_axis')}."
            )
        # guard: unsafe-cast-is-refused
        if not _casts_safely(dtype, out.dtype):
            has, needs = (opaque_name(kind) or kind for kind in (out.dtype, dtype))
            raise TypeError(
                f"{out.name} has dtype {has}, and results of dtype {needs} cannot be cast "
                f"to it safely. Convert them in fn, or pass an out of dtype {needs}."
            )
        self._open_axis = None if placement.totals else axes[0]

    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        out, axes = self.operand, placement.axes
        if starts[0] + lengths[0] > out.shape[axes[0]]:
            raise self._wrong_length(axes[0], f"at least {starts[0] + lengths[0]}")
        return Region(out, spanning(len(out.shape), axes, starts, lengths))

    def join(self, device: Device) -> None:
        axis = self._open_axis
        if axis is not None and self._joined != self.operand.shape[axis]:
            raise self._wrong_length(axis, str(self._joined))

    def publish(self) -> Any:
        return self.operand.array

    def _wrong_length(self, axis: int, joined: str) -> ValueError:
        out = self.operand
        return ValueError(
            f"{out.name} has length {out.shape[axis]} along axis {axis}, but the results join to "
            f"{joined}. Pass an out of the results' shape, or leave out unset."
        )


class Store(Protocol):
    """Makes the arrays of a `NewOutput`."""

    slow: bool

    def room(self) -> float:
        """Return how many more bytes it could take, or infinity if only trying can tell."""

    def require_room(self, nbytes: int, array: Any = None) -> None:
        """Raise if a result of this size cannot fit. `array` holds a part of it already."""

    def create(self, layout: Layout, grain: Shape) -> Any:
        """Return a new array. It will be written in parts of shape `grain`."""

    def shorten(self, array: Any, length: int) -> Any | None:
        """Return the array cut to `length` along its first axis, or None if that needs a copy."""

    def complete(self, array: Any) -> None:
        """Note that `array` is the whole result, before any output of the call is published."""

    def publish(self, array: Any) -> Any:
        """Make `array` the result, and return what the caller gets."""

    def close(self) -> None:
        """Drop all the arrays but the result."""


class MemoryStore:
    slow = False

    def room(self) -> float:
        return math.inf

    def require_room(self, nbytes: int, array: Any = None) -> None:
        pass

    def create(self, layout: Layout, grain: Shape) -> Array:
        return new_result(*layout)

    def shorten(self, array: Array, length: int) -> Array:
        if not array.flags.owndata:
            return array[:length]  # the pages past it are untouched, or the system's to reclaim
        # Only gapless has views of it, and it has done with them.
        array.resize((length, *array.shape[1:]), refcheck=False)
        return array

    def complete(self, array: Array) -> None:
        pass

    def publish(self, array: Array) -> Array:
        return array

    def close(self) -> None:
        pass


class NewOutput(Output):
    """Guesses the joined length from the first result, so that results go straight to their place.

    If the guess is too short, or the dtype changes, it starts a new segment, and joins the
    segments at the end as `np.concatenate` would.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.slow = store.slow
        self.store = store
        self.result: Any = None
        """What the caller gets, once it is published."""
        self._segments: Segments | None = None
        self._whole: Operand | None = None
        self._forecasts: list[int] = []

    def go_on(self, array: Any) -> None:
        """Write into an array of the store that has the joined shape already."""
        self._whole = Operand(array, "out")
        self.store.require_room(array.nbytes, array)

    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        if placement.starts is not None:
            return self._region_at(placement, starts, lengths)
        segments = self._segments = self._segments or Segments(placement.axes[0])
        guessed = starts[0] + math.ceil(lengths[0] * placement.rest - 1e-6)
        total = placement.totals[0] if placement.totals else guessed
        if self._has_become_sure(placement, total):
            started = segments.all[0].operand.array if segments.all else None
            self.store.require_room(_joined(placement, (total,)).nbytes, started)
        make = functools.partial(self._segment, placement, total - starts[0])
        return Region(*segments.append(placement.layout.dtype, lengths[0], make))

    def _has_become_sure(self, placement: Placement, total: int) -> bool:
        """Tell whether this is the result with which the joined length stops being a guess."""
        forecasts = self._forecasts
        if len(forecasts) == _FORECASTS:
            return False
        if placement.totals or placement.rest <= 1:
            forecasts[:] = [total] * _FORECASTS
        else:
            forecasts.append(total)
        # guard: guess-is-no-reason-to-refuse
        return forecasts == [total] * _FORECASTS

    def _region_at(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        shape, dtype = placement.layout
        assert placement.totals is not None
        joined = _joined(placement, placement.totals)
        if self._whole is None:
            self.store.require_room(joined.nbytes)
            self._whole = Operand(self.store.create(joined, shape), "out")
        operand = self._whole
        if joined.shape != operand.shape:
            raise ValueError(
                f"A result of shape {shape} does not fit the interrupted run's output, of shape "
                f"{operand.shape}. Pass that run's fn, or another out."
            )
        if not np.can_cast(dtype, operand.dtype, "safe"):
            raise TypeError(
                f"A result of dtype {dtype} follows results of dtype {operand.dtype}. "
                "Make fn return one dtype."
            )
        return Region(operand, spanning(len(shape), placement.axes, starts, lengths))

    def _segment(self, placement: Placement, rest: int, least: int) -> Operand:
        def create(length: int) -> Operand:
            return Operand(self.store.create(_joined(placement, (length,)), shape), "out")

        shape = placement.layout.shape
        if placement.totals:
            return create(rest)
        # A file system may refuse a file that is far larger than itself, however sparse.
        fitting = self.store.room() / max(1, _joined(placement, (1,)).nbytes)
        needed, guess = shape[placement.axes[0]], int(min(max(least, rest), fitting))
        try:
            return create(max(needed, guess))
        except MemoryError:
            if guess <= needed:
                raise
            return create(needed)

    def join(self, device: Device) -> None:
        if self.result is not None:
            return
        if self._segments is not None:
            array = self._only_segment(self._segments)
            if array is None:
                array = self._concatenate(self._segments, device)
            self._segments, self._whole = None, Operand(array, "out")
        assert self._whole is not None
        self.store.complete(self._whole.array)

    def _only_segment(self, segments: Segments) -> Any | None:
        first, *others = segments.all
        if not others and first.filled == first.operand.shape[segments.axis]:
            return first.operand.array
        if not others and segments.axis == 0:
            return self.store.shorten(first.operand.array, first.filled)
        return None

    def _concatenate(self, segments: Segments, device: Device) -> Any:
        assert self._first is not None
        layout = Layout(resized(self._first.shape, [segments.axis], [self._joined]), segments.dtype)
        step = max(1, min(self._joined, _JOINING_STEP * self._joined // max(1, layout.nbytes)))
        self.store.require_room(layout.nbytes)
        whole = self.store.create(layout, resized(layout.shape, [segments.axis], [step]))
        segments.copy_to(Operand(whole, "out"), step, device)
        return whole

    def publish(self) -> Any:
        if self.result is None:
            assert self._whole is not None
            self.result = self.store.publish(self._whole.array)
        return self.result

    def close(self) -> None:
        self._segments = self._whole = None
        self.store.close()


def _joined(placement: Placement, lengths: Shape) -> Layout:
    shape, dtype = placement.layout
    return Layout(resized(shape, placement.axes, lengths), dtype)
