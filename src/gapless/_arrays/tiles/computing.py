"""The compute stage of a group: cuts its batches, calls `fn`, and finishes the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping, no_array
from gapless._arrays.geometry import Chunk, Cut, Plan, resized
from gapless._arrays.targets import parts_of
from gapless._arrays.tiles import canvases, groups
from gapless._arrays.tiles.assembly import Apart, Assembly, Blend, Mosaic
from gapless._arrays.tiles.finish_check import FinishCheck
from gapless._arrays.tiles.finish_trial import try_finish
from gapless._arrays.tiles.finishing import Finishing
from gapless._arrays.tiles.first_results import FirstResults
from gapless._arrays.tiles.groups import Box, Group, GroupPlan
from gapless._arrays.tiles.sizing import TooHeavy, Weight
from gapless._core import nests
from gapless._core.current import Current, running
from gapless._core.spelling import option
from gapless._engine.dealing import require_batch_axis, require_entry_for_each
from gapless._engine.link import Link

Piece = tuple[Sequence[int], Any]
"""Some tiles of a batch, by their numbers, and their result."""


class Batch(Chunk):
    """What `gl.current()` tells `fn` of a batch. Its extents are those of its first tile."""

    __slots__ = ("_box", "_numbers")

    def __init__(self, tiles: Plan, box: Box, numbers: Sequence[int]) -> None:
        super().__init__(tiles, tiles.chunk(groups.index_of(tiles, box, numbers[0])).extents)
        self._box, self._numbers = box, numbers

    def _each(self) -> Iterator[Chunk]:
        return (self.plan.chunk(groups.index_of(self.plan, self._box, n)) for n in self._numbers)

    @property
    def start(self) -> Any:
        return [tile.start for tile in self._each()]

    @property
    def stop(self) -> Any:
        return [tile.stop for tile in self._each()]

    @property
    def core(self) -> tuple[Any, ...]:
        """Only the halo is taken off, since the tiles differ in their padding."""
        whole = tuple(e._replace(stop=e.stop + e.pad, pad=0) for e in self.extents)
        return (slice(None), *Chunk(self.plan, whole).core)


class Computing:
    """Stands as `fn` in the line. `apply` is the user's, and `placed` follows each call of it."""

    def __init__(
        self, link: Link, plan: GroupPlan, cropping: Cropping, first: FirstResults, *,
        apply: Callable[[Any], Any], placed: Callable[[], None] | None, finish: Any,
        finish_check: FinishCheck, stacks: bool, has_before: bool, has_after: bool, in_flight: int,
    ) -> None:  # fmt: skip
        self._link, self._plan, self._cropping, self._first = link, plan, cropping, first
        self._apply, self._placed, self._stacks = apply, placed, stacks
        self._has_before, self._finish, self._in_flight = has_before, finish, in_flight
        self.finish_check = finish_check
        finishing = Finishing(link, cropping, finish, has_after, first, finish_check)
        given = link, plan, cropping, finishing
        self._assembly: Assembly = (
            Blend(*given, skips=has_before, apart=has_after)
            if plan.blend
            else (Apart if has_after else Mosaic)(*given)
        )

    def __call__(self, value: tuple[Any, ...]) -> Any:
        assert running.item is not None
        group, whole = running.item._place, running.item
        assert isinstance(group, Group)
        own = group.focus
        self._assembly.begin(group)
        for numbers, stacks in self._batches(group, value):
            group.focus = group.computed, numbers
            if done := self._place_unplaced(group, numbers):
                rows = [row for row, number in enumerate(numbers) if number not in done]
                if rows:
                    picked = [self._link.adapter.compact(block[rows]) for block in stacks]
                    self._run(group, [numbers[row] for row in rows], picked)
            else:
                self._run(group, numbers, stacks)
        group.focus, running.item = own, whole
        return self._assembly.end(group)

    def _batches(
        self, group: Group, value: tuple[Any, ...]
    ) -> Iterator[tuple[Sequence[int], list[Any]]]:
        link = self._link
        if self._has_before:
            for numbers, stacks in zip(group.kept, value, strict=True):
                yield numbers, [link.adopt(stack) for stack in stacks]
            return
        slabs, every = [link.adopt(slab) for slab in value], range(groups.count(group.computed))
        for start in every[:: self._plan.batch]:
            some = every[start : start + self._plan.batch]
            yield some, [self._cut(group, slab, some) for slab in slabs]

    def _cut(self, group: Group, slab: Any, numbers: Sequence[int]) -> Any:
        """Return a new block of these tiles, one after the other."""
        link, cuts, axes = self._link, self._plan.tiles.cuts, self._plan.axes
        (shape, dtype), workable = link.adapter.layout(slab), link.adapter.workable
        stack = None
        for rows, box in groups.boxes(group.computed, numbers):
            extents = [cut.extent(along[0]) for cut, along in zip(cuts, box, strict=True)]
            starts = tuple(a.first - b.first for a, b in zip(extents, group.extents, strict=True))
            lengths = tuple(extent.length for extent in extents)
            hops = [(len(along), cut.step) for cut, along in zip(cuts, box, strict=True)]
            if stack is None:
                stack = link.allocate((len(numbers), *resized(shape, axes, lengths)), dtype)
            tiles = canvases.windows(link, workable(slab), axes, starts, lengths, hops)
            workable(stack)[rows].reshape(tiles.shape)[...] = tiles
        return stack

    def _run(self, group: Group, numbers: Sequence[int], stacks: list[Any]) -> None:
        link, tiles = self._link, self._plan.tiles
        index = groups.index_of(tiles, group.computed, numbers[0])
        place = Batch(tiles, group.computed, numbers) if self._stacks else tiles.chunk(index)
        running.item = Current(index, place, "compute", link)
        given = tuple(link.adapter.expose(one if self._stacks else one[0]) for one in stacks)
        prepared = sum(link.adapter.layout(one).nbytes for one in stacks) if self._has_before else 0
        stacks.clear()
        result = link.compute(self._apply, given)
        del given
        pieces = self._pieces(result, numbers)
        too_heavy = self._weigh(pieces, prepared, place, group)
        for some, blocks in () if too_heavy else pieces:
            for rows, box in groups.boxes(group.computed, some):
                self._assembly.add(group, box, nests.map_leaves(itemgetter(rows), blocks))
        if self._placed is not None:
            self._placed()
        if too_heavy:
            raise too_heavy

    def _pieces(self, result: Any, numbers: Sequence[int]) -> list[Piece]:
        if not self._stacks:
            return [(numbers, self._rows(result, None))]
        # The tiles of a table give rows of any number, which no array could stack.
        if not (isinstance(result, list) and self._cropping.out_axes.only_tables):
            self._refuse_entries(result, len(numbers))
            return [(numbers, self._rows(result, len(numbers)))]
        require_entry_for_each(result, len(numbers))
        return [([n], self._rows(entry, None)) for n, entry in zip(numbers, result, strict=True)]

    def _refuse_entries(self, result: Any, count: int) -> None:
        """Any other list holds several results, each with the batch's axis."""
        if not isinstance(result, list) or len(result) != count:
            return
        if not all(getattr(entry, "shape", ())[:1] == (count,) for entry in result):
            raise ValueError(
                f"fn returned a list with an entry for each of its {count} chunks, which only a "
                "table of tiles takes. Stack the entries into one array, or, with tiles, pass a "
                f"single axis as {option('out_axis')} to join them end to end."
            )

    def _rows(self, result: Any, count: int | None) -> Any:
        """Return the result of a batch, or of one tile, as blocks with a first axis for tiles."""
        if result is None and not self._plan.blend:
            return ()
        blocks = []
        for key, part in parts_of(result).items():
            if (block := self._link.adopt(part)) is None:
                raise no_array("fn", key, part)
            if count is not None:
                # guard: lost-batch-axis-is-error-in-map
                require_batch_axis(block.shape, count)
            blocks.append(block[None] if count is None else block)
        return nests.refill(result, blocks)

    def _weigh(
        self, pieces: list[Piece], prepared: int, place: Chunk, group: Group
    ) -> TooHeavy | None:
        suits, self._first.suits = self._first.suits, None
        # guard: groups-shrink-to-fit-the-results
        if suits is None or suits(weight := self._weight(pieces, prepared, place), self._in_flight):
            return None
        for numbers, blocks in pieces:
            kept = nests.map_leaves(self._link.adapter.snapshot, blocks)
            for row, number in enumerate(numbers):
                one = nests.map_leaves(itemgetter(slice(row, row + 1)), kept)
                index = groups.index_of(self._plan.tiles, group.computed, number)
                # guard: first-batch-is-not-computed-again
                self._first.unplaced[index] = one
        return TooHeavy(weight)

    def _weight(self, pieces: list[Piece], prepared: int, place: Chunk) -> Weight:
        """`prepared` is the bytes of the batch that `before` has made."""
        link, tiles, count = self._link, self._plan.tiles, sum(len(some) for some, _ in pieces)
        lengths = [extent.length for extent in place.extents]
        positions = max(1, count * math.prod(map(Cut.scaled, tiles.cuts, lengths)))
        layouts = [link.adapter.layout(b) for _, blocks in pieces for b in nests.leaves(blocks)]
        sums = [one._replace(dtype=canvases.sums_dtype(one.dtype)) for one in layouts]
        nbytes, summed = (sum(one.nbytes for one in each) / positions for each in (layouts, sums))
        tile = Chunk(tiles, place.extents)
        return Weight(
            nbytes,
            summed + np.float64().itemsize if self._plan.blend else 0,
            prepared / max(1, count * math.prod(lengths)),
            try_finish(
                link, self._cropping, self._finish, tile, pieces[0][1], self._first.tries_any_finish
            ),
        )

    def _place_unplaced(self, group: Group, numbers: Sequence[int]) -> set[int]:
        unplaced, done = self._first.unplaced, set()
        for number in numbers if unplaced else ():
            index = groups.index_of(self._plan.tiles, group.computed, number)
            if index in unplaced:
                ((_, box),) = groups.boxes(group.computed, [number])
                self._assembly.add(group, box, unplaced[index])
                if not self._plan.probes:
                    del unplaced[index]
                done.add(number)
        return done
