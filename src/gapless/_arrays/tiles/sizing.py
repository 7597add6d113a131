"""How many tiles make a group: enough to keep the link busy, and few enough to fit `memory`."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gapless._arrays.geometry import Cut, Plan
from gapless._arrays.options import SMALLEST_CHUNK
from gapless._arrays.tiles.groups import GroupPlan, neighbours, span
from gapless._core.sizes import round_up

TRIAL_SIDE = 7
"""Positions along each cut on which `finish` is tried."""

_TRIAL_COPIES = 8  # of what it makes of them, as its results are downloaded and compared
_IN_FLIGHT = 3  # groups: one each to upload, compute and download
_BATCH_SHARES = 4  # of `memory`
_CHECKED = 4  # batches, with their results, that the check of an automatic cut keeps or makes
_LEEWAY = 4  # times larger than wanted, for the sake of whole batches and storage chunks
_OWN_PER_REPEATED = 4  # layers of tiles, where each group may have to stand alone
_GROUPS_FOR_CALLBACKS = 16  # so that their workers have something to share
_FINISHED = 8  # bytes for a position that `finish` is taken to leave at least
_WEIGHTS = 16  # bytes for a position of a tile's weights, as they are made and uploaded
_COPIES_FOR_AFTER = 4  # of a group's results: as they land, from `after`, joined, and kept


class Weight(NamedTuple):
    """Bytes for each position of the result along the cut axes."""

    result: float
    sums: float
    prepared: float = 0
    """Of the tiles that `before` makes, for each position of the input."""
    finished: float | None = 0
    """Of what `finish` makes. None if only a real call can tell."""


class TooHeavy(Exception):
    """The first results show that the groups must be sized anew. Nothing has been written."""

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        self.weight = weight


@dataclass(frozen=True)
class Sizing:
    tiles: Plan
    batch: int
    blend: str | None
    memory: int
    input_bytes: int
    """For each position along the cut axes."""
    weight: Weight
    read: Sequence[Sequence[int]] = ()
    written: Sequence[Sequence[int]] = ()
    """Like `read`: storage chunks, each with a length in the input for each cut."""
    finishes: bool = False
    has_before: bool = False
    has_after: bool = False
    has_table: bool = False
    rearranges: bool = False
    """Whether inputs may be copied once more on the device, to decode them or order their axes."""
    starts_anywhere: bool = False
    """Whether a run may start at any group, as on resuming."""
    stands_alone: bool = False
    """Whether many groups start a run, as on a cluster."""
    reserved: float = 0
    """Bytes for the first results, which may not be placed at once."""

    def plan(self) -> GroupPlan:
        sweep, counts = self._blocks() if self.blend else self._rows()
        counts[sweep] = self._thickness(counts, sweep)
        return self.plan_of(self._on_written_chunks(counts), sweep)

    def plan_of(self, counts: Sequence[int], sweep: int) -> GroupPlan:
        batch = self._batch
        return GroupPlan.of(
            self.tiles, counts, batch=batch, blend=self.blend, sweep=sweep,
            working=self._working(counts, sweep, batch), each=self._each(counts, sweep, batch),
        )  # fmt: skip

    def smallest(self) -> GroupPlan:
        return self.plan_of(self._ones, self._leanest(self._batch)[1])

    def holds(self, plan: GroupPlan, in_flight: int = _IN_FLIGHT) -> bool:
        """Tell whether there is room for so many of a plan's groups at once."""
        return self._need(plan.counts, plan.sweep, plan.batch, in_flight) <= self.memory

    @property
    def least(self) -> int:
        """The least memory that would do: for one tile at a time, the first of them kept."""
        need, _ = replace(self, reserved=min(self.reserved, self.result_bytes))._leanest(1)
        # That tile comes from a group that was sized for its inputs alone.
        tried = min(self._tile * self._scale, TRIAL_SIDE ** len(self.tiles.cuts))
        first = self._tile_bytes + self.result_bytes
        first += _TRIAL_COPIES * tried * (self.weight.finished or 0)
        return max(need, math.ceil(first * _IN_FLIGHT / (_IN_FLIGHT - 1)))

    @property
    def result_bytes(self) -> float:
        """What `fn` and `finish` make of one tile."""
        return self._tile * self._scale * (self.weight.result + (self.weight.finished or 0))

    @property
    def _counts(self) -> list[int]:
        return [cut.count for cut in self.tiles.cuts]

    @property
    def _ones(self) -> list[int]:
        return [1] * len(self.tiles.cuts)

    @property
    def _tile(self) -> int:
        return self._positions(self._ones)

    @property
    def _tile_bytes(self) -> float:
        """A tile, its result, and that result as it is weighted."""
        given = self.weight.prepared or self.input_bytes
        return self._tile * (given + self._scale * (self.weight.result + self.weight.sums))

    @functools.cached_property
    def _batch(self) -> int:
        def too_large(batch: int) -> bool:
            crowds = batch * self._tile_bytes * _BATCH_SHARES > self.memory
            return crowds or self._leanest(batch)[0] > self.memory

        sizes = range(1, min(self.batch, self.tiles.count) + 1)
        # guard: batch-fits-memory
        return max(1, bisect.bisect(sizes, False, key=too_large))

    def _leanest(self, batch: int) -> tuple[int, int]:
        """The bytes that single tiles take in turn, and the sweep with which they take fewest."""
        return min((self._need(self._ones, n, batch, 1), n) for n in range(len(self.tiles.cuts)))

    @property
    def _scale(self) -> float:
        return float(math.prod(cut.scale for cut in self.tiles.cuts))

    def _rows(self) -> tuple[int, list[int]]:
        """Groups whose tiles follow each other, so that `fn` gets all tiles in their order."""
        for sweep in range(len(whole := self._counts)):
            counts = [1] * (sweep + 1) + whole[sweep + 1 :]
            small = self._positions(counts) * self.input_bytes <= _LEEWAY * SMALLEST_CHUNK
            if self._fits(counts, sweep) and (small or math.prod(counts) <= _LEEWAY * self._batch):
                break
        return sweep, counts

    def _blocks(self) -> tuple[int, list[int]]:
        """The sweep, and the widest layer across it, with which the fewest tiles are repeated."""
        choices = [(sweep, self._widest(sweep)) for sweep in range(len(self.tiles.cuts))]
        return min(choices, key=lambda choice: self._repeats(*choice))

    def _widest(self, sweep: int) -> list[int]:
        def layer(side: int) -> list[int]:
            even = [math.ceil(total / math.ceil(total / side)) for total in self._counts]
            return [1 if number == sweep else count for number, count in enumerate(even)]

        sides = range(1, max(self._counts) + 1)
        widest = bisect.bisect(sides, False, key=lambda side: not self._fits(layer(side), sweep))
        return layer(max(1, widest))

    def _repeats(self, sweep: int, counts: Sequence[int]) -> tuple[int, float]:
        """How many too few such groups fit, and how often the average tile is computed."""
        needs = (self._need(counts, sweep, self._batch, n + 1) for n in range(_IN_FLIGHT))
        return sum(need > self.memory for need in needs), math.prod(
            1 + (math.ceil(cut.count / count) - 1) * sum(neighbours(cut)) / cut.count
            for number, (cut, count) in enumerate(zip(self.tiles.cuts, counts, strict=True))
            if number != sweep
        )

    def _thickness(self, layer: Sequence[int], sweep: int) -> int:
        cut, size = self.tiles.cuts[sweep], math.prod(layer)
        nbytes = max(1, size * math.prod(self.tiles.sides) * max(self.input_bytes, self._download))
        target: float = SMALLEST_CHUNK
        if self.has_before or self.has_after:
            target = min(target, nbytes * self.tiles.count / size / _GROUPS_FOR_CALLBACKS)
        repeated = sum(neighbours(cut)) if self.blend and self.stands_alone else 0
        wanted = max(int(target / nbytes), -(-self._batch // size), _OWN_PER_REPEATED * repeated)

        def too_thick(count: int) -> bool:
            return not self._fits([*layer[:sweep], count, *layer[sweep + 1 :]], sweep)

        most = max(1, bisect.bisect(range(1, cut.count + 1), False, key=too_thick))
        full = self._batch // math.gcd(self._batch, size)
        stored = (
            math.lcm(cut.step, *(grain[sweep] for grain in (*self.read, *self.written))) // cut.step
        )
        for period in (math.lcm(full, stored), stored, full):
            count = min(cut.count, round_up(wanted, period))
            if period > 1 and count <= min(most, _LEEWAY * max(wanted, SMALLEST_CHUNK / nbytes)):
                return count
        return min(wanted, most // full * full or most)

    def _on_written_chunks(self, counts: Sequence[int]) -> list[int]:
        """Round down to whole storage chunks of the outputs, which two groups need not share."""
        rounded = []
        for number, (cut, count) in enumerate(zip(self.tiles.cuts, counts, strict=True)):
            period = math.lcm(cut.step, *(grain[number] for grain in self.written)) // cut.step
            rounded.append(count if count >= cut.count else count // period * period or count)
        return rounded

    def _fits(self, counts: Sequence[int], sweep: int) -> bool:
        return self._need(counts, sweep, self._batch, _IN_FLIGHT) <= self.memory

    def _need(self, counts: Sequence[int], sweep: int, batch: int, in_flight: int) -> int:
        return self._working(counts, sweep, batch) + in_flight * self._each(counts, sweep, batch)

    def _each(self, counts: Sequence[int], sweep: int, batch: int) -> int:
        """A group in flight: its inputs, what `before` makes of them, and its results."""
        needed = self._needed(counts, sweep)
        nbytes: float = self._positions(needed) * self.input_bytes
        # guard: tiles-of-before-count-as-memory
        if self.has_before:
            # Each tile with its halo and a copy for the link, and those that are being stacked.
            tiles = 2 * (count := math.prod(needed)) + min(batch, count) + 1
            nbytes += self._tile * (tiles * self.weight.prepared + self.input_bytes)
        copies = _COPIES_FOR_AFTER if self.has_after else 1
        return max(1, math.ceil(nbytes + copies * self._results(counts) * self._download))

    @property
    def _download(self) -> float:
        result = self.weight.result
        return max(min(result, _FINISHED), self.weight.finished or 0) if self.finishes else result

    def _working(self, counts: Sequence[int], sweep: int, batch: int) -> int:
        """What the group that is being computed takes besides."""
        needed = self._needed(counts, sweep)
        nbytes = self.reserved + self.rearranges * self._positions(needed) * self.input_bytes
        checked = any(cut.auto for cut in self.tiles.cuts)
        nbytes += min(batch, math.prod(needed)) * self._tile_bytes * (1 + _CHECKED * checked)
        if self.blend:
            nbytes += self._summed(counts, sweep) * self.weight.sums
            nbytes += self._tile * self._scale * _WEIGHTS
        # The result as it is put together, and as it is finished. Each may be copied.
        each = self.weight.result + self.finishes * self._download
        return math.ceil(nbytes + 2 * self._results(counts) * each)

    def _results(self, counts: Sequence[int]) -> float:
        """The positions of a group's result. Tables, and tiles for `after`, keep their halos."""
        if self.has_table or (self.has_after and not self.blend):
            return math.prod(counts) * self._tile * self._scale
        return self._positions(counts, halos=False) * self._scale

    def _summed(self, counts: Sequence[int], sweep: int) -> int:
        def longest(number: int, cut: Cut) -> int:
            tiles, count = range(cut.count), counts[number]
            ends = tiles[:count], tiles[-count:]
            return cut.scaled(max(len(span(cut, own, True, number == sweep)) for own in ends))

        return math.prod(longest(number, cut) for number, cut in enumerate(self.tiles.cuts))

    def _needed(self, counts: Sequence[int], sweep: int) -> list[int]:
        needed = []
        for number, (cut, count) in enumerate(zip(self.tiles.cuts, counts, strict=True)):
            behind, ahead = neighbours(cut) if self.blend else (0, 0)
            carried = number == sweep and not (self.starts_anywhere or self.stands_alone)
            needed.append(min(cut.count, count + ahead + behind * (not carried)))
        return needed

    def _positions(self, counts: Sequence[int], halos: bool = True) -> int:
        return math.prod(
            min(count * cut.step, cut.count * cut.step if cut.padded else cut.length)
            + halos * (cut.low + cut.high)
            for cut, count in zip(self.tiles.cuts, counts, strict=True)
        )
