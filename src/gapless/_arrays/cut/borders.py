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
_MOST_PICKS = 8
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
        self.most = max(1, cut.step // 2 // self.length)
        """So many are as long as half a chunk."""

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

    def piece_in(self, chunk: Chunk) -> Window:
        """Return rows near the front of a full chunk that are shaped as a border."""
        start = round_up(self.cut.low, self.width)
        span = Span(self.cut, chunk.extents[self.number], self.plan.crop)
        return span.window(start, start + 2 * self.width)

    def piece(self, index: int) -> Chunk:
        """Return those of this chunk, as a chunk of their own."""
        start = self.position(index) + round_up(self.cut.low, self.width)
        return self._with(index, Extent(start, start + 2 * self.width, *self._halos, 0))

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
        cut = self.cut
        stop = min(start + cut.step, cut.length)
        low, high = min(cut.low, start), min(cut.high, cut.length - stop)
        halos = (cut.low, cut.high) if cut.bounded else (low, high)
        return self._with(index, Extent(start, stop, *halos, 0))

    def leading_to(self, index: int) -> Iterator[Chunk]:
        """Return the chunk in front of this one, and the same moved on by each quarter of it."""
        first, step, unit = self.position(index - 1), self.cut.step, self.cut.unit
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
    wanted = max(_SIDE // row, min(_ROWS[0], cut.step // (4 * _SHARE)))
    most = min(wanted, _ROWS[1], cut.step // 8)
    grains = (math.lcm(cut.unit, math.gcd(cut.step, period)) for period in _PERIODS)
    grain = next((grain for grain in grains if grain <= most), cut.unit)
    return max(1, most // grain) * grain


def are_affordable(borders: Borders, row: int) -> bool:
    """Tell whether `fn` would take little time on a border for every chunk."""
    rows, step = borders.length, borders.cut.step
    return (rows * row <= _SLIGHT and rows < step) or rows * _SHARE <= step


def picks_for(borders: Borders, row: int, reach: int) -> list[int]:
    """Return as many full chunks as an overview can afford pieces, spread over the last `reach`."""
    cut, rows = borders.cut, borders.length
    last = cut.length // cut.step - 1
    full = min(last + 1, reach)
    share = _MOST_PICKS if rows * row <= _SLIGHT else 2 * cut.length // _SHARE // rows
    count = min(_MOST_PICKS, full, share, cut.step // rows)
    if count < 2 or round_up(cut.low, borders.width) + rows > cut.step:
        return []
    return [last - (full - 1) * n // (count - 1) for n in reversed(range(count))]
