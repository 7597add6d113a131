"""Where a chunk is cut again to check the cut, and which of its rows `fn` then gets. Pure."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapless._arrays.geometry import Cut, Extent
from gapless._core.dtypes import Array

_MOST_PLACES = 8
_PIECE = 16  # rows. Among many seams, the events that are gained and lost rarely cancel.


class Pieces(NamedTuple):
    """Of each of so many `periods`, one after the other, the first rows."""

    periods: int
    period: int
    rows: int


class Window(NamedTuple):
    """A part of a chunk's core along one axis, as a chunk of its own."""

    rows: slice
    """Of the chunk that `fn` got, with the part's halos."""
    core: slice
    """Of the chunk's cropped result."""
    kept: slice
    """Of the window's own result."""
    front: int = 0
    """Copies of the first row that go before the rows, to give the window the chunk's shape."""
    back: int = 0
    pieces: Pieces | None = None
    """The only ones of `rows` that `fn` gets, joined."""


class Span:
    """One chunk along one axis. Places count from the start of its core, and padding is core."""

    def __init__(self, cut: Cut, extent: Extent, crop: bool) -> None:
        self.cut, self.extent, self._crop = cut, extent, crop
        self.length = extent.stop - extent.start + extent.pad

    @property
    def has_halo(self) -> bool:
        return bool(self.cut.low or self.cut.high)

    @property
    def whole(self) -> Window:
        return self.window(0, self.length)

    def window(self, start: int, stop: int) -> Window:
        cut, extent = self.cut, self.extent
        first = max(0, extent.low + start - cut.low)
        last = min(extent.length, extent.low + stop + cut.high)
        skip = cut.scaled(extent.low + start - first) if self._crop else 0
        core = slice(cut.scaled(start), cut.scaled(stop))
        return Window(slice(first, last), core, slice(skip, skip + core.stop - core.start))

    def parts(self, places: Sequence[int]) -> list[Window]:
        return [self.window(*ends) for ends in itertools.pairwise([0, *places, self.length])]

    def shifted(self, start: int, stop: int) -> Window:
        """Return the window at the front of a chunk of the usual shape."""
        return self.filled(self.window(start, stop))

    def at_the_end(self, stop: int) -> Window:
        """Return the first rows at the back of a chunk of the usual shape."""
        window = self.window(0, stop)
        return self._moved_back(window, self.extent.length - window.rows.stop + window.rows.start)

    def filled(self, window: Window) -> Window:
        rows, pieces = window.rows, window.pieces
        given = pieces.periods * pieces.rows if pieces else rows.stop - rows.start
        return window._replace(back=self.extent.length - given)

    def scattered(self, start: int, most: int, count: int) -> Window | None:
        """Return up to `count` short windows as one, with gaps between them, if two fit.

        Their cores hold about `most` rows in all. `core` and `kept` are those of the first.
        """
        cut, room = self.cut, self.length - start
        first = self.extent.low + start - cut.low
        longest = min(most, room // 2) // count
        size = next((grain for grain in self._grains() if grain <= longest), cut.unit)
        rows = cut.low + size + cut.high
        period = (rows // size + 1) * size
        count = min(count, room // period)
        if first < 0 or count < 2:
            return None
        return self.window(start, start + size)._replace(
            rows=slice(first, first + count * period), pieces=Pieces(count, period, rows)
        )

    def apart(self, scattered: Window) -> list[Window]:
        """Return its pieces as windows of their own."""
        assert scattered.pieces is not None
        (count, period, rows), cut = scattered.pieces, self.cut
        first = scattered.rows.start + cut.low - self.extent.low
        starts = range(first, first + count * period, period)
        return [self.window(at, at + rows - cut.low - cut.high) for at in starts]

    def interleaved(self, start: int, most: int) -> tuple[Window, Window, Window] | None:
        """Return a window of up to `most` rows, its even pieces and its odd ones, if they fit."""
        size = self.cut.unit * math.gcd(self.cut.step // self.cut.unit, _PIECE)
        count = min(most, self.length - start - size) // (2 * size)
        if count < 2 or self.has_halo:
            return None
        even, odd = (self.window(at, at + 2 * size * count) for at in (start, start + size))
        pieces = Pieces(count, 2 * size, size)
        return even, even._replace(pieces=pieces), odd._replace(pieces=pieces)

    def moved(self, place: int, most: int, count: int) -> list[tuple[int, int, int]]:
        """Return the start, cut and stop of up to `count` windows, each cut `place` rows in.

        So a period that divides `place` stays whole. Their length behind the cut has no likely
        period, and an `fn` that takes only whole ones refuses it at once.
        """
        unit = self.cut.unit
        first = self.cut.low // unit + 1  # with less of a halo, its rows would lie elsewhere
        room = (self.length - place - self.cut.high) // unit - first
        behind = _plain_count(min(most // unit, room // 8))
        step = max(1, (room - behind) // count)
        starts = range(first * unit, (first + room - behind + 1) * unit, step * unit)
        return [(at, at + place, at + place + behind * unit) for at in starts[:count]]

    def sooner(self, place: int) -> int:
        """Return a place near the front that keeps whole each period which this and the step do."""
        grain = math.gcd(place, self.cut.step)
        return min(place, _plain_count(self.length // 8 // grain) * grain)

    def further(self, place: int) -> int:
        """Return a place near the middle that keeps whole each period which this one does."""
        return place * max(1, self.length // 2 // place)

    def masked(self, start: int, stop: int) -> Window:
        """Return the window where it lies in the chunk, with all other rows replaced."""
        window = self.window(start, stop)
        return self._moved_back(window, window.rows.start)._replace(
            back=self.extent.length - window.rows.stop
        )

    def _moved_back(self, window: Window, front: int) -> Window:
        shift = self.cut.scaled(front)
        kept = slice(window.kept.start + shift, window.kept.stop + shift)
        return window._replace(kept=kept, front=front)

    def places(self, telling: Array | None = None) -> list[int]:
        """Return places to cut, the likeliest to be harmless first.

        `x[::4]` is right if 4 happens to divide the chunk. For each such period, one of the
        places is a multiple of it, if any is that `telling` marks.
        """
        found: dict[int, int] = {}
        for grain in self._grains():
            if len(found) == _MOST_PLACES:
                break
            if grain >= self.length or any(coarser % grain == 0 for coarser in found):
                continue
            if telling is None:
                found[grain] = _plain_count(self.length // 2 // grain) * grain
            elif len(counts := np.flatnonzero(telling[grain : self.length : grain]) + 1):
                middle = counts[max(0, len(counts) // 2 - 32) :][:64].tolist()
                plain = [n for n in (*middle[32:], *middle[:32], int(counts[0])) if _is_plain(n)]
                found[grain] = (plain or [int(counts[len(counts) // 2])])[0] * grain
        return list(dict.fromkeys(found.values()))

    def like(self, place: int) -> list[int]:
        """Return some other places that keep whole each period which this and the step do."""
        grain = math.gcd(place, self.cut.step)
        stride = grain * max(1, self.length // grain // _MOST_PLACES)
        return [at for at in range(stride, self.length, stride)[:_MOST_PLACES] if at != place]

    def middle(self) -> int:
        """Return a place near the middle, for an `fn` that refuses the parts that `places` give."""
        grain = next(grain for grain in self._grains() if grain < self.length)
        return max(1, self.length // 2 // grain) * grain

    def widths(self, most: int) -> list[int]:
        """Return lengths up to `most`, such that each period as short as that divides one."""
        found: list[int] = []
        for grain in self._grains():
            if grain <= most and all(coarser % grain for coarser in found):
                found.append(grain)
        return found[:_MOST_PLACES] or [self.cut.unit]

    def width(self, most: int) -> int:
        """Return a length up to `most` that common periods divide just if they divide the step."""
        unit = self.cut.unit
        grain = math.lcm(unit, math.gcd(self.cut.step, 64 * 3 * 25))
        grain = grain if grain <= most else unit
        return _plain_count(most // grain) * grain

    def _grains(self) -> list[int]:
        """Return the multiples of the unit that divide the step, from the largest."""
        count, rest = divmod(self.cut.step, self.cut.unit)
        return [self.cut.unit * divisor for divisor in _divisors(1 if rest else count)]


def _is_plain(count: int) -> bool:
    """So many grains have no likely period that one grain lacks, and that would pass by luck."""
    return math.gcd(count, 2 * 3 * 5 * 7 * 11 * 13) == 1


def _plain_count(most: int) -> int:
    return next(filter(_is_plain, range(most, 0, -1)), 1)


@functools.lru_cache(maxsize=16)
def _divisors(number: int) -> tuple[int, ...]:
    small = np.arange(1, math.isqrt(number) + 1)
    small = small[number % small == 0]
    return tuple(sorted({*small.tolist(), *(number // small).tolist()}, reverse=True))
