"""Which rows lie across a real cut, and the chunks that are made of them to try `fn`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gapless._arrays.cut.trials import Result, Sample, Trials, take
from gapless._arrays.cut.windows import Span, Window
from gapless._arrays.geometry import Chunk, Cut, Extent, Plan
from gapless._core.sizes import KIB, round_up

# On each side of a cut: so many bytes, within these numbers of rows where the chunk has room.
_SIDE, _ROWS = 16 * KIB, (16, 1024)
# A border is at most this share of a chunk, unless it is too small to take any time.
_SHARE, _SLIGHT = 64, 256 * KIB
MOST_IN_A_CALL, MOST_PICKS = 16, 8
_PERIODS = (960, 240, 48, 12, 4, 2)  # the longest that a side has room for stays whole in it


class Border(NamedTuple):
    """The rows across a real cut, or across so many `cuts` in a row, as a chunk of their own."""

    item: int
    """The chunk behind the first cut."""
    chunk: Chunk
    inputs: list[Any]
    results: list[Any] | None = None
    """What the real calls made of the cores, if they gave a result for each position."""
    cuts: int = 1

    def sample(self, result: Result) -> Sample:
        return Sample(self.item, self.chunk, self.inputs, result)


class Borders:
    """Along the plan's cut of this `number`. Each has `width` rows on a side, and the halos."""

    def __init__(self, trials: Trials, plan: Plan, number: int, width: int) -> None:
        self._trials, self.plan, self.number, self.width = trials, plan, number, width
        self.cut = cut = plan.cuts[number]
        self.length, self.result_width = cut.low + 2 * width + cut.high, cut.scaled(width)
        self.room = max(1, min(MOST_IN_A_CALL, cut.step // 2 // self.length))
        """So many share a call. They are no longer than half a chunk."""
        self.stride = math.prod(later.count for later in plan.cuts[number + 1 :])
        """From a tile's index to that of the next in its lane, which runs along this axis."""
        self.last = max(0, cut.length - cut.high - 2 * width) // cut.step
        """The number, along this axis, of the last chunk that has room for a piece."""

    def position(self, index: int) -> int:
        """Return where the cut in front of a chunk lies, which is 0 if it has none."""
        return self.plan.chunk(index).extents[self.number].start

    def across(self, index: int, count: int = 1) -> Chunk:
        """Return the rows around the cut in front of a chunk. Those of further ones follow."""
        last = self.plan.chunk(index + count - 1).extents[self.number]
        behind = min(self.width, last.stop - last.start)
        high = min(self.cut.high, last.stop + last.high - last.start - behind)
        at = self.position(index)
        stop = at + (count - 1) * self.length + behind
        return self._with(index, Extent(at - self.width, stop, self.cut.low, high, 0))

    def gathered(self, waiting: list[Border], axes: list[int]) -> Iterator[Border]:
        """Join borders that follow each other and are shaped alike, so that they share a call."""
        group: list[Border] = []
        for border in waiting:
            if group and not self._may_follow(group, border):
                yield self._joined(group, axes)
                group = []
            group.append(border)
        if group:
            yield self._joined(group, axes)

    def _may_follow(self, group: list[Border], border: Border) -> bool:
        first, cuts = group[0], sum(one.cuts for one in group)
        is_next = border.item == first.item + cuts and cuts + border.cuts <= self.room
        is_alike = border.inputs[0].shape == first.inputs[0].shape
        is_full = first.inputs[0].shape[self.cut.axis] == self.length
        return is_next and is_alike and is_full and bool(border.results) == bool(first.results)

    def _joined(self, group: list[Border], axes: list[int]) -> Border:
        first, join = group[0], self._trials.join
        if len(group) == 1:
            return first
        columns = zip(*(one.inputs for one in group), strict=True)
        inputs = [join(self.cut.axis, *column) for column in columns]
        results = first.results and list(map(join, axes, *(one.results or [] for one in group)))
        return Border(first.item, self.across(first.item, len(group)), inputs, results, len(group))

    def as_if_cut(self, border: Border, axes: list[int]) -> list[Any]:
        """Return results for its cores, with repeats of each side's last row between the sides.

        That takes one call for all its cuts, and differs wherever `fn` looks across one.
        """
        cut, trials, width = self.cut, self._trials, self.width
        axis, behind = cut.axis, self.across(border.item).extents[self.number]
        seam, length = cut.low + width, behind.length
        front = min(seam + cut.high, length)

        def parted(block: Any) -> Iterator[Any]:
            for at in range(0, border.cuts * length, length):
                yield trials.filled(take(block, axis, slice(at, at + front)), axis, width)
                yield trials.filled(
                    take(block, axis, slice(at + width, at + length)), axis, 0, width
                )

        leaves = trials.call([trials.join(axis, *parted(x)) for x in border.inputs]).leaves
        period, skip = front + width + length, cut.low * self.plan.crop
        sides = (0, width), (front + 2 * width, behind.stop - behind.start - width)
        cores = [
            slice(cut.scaled(at + skip + start), cut.scaled(at + skip + start + rows))
            for at in range(0, border.cuts * period, period)
            for start, rows in sides
        ]
        pairs = zip(leaves, axes, strict=True)
        return [trials.join(ax, *(take(x, ax, core) for core in cores)) for x, ax in pairs]

    def piece_in(self, chunk: Chunk) -> Window:
        """Return rows that are shaped as a border: near its front, or near the array's end."""
        extent = chunk.extents[self.number]
        start = self._piece_from(extent.start)
        return Span(self.cut, extent, self.plan.crop).window(start, start + 2 * self.width)

    def piece(self, index: int) -> Chunk:
        """Return those of this chunk, as a chunk of their own."""
        start = self.position(index) + self._piece_from(self.position(index))
        return self._with(index, Extent(start, start + 2 * self.width, *self._halos, 0))

    def _piece_from(self, position: int) -> int:
        cut, width = self.cut, self.width
        # guard: overview-reaches-the-arrays-end
        if position < self.last * cut.step:
            return round_up(cut.low, width)
        return (min(cut.step, cut.length - cut.high - position) // width - 2) * width

    def full(self, index: int) -> Chunk:
        """Return this chunk. A short one begins so much earlier that it has the usual shape."""
        position = self.position(index)
        lack = max(0, position + self.cut.step - self.cut.length)
        return self.from_row(index, position - round_up(lack, self.width))

    def in_a_row(self, count: int) -> Chunk:
        low, high = self._halos
        return self._with(0, Extent(low, count * self.length - high, low, high, 0))

    @property
    def _halos(self) -> tuple[int, int]:
        return self.cut.low, self.cut.high

    def cuts_in(self, border: Border) -> range:
        return range(self.width, border.cuts * self.length, self.length)

    def each(self, border: Border, axes: list[int]) -> Iterator[Border]:
        """Yield it as borders of one cut."""
        for at in range(border.cuts):
            rows, cores = (
                slice(at * n, (at + 1) * n) for n in (self.length, 2 * self.result_width)
            )
            inputs = [take(block, self.cut.axis, rows) for block in border.inputs]
            results = border.results and list(map(take, border.results, axes, [cores] * len(axes)))
            yield Border(border.item + at, self.across(border.item + at), inputs, results)

    def from_row(self, index: int, start: int) -> Chunk:
        """Return a chunk of real rows in line with this one."""
        return self._with(index, self.cut.extent_from(start))

    def leading_to(self, index: int) -> Iterator[Chunk]:
        """Return the chunk in front of this one, and the same moved on by each quarter of it."""
        step, unit = self.cut.step, self.cut.unit
        first = self.position(index) - step
        return (self.from_row(index, first + step * n // 4 // unit * unit) for n in range(4))

    @property
    def places(self) -> list[int]:
        """Where to put a border in a chunk. Each period of the step divides one of them."""
        return Span(self.cut, self.cut.extent(0), self.plan.crop).places()

    def in_a_chunk(self, border: Border, place: int) -> Border:
        """Return a chunk of the usual shape with the cut at `place`. Each side's rows repeat."""
        cut, trials, seam = self.cut, self._trials, self.cut.low + self.width
        axis, lengths = cut.axis, (cut.low + place, cut.step - place + cut.high)

        def widened(block: Any) -> Any:
            sides = take(block, axis, slice(seam)), take(block, axis, slice(seam, None))
            return trials.join(axis, *map(trials.stretched, sides, (axis, axis), lengths))

        start = self.position(border.item) - place
        chunk = self._with(border.item, Extent(start, start + cut.step, cut.low, cut.high, 0))
        return Border(border.item, chunk, list(map(widened, border.inputs)))

    def _with(self, index: int, extent: Extent) -> Chunk:
        extents = list(self.plan.chunk(index).extents)
        extents[self.number] = extent
        return Chunk(self.plan, tuple(extents))


def width_for(cut: Cut, row: int) -> int:
    """Return the rows on each side of a border, where each has so many bytes."""
    # A filter that leaves the edge alone sees nothing in a border of two rows.
    rows = cut.low + 4 + cut.high
    # guard: border-has-two-rows-on-a-side
    least = 1 + (_takes_little_time(rows, row, cut.step) and rows * MOST_PICKS <= cut.step)
    wanted = max(least, _SIDE // row, min(_ROWS[0], cut.step // (4 * _SHARE)))
    most = min(wanted, _ROWS[1], cut.step // 8)
    grains = (math.lcm(cut.unit, math.gcd(cut.step, period)) for period in _PERIODS)
    grain = next((grain for grain in grains if grain <= most), cut.unit)
    return max(1, most // grain) * grain


def are_affordable(borders: Borders, row: int, depth: int = 0) -> bool:
    """Tell whether a border for every chunk takes little time, if it has `depth` rows to read."""
    return _takes_little_time(max(borders.length, depth), row, borders.cut.step)


def _takes_little_time(rows: int, row: int, step: int) -> bool:
    return (rows * row <= _SLIGHT and rows < step) or rows * _SHARE <= step


def picks_for(borders: Borders, row: int, reach: int, most: int = MOST_PICKS) -> list[int]:
    """Return as many chunks as an overview can afford pieces, spread over the last `reach`.

    Of tiles, they lie in the lane through the middle.
    """
    cut, rows, last = borders.cut, borders.length, borders.last
    among = min(last + 1, reach)
    share = most if rows * row <= _SLIGHT else 2 * cut.length // _SHARE // rows
    count = min(most, among, share, cut.step // rows)
    if count < 2 or round_up(cut.low, borders.width) + rows > cut.step:
        return []
    lane = 0
    for number, other in enumerate(borders.plan.cuts):
        lane = lane * other.count + (number != borders.number) * (other.count - 1) // 2
    numbers = (last - (among - 1) * n // (count - 1) for n in reversed(range(count)))
    return [lane + number * borders.stride for number in numbers]
