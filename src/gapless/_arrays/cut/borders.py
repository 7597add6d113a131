"""Keeps the rows on both sides of each real cut, with their results, as the chunks go by."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gapless._arrays.cut.trials import Result, Sample, Trials, take
from gapless._arrays.cut.windows import Span, Window
from gapless._arrays.geometry import Chunk, Extent, Plan
from gapless._core import nests
from gapless._core.sizes import KIB

# On each side of a cut: so many bytes, within these numbers of rows where the chunk has room.
_SIDE, _ROWS = 16 * KIB, (16, 1024)
# A border is at most this share of a chunk, unless it is too small to take any time.
_SHARE, _SLIGHT = 64, 256 * KIB
_PERIODS = (960, 240, 48, 12, 4, 2)  # the most of these that a side has room for stay whole in it

Reader = Callable[[Chunk], Any]


class Border(NamedTuple):
    """A few rows across a real cut, as a chunk of their own."""

    item: int
    """The chunk behind the cut."""
    chunk: Chunk
    inputs: list[Any]
    results: list[Any] | None = None
    """What the real calls made of its core, if they gave a result for each position."""

    def sample(self, result: Result) -> Sample:
        return Sample(self.item, self.chunk, self.inputs, result)

    def kind(self) -> object:
        """Return what those that are joined must share."""
        return self.results is None, [tuple(block.shape) for block in self.inputs]


class _Tail(NamedTuple):
    item: int
    inputs: list[Any]
    results: list[Any] | None


class Borders:
    """Along the plan's cut of this `number`. Each has `width` rows on a side, and the halos."""

    def __init__(self, trials: Trials, plan: Plan, number: int, width: int) -> None:
        self.plan, self.number, self.width = plan, number, width
        self._trials, self.cut = trials, plan.cuts[number]
        self.waiting: list[Border] = []
        self.axes: list[int] | None = None
        """Along which each leaf of a result is joined, once that is known, and only for `map`."""
        self._tail: _Tail | None = None
        self._read: list[tuple[int, Chunk, Any]] = []

    @property
    def most(self) -> int:
        """How many of them are as long as half a chunk."""
        return max(1, self.cut.step // 2 // (self.cut.low + 2 * self.width + self.cut.high))

    def across(self, index: int) -> Chunk | None:
        """Return the rows around the cut in front of a chunk, if it has one."""
        cut, extents = self.cut, list(self.plan.chunk(index).extents)
        own = extents[self.number]
        if not own.start:
            return None
        stop = min(own.start + self.width, own.stop)
        high = min(cut.high, own.stop + own.high - stop)
        extents[self.number] = Extent(own.start - self.width, stop, cut.low, high, 0)
        return Chunk(self.plan, tuple(extents))

    def read(self, indexes: range, reader: Reader) -> None:
        """Read the borders in front of these chunks, where another run has had a side of them."""
        found = ((index, self.across(index)) for index in indexes)
        self._read = [(index, chunk, reader(chunk)) for index, chunk in found if chunk]

    def leading_to(self, border: Border) -> Iterator[Chunk]:
        """Yield the chunk in front of a border, and the same moved on by quarters of its length."""
        cut, extents = self.cut, list(border.chunk.extents)
        first = extents[self.number].start + self.width - cut.step
        for quarter in range(4):
            start = first + cut.step * quarter // 4 // cut.unit * cut.unit
            stop = min(start + cut.step, cut.length)
            low, high = min(cut.low, start), min(cut.high, cut.length - stop)
            halos = (cut.low, cut.high) if cut.bounded else (low, high)
            extents[self.number] = Extent(start, stop, *halos, 0)
            yield Chunk(self.plan, tuple(extents))

    @property
    def places(self) -> list[int]:
        """Where to put a border in a chunk. Each period of the step divides one of them."""
        return Span(self.cut, self.cut.extent(0), self.plan.crop).places()

    def note_inputs(self, index: int, chunk: Chunk, arrays: Any) -> Callable[[Any], None]:
        """Copy the ends of a chunk that `fn` is about to get. Return what takes its result."""
        cut, trials, extent = self.cut, self._trials, chunk.extents[self.number]
        read, self._read = self._read, []
        self.waiting += [Border(i, at, trials.keep(trials.link.put(x)).leaves) for i, at, x in read]
        blocks = list(map(trials.block, nests.leaves(arrays)))
        tail, axes = self._tail, [cut.axis] * len(blocks)
        window = self.across(index) if tail and tail.item == index - 1 else None
        core = extent.stop - extent.start
        if tail and window:
            head = slice(extent.low, extent.low + self.width + cut.high)
            inputs = self._behind(tail.inputs, blocks, axes, head)
        end = slice(max(0, extent.low + core - self.width - cut.low), extent.low + core)
        self._tail = mine = _Tail(index, self._copies(blocks, axes, end), None)

        def note_result(result: Any) -> None:
            trim, rows = cut.trim(extent, self.plan.crop), cut.scaled(self.width)
            found = self._aligned(result, trim.length)
            if found is not None:
                end = slice(max(0, trim.kept.stop - rows), trim.kept.stop)
                self._tail = mine._replace(results=self._copies(found, self.axes, end))
            if tail and window:
                head = slice(trim.kept.start, min(trim.kept.start + rows, trim.kept.stop))
                known = None
                if found and tail.results:
                    known = self._behind(tail.results, found, self.axes, head)
                self.waiting.append(Border(index, window, inputs, known))

        return note_result

    def last_rows(self) -> list[Any]:
        """Return a chunk that ends as the last real one did."""
        assert self._tail is not None
        trials, cut = self._trials, self.cut
        length = cut.low + cut.step + cut.high
        return [trials.stretched(x, cut.axis, length) for x in self._tail.inputs]

    def in_a_chunk(self, border: Border, place: int, repeats: bool) -> Border:
        """Return a chunk of the usual shape with the cut at `place`.

        It is filled up with `repeats` of each side, or else with those of the outermost rows.
        """
        cut, trials, extents = self.cut, self._trials, list(border.chunk.extents)
        start, seam = extents[self.number].start + self.width - place, cut.low + self.width
        extents[self.number] = Extent(start, start + cut.step, cut.low, cut.high, 0)

        def widened(block: Any) -> Any:
            axis, lengths = cut.axis, (cut.low + place, cut.step - place + cut.high)
            if not repeats:
                front, back = lengths[0] - seam, lengths[1] - (block.shape[axis] - seam)
                rows = slice(max(0, -front), None)
                return trials.window(block, axis, Window(rows, rows, rows, max(0, front), back))
            sides = take(block, axis, slice(seam)), take(block, axis, slice(seam, None))
            return trials.join(axis, *map(trials.stretched, sides, (axis, axis), lengths))

        inputs = list(map(widened, border.inputs))
        return Border(border.item, Chunk(self.plan, tuple(extents)), inputs)

    def _aligned(self, result: Any, length: int) -> list[Any] | None:
        if self.axes is None:
            return None
        blocks = list(map(self._trials.block, nests.leaves(result)))
        pairs = zip(blocks, self.axes, strict=True)
        return blocks if all(block.shape[axis] == length for block, axis in pairs) else None

    def _copies(self, blocks: list[Any], axes: Any, rows: slice) -> list[Any]:
        pairs = zip(blocks, axes, strict=True)
        return self._trials.keep([take(block, axis, rows) for block, axis in pairs]).leaves

    def _behind(self, tails: list[Any], blocks: list[Any], axes: Any, rows: slice) -> list[Any]:
        triples = zip(tails, blocks, axes, strict=True)
        return [self._trials.join(axis, a, take(b, axis, rows)) for a, b, axis in triples]


def width_for(plan: Plan, number: int, chunk_bytes: int) -> int | None:
    """Return the rows on each side of a border, or None if `fn` would take too long on them."""
    cut = plan.cuts[number]
    halos = cut.low + cut.high
    row = max(1, chunk_bytes // (cut.step + halos))
    wanted = max(_SIDE // row, min(_ROWS[0], cut.step // (4 * _SHARE)))
    most = min(wanted, _ROWS[1], cut.step // 8)
    grains = (math.lcm(cut.unit, math.gcd(cut.step, period)) for period in _PERIODS)
    grain = next((grain for grain in grains if grain <= most), cut.unit)
    width = max(1, most // grain) * grain
    rows = 2 * width + halos
    is_slight = rows * row <= _SLIGHT and rows < cut.step
    return width if is_slight or rows * _SHARE <= cut.step else None
