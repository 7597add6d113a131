"""Compares a window of a finished part with what `finish` makes of that window alone.

The first few positions, which `try_finish` gets, are often background. So real parts are tried
until enough that stands out has lain at the windows' edges. A table has no windows, and is compared
with its two halves.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping
from gapless._arrays.download import Download
from gapless._arrays.geometry import index_along, lengths_along
from gapless._arrays.harmless import NoTrial, harmless
from gapless._arrays.keeper import CHANGES_OF_STATE, Keeper, Rivals
from gapless._arrays.targets import OVERWRITTEN, parts_of
from gapless._arrays.tiles.finish_trial import TOLERATED, call_aside, differences, looks_beyond
from gapless._core import nests
from gapless._core.current import Current
from gapless._core.dtypes import Array, Shape
from gapless._core.errors import CutError
from gapless._core.sizes import MIB
from gapless._engine.link import Link
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot

_MOST_POSITIONS = 1 << 16  # of a window
_FEWEST_MARKS, _TELLING = 10, 512  # values
_FLIPS, _GATHERS = 0.01, 4  # the share that rounding may flip; how many times more is no chance
_TRIES_FOR_A_STEP = 4  # after so many, one more part passes between two tries
_STATE_FOR_A_STEP = MIB  # and one more for so much state, which a try copies three times

Seam = Mapping[Any, tuple[int, int]]
"""For each table of a part, its axis and the first row of a tile near its middle."""


@dataclass
class _Tally:
    """Of the `telling` values, which are not background, so many have differed."""

    differing: int = 0
    telling: int = 0

    def add(self, differing: Array, telling: Array) -> None:
        self.differing += int(np.count_nonzero(differing))
        self.telling += int(np.count_nonzero(telling))

    @property
    def share(self) -> float:
        return self.differing / max(1, self.telling)

    def exceeds(self, share: float) -> bool:
        return self.differing >= _FEWEST_MARKS and self.share > share


class FinishCheck:
    """In place, a refusal waits for `conclude` once a part may have been written."""

    def __init__(
        self, link: Link, cropping: Cropping, finish: Any, in_place: bool, rivals: Rivals
    ) -> None:
        self._link, self._cropping, self._finish, self._in_place = link, cropping, finish, in_place
        self._active, self._parts, self._tries, self._due = True, 0, 0, 1
        self._rivals, self._changes = rivals, 0
        self._at_edges, self._inside = _Tally(), _Tally()
        self._table_values = 0  # that have been compared
        self._belated: str | None = None

    def observe(
        self, call: Callable[[], Any], given: Any, sides: list[int], at: Current, seam: Seam | None
    ) -> Any:
        """Make the real call, on the blocks `given`. They have these `sides` along the cut axes."""
        self._parts += 1
        if not self._active or self._parts < self._due:
            return call()
        self._tries += 1
        self._due += 1 + self._tries // _TRIES_FOR_A_STEP
        with harmless(self._stop):
            keeper = Keeper(Snapshot(self._finish, muted=True), self._rivals)
            if keeper.state.unknown or self._changes == CHANGES_OF_STATE:
                raise NoTrial
            self._due += keeper.state.cost // _STATE_FOR_A_STEP
            cuts = nests.leaves(given) if seam else (b for b, _ in self._windows(given, sides))
            window = nests.refill(given, map(self._link.adapter.snapshot, cuts))
        made = call()
        with harmless(self._stop):
            if at._asked or not self._active:
                raise NoTrial
            # guard: finish-with-state-gets-no-window
            if not keeper.state.only_computes and keeper.look():
                self._changes += 1
            # guard: finish-is-tried-only-where-that-can-be-undone
            elif keeper.can_undo():
                # The extra call may refill an array that `finish` returns each time.
                made = self._link.private(made)
                # guard: extra-calls-of-finish-are-undone
                with keeper.guarding():
                    problem = self._compare(given, made, window, sides, seam)
                if problem:
                    self._refuse(looks_beyond(problem))
        return made

    def conclude(self) -> None:
        if self._belated is not None:
            raise CutError(self._belated)

    def _stop(self) -> None:
        self._active = False

    def _windows(self, result: Any, sides: list[int]) -> Iterator[tuple[Any, Shape]]:
        """Yield a view of each block's middle, and its cut axes."""
        parts, longest = parts_of(result), round(_MOST_POSITIONS ** (1 / len(sides)))
        widths = ((side, max(1, min(longest, side // 3))) for side in sides)
        middle = [slice((side - width) // 2, (side + width) // 2) for side, width in widths]
        for key, part in parts.items():
            block: Any = self._link.adopt(part)
            ndim, candidates = len(block.shape), self._cropping.candidates(key, list(parts))
            fitting = (axes for axes in candidates if lengths_along(block.shape, axes) == sides)
            distinct = {tuple(axis % ndim for axis in axes) for axes in fitting}
            if len(distinct) != 1:
                raise NoTrial
            axes = distinct.pop()
            yield block[index_along(ndim, axes, middle)], axes

    def _compare(
        self, given: Any, made: Any, window: Any, sides: list[int], seam: Seam | None
    ) -> str | None:
        """Return the difference that shows a fault, if there is one."""
        # guard: finish-is-tried-on-halves-of-a-table
        if seam:
            return self._compare_halves(made, window, seam)
        blocks, axes = zip(*self._windows(made, sides), strict=True)
        real, alone = self._download(blocks), self._finished(window)
        amid = functools.cache(functools.partial(self._in_the_parts_shape, given, window, sides))
        for leaf, (ours, theirs) in enumerate(zip(real, alone, strict=True)):
            marks = _changes(ours, theirs)
            telling, edge = marks | agreement.foreground(ours), _edge(ours.shape, axes[leaf])
            self._at_edges.add(marks & edge, telling & edge)
            self._inside.add(marks & ~edge, telling & ~edge)
            # Rounding is rare, and lies anywhere.
            usual = min(TOLERATED, _FLIPS + _GATHERS * self._inside.share)
            is_fault = self._inside.exceeds(TOLERATED) or self._at_edges.exceeds(usual)
            # guard: statistic-of-finish-is-moved
            if marks.any() and not is_fault:
                # A statistic of the window is near the part's. Amid repeats it is far off.
                moved = _Tally()
                moved.add(_changes(ours, amid()[leaf]), telling)
                is_fault = moved.exceeds(_FLIPS + _GATHERS * marks.sum() / telling.sum())
            # guard: finish-is-tried-on-real-parts
            if is_fault:
                is_random = _changes(theirs, self._finished(window)[leaf]).any()
                # guard: finish-may-round-in-another-shape
                if is_random or not _changes(ours, amid()[leaf]).any():
                    raise NoTrial
                return agreement.describe(ours, theirs, marks)
        self._active = self._at_edges.telling < _TELLING
        return None

    def _compare_halves(self, made: Any, tables: Any, seam: Seam) -> str | None:
        halves = [_half(tables, seam, is_first) for is_first in (True, False)]
        if not all(math.prod(block.shape) for half in halves for block in nests.leaves(half)):
            return None
        parts = parts_of(made)
        real, out_axes = self._download(list(parts.values())), self._cropping.out_axes.of([*parts])
        for leaf, (key, ours, *theirs) in enumerate(
            zip(parts, real, *map(self._finished, halves), strict=True)
        ):
            (axis,) = out_axes[key]
            if problem := _unlike_rows(ours, np.concatenate(theirs, axis), axis):
                if _unlike_rows(ours, self._finished(tables)[leaf], axis):
                    raise NoTrial  # it is random
                return problem
        self._table_values += sum(math.prod(block.shape) for block in nests.leaves(tables))
        self._active = self._table_values < _TELLING
        return None

    def _in_the_parts_shape(self, given: Any, window: Any, sides: list[int]) -> list[Array]:
        """Finish the window where it lay, amid repeats of its corner. It meets the same kernels."""
        link, workable = self._link, self._link.adapter.workable
        part = nests.map_leaves(lambda block: link.allocate(*link.adapter.layout(block)), given)
        blocks = nests.leaves(part), self._windows(part, sides), nests.leaves(window)
        for block, (middle, axes), own in zip(*blocks, strict=True):
            corner = index_along(len(own.shape), axes, [slice(1)] * len(axes))
            workable(block)[...] = workable(own)[corner]
            workable(middle)[...] = workable(own)
        made = call_aside(link, self._finish, part)
        return self._download([block for block, _ in self._windows(made, sides)])

    def _refuse(self, message: str) -> None:
        # guard: finish-in-place-is-refused-only-at-the-end
        if not self._in_place or self._parts == 1:
            raise CutError(message)
        self._belated = f"{message} {OVERWRITTEN}"
        self._stop()

    def _finished(self, window: Any) -> list[Array]:
        copy = nests.map_leaves(self._link.adapter.snapshot, window)
        made = call_aside(self._link, self._finish, copy)
        return self._download(list(parts_of(made).values()))

    def _download(self, arrays: Sequence[Any]) -> list[Array]:
        return list(map(np.array, Download(self._link, list(arrays)).wait()))


def _changes(first: Array, second: Array) -> Array:
    """Do as `differences` does, but let no pedestal hide them. Another kernel may show here."""
    marks = differences(first, second)
    beyond = agreement.apart(first, second, agreement.rounding([first.dtype]))
    if agreement.epsilon(first.dtype) and beyond.any():
        values = [agreement.numbers(array) for array in (first, second)]
        level = np.median(np.nan_to_num(values[0].real))
        with np.errstate(all="ignore"):
            # guard: pedestal-hides-no-fault-of-finish
            marks |= beyond & differences(*(array - level for array in values))
    return marks


def _half(tables: Any, seam: Seam, is_first: bool) -> Any:
    blocks = []
    for key, block in parts_of(tables).items():
        axis, row = seam[key]
        rows = slice(row) if is_first else slice(row, None)
        blocks.append(block[index_along(len(block.shape), [axis], [rows])])
    return nests.refill(tables, blocks)


def _unlike_rows(first: Array, second: Array, axis: int) -> str | None:
    rows, others = first.shape[axis], second.shape[axis]
    if rows != others:
        # Rounding may turn a close call of a filter.
        is_close = abs(rows - others) <= max(1, _FLIPS * rows)
        return None if is_close else f"{rows} rows against {others}"
    marks = differences(first, second)
    many = np.any(np.count_nonzero(marks, axis) > max(_FEWEST_MARKS, TOLERATED * rows))  # a column
    return agreement.describe(first, second, marks) if many else None


def _edge(shape: Shape, axes: Shape) -> Array:
    marks = np.ones(shape, bool)
    marks[index_along(len(shape), axes, [slice(1, -1)] * len(axes))] = False
    return marks
