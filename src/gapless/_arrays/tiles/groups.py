"""Which tiles travel together, and where they lie. Pure arithmetic.

A group is a box of tiles, and one item of the line. With `blend` its result also needs the tiles
around it. Along one axis, the sweep, it takes their sums over from the group before. Along the
others, and where a run starts, it computes them itself, so any run of groups stands alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gapless._arrays.geometry import Chunk, Cut, Extent, Plan

Box = tuple[range, ...]
"""Tiles, by their numbers along each cut."""

_SMALL_MARGINS = 1 / 16


def neighbours(cut: Cut) -> tuple[int, int]:
    """Return how many tiles before one, and after it, reach into its core."""
    return -(-cut.high // cut.step), -(-cut.low // cut.step)


def boxes(box: Box, numbers: Sequence[int]) -> Iterator[tuple[slice, Box]]:
    """Cover some tiles of a box, numbered in C order, with few boxes. Say which each holds."""
    for run, at in _runs(numbers):
        for part in _cover(box, run.start, run.stop):
            yield slice(at, at := at + count(part)), part


def count(box: Box) -> int:
    return math.prod(map(len, box))


def _runs(numbers: Sequence[int]) -> Iterator[tuple[range, int]]:
    if isinstance(numbers, range):
        yield numbers, 0
        return
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        (at, first), *rest = pairs
        yield range(first, first + 1 + len(rest)), at


def _cover(box: Box, start: int, stop: int) -> Iterator[Box]:
    rows, inner = box[0], box[1:]
    size = count(inner)
    while start < stop:
        row, offset = divmod(start, size)
        if not offset and (whole := (stop - start) // size):
            yield (rows[row : row + whole], *inner)
            start += whole * size
        else:
            end = min(size, stop - row * size)
            yield from ((rows[row : row + 1], *part) for part in _cover(inner, offset, end))
            start = row * size + end


class Group(Chunk):
    """Its cores are those of its own tiles, and its extents reach over those that it computes."""

    __slots__ = ("carried", "computed", "focus", "index", "kept", "own")
    plan: "GroupPlan"

    def __init__(self, plan: "GroupPlan", index: int, own: Box, carried: bool) -> None:
        self.plan, self.index, self.own, self.carried = plan, index, own, carried
        self.computed = tuple(self._computed(number) for number in range(len(own)))
        self.extents = tuple(map(_extent, plan.tiles.cuts, own, self.computed))
        self.kept: list[list[int]] = []
        """For each batch that `before` has made, its tiles' numbers in `computed`."""
        self.focus: tuple[Box, Sequence[int]] = own, range(count(own))
        """The tiles that are being worked on, which an error names."""

    def _computed(self, number: int) -> range:
        needed = self.plan.needed(number, self.own[number])
        if not self.carried or number != self.plan.sweep:
            return needed
        done = self.own[number].start + neighbours(self.plan.tiles.cuts[number])[1]
        return range(min(done, needed.stop), needed.stop)

    def describe(self) -> str:
        box, numbers = self.focus
        tiles, ends = self.plan.tiles, (numbers[0], numbers[-1])
        first, last = (index_of(tiles, box, number) for number in ends)
        place = f"(from {tiles.chunk(first).start} to {tiles.chunk(last).stop})"
        if first == last:
            return f"item {first} {place}"
        some = "" if len(numbers) == last - first + 1 else f"{len(numbers)} of the "
        return f"{some}items {first} to {last} {place}"


def index_of(tiles: Plan, box: Box, number: int) -> int:
    """Return the index in the plan of a box's tile."""
    index, stride = 0, 1
    for along, cut in zip(reversed(box), reversed(tiles.cuts), strict=True):
        number, at = divmod(number, len(along))
        index, stride = index + along[at] * stride, stride * cut.count
    return index


def reach(cut: Cut, tiles: range) -> range:
    """Return the positions in the input that these tiles take, with their halos and padding."""
    last = cut.extent(tiles[-1])
    return range(cut.extent(tiles[0]).first, last.first + last.length)


def part_within(place: Chunk, part: Chunk) -> tuple[slice, ...]:
    """Return where a part's core lies along each cut of a larger one's result."""
    return tuple(
        slice(cut.scaled(own.start - whole.start), cut.scaled(own.stop - whole.start))
        for cut, own, whole in zip(place.plan.cuts, part.extents, place.extents, strict=True)
    )


