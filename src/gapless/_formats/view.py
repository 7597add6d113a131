"""`array.view[...]`: a part of a stored array, which reads nothing until it is used."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gapless._core.checks import show
from gapless._core.dtypes import Shape
from gapless._core.sizes import KIB, MIB
from gapless._devices.views import FileSpan
from gapless._formats.axis_names import letter
from gapless._formats.boxes import Box, lengths
from gapless._formats.composite import Composite, Portion, is_plain
from gapless._formats.derived import Derived
from gapless._formats.metadata import Metadata
from gapless._formats.stored import StoredArray, changed
from gapless._formats.unpacked import Unpacked

if TYPE_CHECKING:
    from gapless._codecs.coding import Coding

Index = tuple[int | range, ...]
"""For each axis the positions that are kept, or the one at which it is dropped."""

_SHORT_RUN = 4 * KIB  # a system call costs about as much as copying this
_WORTH_SKIPPING = 64 * KIB
_WINDOW = 16 * MIB  # the most that is read at a time, where steps leave some of it out


@dataclasses.dataclass(frozen=True)
class Viewer:
    array: StoredArray

    def __getitem__(self, index: Any) -> StoredArray:
        return view_of(self.array, _index(index, self.array.shape))


def view_of(array: StoredArray, index: Index) -> StoredArray:
    view: StoredArray
    if isinstance(array, Unpacked):
        view = Unpacked(view_of(array.packed, index), array.packing)
    elif isinstance(array, View):
        supply = iter(index)
        inner = (at if isinstance(at, int) else _taken(at, next(supply)) for at in array.index)
        view = View(array.base, tuple(inner))
    else:
        view = View(array, index)
    view.viewer = Viewer
    view.reopen = array.reopen and functools.partial(_reopen, array.reopen, array.shape, index)
    return view


def _reopen(reopen: Callable[[], StoredArray], shape: Shape, index: Index) -> StoredArray:
    array = reopen()
    if array.shape[1:] != shape[1:] or array.shape[:1] < shape[:1]:
        raise changed(array.location)
    return view_of(array, index)


class View(Derived, Composite):
    def __init__(self, base: StoredArray, index: Index) -> None:
        # By this name `resume` tells one view from another.
        name = f"{base.location.name or ''}[{', '.join(map(_spelled, index))}]"
        shape = tuple(len(taken) for taken in index if isinstance(taken, range))
        super().__init__(base, shape, base.dtype)
        self.location, self.index = base.location._replace(name=name), index
        self.is_plain = is_plain(base)
        self.opens_files = isinstance(base, Composite) and base.opens_files
        self.span = base.span and _strided(base.span, index)
        if base.chunks is not None:
            kept = [pair for pair in zip(base.chunks, index, strict=True) if type(pair[1]) is range]
            self.chunks = tuple(max(1, size // abs(_range(at).step)) for size, at in kept)

    def portions(self, box: Box) -> Iterator[Portion]:
        supply = iter(box)
        wanted = [_range(at) if isinstance(at, int) else at[next(supply)] for at in self.index]
        for window in self._windows(tuple(wanted)):
            into = [
                _place(some, every)
                for some, every, at in zip(window, wanted, self.index, strict=True)
                if isinstance(at, range)
            ]
            steps = _steps(window) if max(_steps(window), default=1) > 1 else ()
            yield Portion(self._base, _bounds(window), tuple(into), steps)

    def _base(self) -> StoredArray:
        return self.base

    def _windows(self, taken: tuple[range, ...]) -> Iterator[tuple[range, ...]]:
        """Cut what steps take into parts whose bounds hold little else, or are small."""
        sides, steps = lengths(_bounds(taken)), _steps(taken)
        layers = [math.prod(sides[axis:]) * self.dtype.itemsize for axis in range(len(sides) + 1)]
        chunks = self.base.chunks or (1,) * len(sides)
        sparse = [
            axis
            for axis, step in enumerate(steps)
            if step >= chunks[axis] and (step - 1) * layers[axis + 1] >= _WORTH_SKIPPING
        ]
        if not sparse and (max(steps, default=1) == 1 or layers[0] <= _WINDOW):
            yield taken
            return
        axis = sparse[0] if sparse else self._axis_to_halve(sides)
        count = 1 if sparse else -(-len(taken[axis]) // 2)
        for first in range(0, len(taken[axis]), count):
            yield from self._windows(
                (*taken[:axis], taken[axis][first : first + count], *taken[axis + 1 :])
            )

    def _axis_to_halve(self, sides: Shape) -> int:
        """A cut through storage chunks would have them decoded twice."""
        chunks = self.base.chunks or (1,) * len(sides)
        spanning = [axis for axis, side in enumerate(sides) if side > chunks[axis]]
        return spanning[0] if spanning else next(a for a, side in enumerate(sides) if side > 1)

    @property
    def codings(self) -> Sequence["Coding"]:
        return self.base.codings

    def describe(self) -> Metadata:
        whole = self.base.metadata
        part, names = whole.indexed(self.index), whole.attrs.get("channel_names")
        for axis, length, at in zip(whole.axes or (), self.base.shape, self.index, strict=False):
            if letter(axis) == "c" and isinstance(names, list) and len(names) == length:
                kept = [names[channel] for channel in _range(at)]
                return dataclasses.replace(part, attrs={**part.attrs, "channel_names": kept})
        return part


def _index(given: Any, shape: Shape) -> Index:
    entries = list(given) if isinstance(given, tuple) else [given]
    dots = [number for number, entry in enumerate(entries) if entry is ...]
    spare = len(shape) - len(entries) + len(dots)
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"The index {show.repr(given)} has too many entries for shape {shape}.")
    first = dots[0] if dots else len(entries)
    entries[first : first + 1] = [slice(None)] * spare
    return tuple(map(_entry, entries, shape))


def _entry(entry: Any, length: int) -> int | range:
    if isinstance(entry, slice):
        return range(length)[entry] or range(0)
    if (
        isinstance(entry, bool)
        or getattr(entry, "shape", ()) != ()
        or not hasattr(entry, "__index__")
    ):
        raise TypeError(
            f"A view takes integers and slices, not {show.repr(entry)}. Index the array itself, "
            "which reads."
        )
    if not -length <= operator.index(entry) < length:
        raise IndexError(f"The index {entry} is out of bounds for an axis of length {length}.")
    return range(length)[operator.index(entry)]


def _taken(positions: range, entry: int | range) -> int | range:
    if isinstance(entry, int):
        return positions[entry]
    return positions[entry.start :: entry.step][: len(entry)] or range(0)


def _range(entry: int | range) -> range:
    return range(entry, entry + 1) if isinstance(entry, int) else entry


def _spelled(entry: int | range) -> str:
    if isinstance(entry, int):
        return str(entry)
    stop = entry.stop if entry.stop >= 0 else ""
    return f"{entry.start}:{stop}" + (f":{entry.step}" if entry.step != 1 else "")


def _bounds(taken: Sequence[range]) -> Box:
    return tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in taken)


def _steps(taken: Sequence[range]) -> Shape:
    return tuple(abs(positions.step) if len(positions) > 1 else 1 for positions in taken)


def _place(some: range, every: range) -> range:
    """Return where some positions go, from the lowest to the highest."""
    first = every.index(some.start)
    return range(first, first + len(some))[:: 1 if some.step > 0 else -1]


def _strided(span: FileSpan, index: Index) -> FileSpan | None:
    """Return a view as the mover can take it, if that needs no system call for each short run."""
    pairs = list(zip(index, span.strides, strict=True))
    offset = span.offset + sum(_range(at).start * stride for at, stride in pairs)
    kept = [(len(at), at.step * stride) for at, stride in pairs if isinstance(at, range)]
    shape, strides = tuple(n for n, _ in kept), tuple(stride for _, stride in kept)
    strided, run = FileSpan(span.file, offset, shape, strides, span.dtype), span.dtype.itemsize
    for stride, length in sorted((stride, n) for n, stride in kept if n > 1):
        run *= length if stride == run else 1
    suits = min(strides, default=0) >= 0 and (run > _SHORT_RUN or run == strided.nbytes)
    return strided if suits and strided.nbytes else None