def span(cut: Cut, own: range, blends: bool, is_sweep: bool) -> range:
    """Return the positions in the input over which these tiles' results are put together."""
    start, last = cut.extent(own[0]).start, cut.extent(own[-1])
    if not blends:
        return range(start, last.stop + last.pad)
    ends = reach(cut, range(cut.count)) if keeps_margins(cut) else range(cut.length)
    first = start if own.start else ends.start
    if own.stop == cut.count:
        return range(first, ends.stop)
    if not is_sweep:
        return range(first, last.stop)
    ahead = range(min(cut.count, own.stop + neighbours(cut)[1]))
    stop = min(reach(cut, ahead).stop, ends.stop)
    # The sums keep their size as they move on, so the margin must be small beside them too.
    # guard: moving-sums-keep-no-wide-margin
    return range(first if start - first <= (stop - start) * _SMALL_MARGINS else start, stop)


def keeps_margins(cut: Cut) -> bool:
    """Whether to sum what lies outside the array too, so that no tile needs a kernel of its own."""
    return len(reach(cut, range(cut.count))) - cut.length <= cut.length * _SMALL_MARGINS


def _extent(cut: Cut, own: range, computed: range) -> Extent:
    start, stop = cut.extent(own[0]).start, cut.extent(own[-1]).stop
    # A group whose tiles have all been computed before it still needs something to carry.
    read = reach(cut, computed) if computed else range(start, start + 1)
    return Extent(start, stop, start - read.start, read.stop - stop, 0)


@dataclass(frozen=True, kw_only=True)
class GroupPlan(Plan):
    """Its chunks are the groups, in C order but for the sweep, which comes last."""

    tiles: Plan
    batch: int
    """The most tiles in a call of `fn`."""
    blend: str | None
    sweep: int
    """The number of the cut."""
    working: int
    """Bytes on the device beside those of the groups in flight."""
    each: int
    """Bytes of a group in flight."""
    probes: bool = False
    """Whether it is followed only until results can be weighed, one group at a time."""

    @classmethod
    def of(cls, tiles: Plan, counts: Sequence[int], **rest: Any) -> "GroupPlan":
        """`counts` are the tiles in a group along each cut."""
        cuts = []
        for cut, number in zip(tiles.cuts, counts, strict=True):
            behind, ahead = neighbours(cut) if rest["blend"] else (0, 0)
            low, high = cut.low + behind * cut.step, cut.high + ahead * cut.step
            cuts.append(replace(cut, step=number * cut.step, low=low, high=high, auto=False))
        fields = tuple(cuts), tiles.tiled, tiles.crop, tiles.scaled, tiles.ndim
        return cls(*fields, tiles=tiles, **rest)

    @property
    def counts(self) -> list[int]:
        """The tiles in a group along each cut."""
        return [a.step // b.step for a, b in zip(self.cuts, self.tiles.cuts, strict=True)]

    @property
    def sizes(self) -> dict[str, Any]:
        """What a journal, which counts groups, must know of them."""
        steps = [cut.step for cut in self.tiles.cuts]
        return {"tile": steps, "group": self.counts, "sweep": self.sweep}

    @property
    def order(self) -> list[int]:
        numbers = range(len(self.cuts))
        return sorted(numbers, key=lambda number: bool(self.blend) and number == self.sweep)

    def needed(self, number: int, own: range) -> range:
        """Return the tiles along a cut that cover the cores of these."""
        cut = self.tiles.cuts[number]
        behind, ahead = neighbours(cut) if self.blend else (0, 0)
        return range(max(0, own.start - behind), min(cut.count, own.stop + ahead))

    def count_tiles(self, run: range) -> int:
        return sum(count(self.chunk(index).own) for index in run)

    def size_before(self, index: int) -> int:
        return Plan(tuple(self.cuts[number] for number in self.order)).size_before(index)

    def chunk(self, index: int, follows: bool = False) -> Group:
        """`follows` says that the group before it has just been computed."""
        own, rest = [range(0)] * len(self.cuts), index
        for number in reversed(self.order):
            cut, tile = self.cuts[number], self.tiles.cuts[number]
            rest, at = divmod(rest, cut.count)
            each = cut.step // tile.step
            own[number] = range(at * each, min(tile.count, (at + 1) * each))
        carried = follows and bool(self.blend) and own[self.sweep].start > 0
        return Group(self, index, tuple(own), carried)

    def chunks(self, run: range, in_place: bool = False) -> Iterator[Chunk]:
        # In place, each chunk must hold the low halo of the next, to save it.
        # guard: first-group-of-a-run-stands-alone
        return (self.chunk(index, index > run.start and not in_place) for index in run)
