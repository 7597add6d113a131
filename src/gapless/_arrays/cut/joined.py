"""`map`'s comparison: the results of a chunk's parts are cropped and joined."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gapless._arrays.cut import detail, own_noise, symptoms
from gapless._arrays.cut.comparisons import (
    EDGE,
    GLANCE,
    LONGEST_PERIOD,
    Fault,
    Finding,
    Results,
    Seen,
    shapes,
)
from gapless._arrays.cut.joined_glances import JoinedGlances
from gapless._arrays.cut.trials import Result, take
from gapless._arrays.cut.windows import Window
from gapless._core import nests
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

_NEAR = 4096  # rows on each side of a cut that is tried on other rows
_FEWEST_MOVED = 8
_FEWEST_ALIKE, _MOSTLY = 10, 0.6  # of the values that differ, which must do so in a whole chunk too
_COMMON = 0.1  # a greater share of values than rounding flips
_NO_ROUNDING = 16  # so many floats do not differ by just the same again in another shape


class Joined(JoinedGlances):
    _by_position = False
    """Whether it has differed where the rows around made no difference."""
    _reaches_far = False

    @functools.cached_property
    def _whole(self) -> list[Array]:
        """The chunk's result on the host."""
        return list(self._trials.download(self._cropped(self._sample.result, self._span.whole)))

    def in_parts(self, places: Sequence[int]) -> tuple[list[Any], list[Any]]:
        span = self._span
        each = (self._cropped(self._on(window), window) for window in span.parts(places))
        parts = zip(self._axes, *each, strict=True)
        whole = self._trials.keep(self._cropped(self._sample.result, span.whole)).leaves
        return whole, [self._trials.join(*leaf) for leaf in parts]

    def _shows_again(self, place: int, seen: Seen) -> bool:
        span, parts = self._span, self._parts(place, self._span.window)
        if any(lost := _lost(seen.whole, seen.sides)):
            return lost == _lost(self._whole, parts)
        if not all(self._aligned):
            return self._compare_further(place).fault is not None
        at, width, inputs = span.cut.scaled(place), span.cut.scaled(seen.width), self._inputs
        for leaf, axis in enumerate(self._axes):
            whole, joined, skip = self._whole[leaf], parts[leaf], max(0, width - at)
            rows = slice(at - width + skip, at - width + seen.whole[leaf].shape[axis])
            here = take(whole, axis, rows), take(joined, axis, rows)
            there = (
                take(seen.whole[leaf], axis, slice(skip, None)),
                take(seen.sides[leaf], axis, slice(skip, None)),
            )
            exactly = symptoms.differ_alike(there, here, inputs, axis, 0.0)
            # guard: rounding-never-repeats-itself
            if exactly >= _NO_ROUNDING and agreement.epsilon(whole.dtype):
                return True
            # guard: border-must-differ-alike-in-a-chunk
            if symptoms.differ_alike(there, here, inputs, axis, 0.25):
                marks = symptoms.suspect(whole, joined, inputs, axis)
                # guard: rare-fault-counts-at-a-real-cut
                is_rare = symptoms.lies_near(marks, axis, at, width)
                return is_rare or self._compare_further(place).fault is not None
        return False

    def _findings(self) -> Iterator[tuple[int, Finding]]:
        yield from super()._findings()
        # On sparse data no telling place may keep a period whole. But what goes by position alone
        # shows in all the rows behind a cut, so any place tells. For a statistic any does that
        # has events on both sides.
        # guard: period-of-sparse-data-is-no-fault
        for place in filter(self._tells_after_all, self._span.places()):
            with contextlib.suppress(Exception):  # `fn` may take only some lengths
                if place not in self._tried:
                    yield place, self._compare_further(place)

    def _tells_after_all(self, place: int) -> bool:
        if self._by_position or not self._reaches_far:
            return self._by_position
        at = self._span.cut.scaled(place)
        # guard: blank-side-excuses-no-statistic
        return all(
            agreement.varies_along(side, axis)
            for whole, axis in zip(self._whole, self._axes, strict=True)
            for side in np.split(whole, [at], axis)
        )

    def _places(self) -> list[int]:
        span = self._span
        if not all(self._aligned) or span.cut.scale != 1:
            return span.places()
        pairs = zip(self._whole, self._axes, strict=True)
        telling = np.logical_or.reduce([symptoms.telling_places(*pair) for pair in pairs])
        return span.places(telling) or span.places()

    def compare(self, place: int) -> Finding:
        span, inputs = self._span, self._inputs
        sides = self._sides(place, span.shifted if self._one_shape else span.window)
        parts = self._joined(*sides)
        masked, proven, rounded = None, set(), False
        for leaf, (whole, axis) in enumerate(zip(self._whole, self._axes, strict=True)):
            joined = parts[leaf]
            if joined is None or joined.shape != whole.shape:
                if not self._differs_by_chance(whole, joined, place):
                    return Finding(fault=(leaf, shapes(whole, joined)))
            elif (shown := symptoms.suspect(whole, joined, inputs, axis)).any():
                marks, at = None, span.cut.scaled(place) if self._aligned[leaf] else None
                if at is not None and all(self._aligned):
                    masked = masked or self._parts(place, span.masked)
                    marks = self._reached(leaf, masked, place)
                    self._by_position = marks is None
                    # guard: statistic-of-blocks-shows-at-any-place
                    self._reaches_far |= marks is not None and not symptoms.gathers(marks, axis, at)
                if marks is None:
                    marks = symptoms.follows_position(whole, joined, inputs, axis, at)
                if marks is None and not all(self._aligned):
                    marks = self._if_tiny_windows_differ(whole, joined, inputs, place)
                selects = marks is None and not all(self._aligned) and self._is_no_chance(place)
                seam = sides[0][leaf].shape[axis]
                is_fault = marks is not None or selects or self._drifts(leaf, place, inputs)
                # guard: rounding-does-not-stay-in-the-usual-shape
                if is_fault or self._stays_in_the_usual_shape(leaf, place, seam, joined, shown):
                    return Finding(fault=(leaf, agreement.describe(whole, joined, shown)))
                rounded = True
            if self._varies_near(whole, axis, place / span.length):
                proven.add(leaf)
        return Finding(frozenset(proven), rounded=rounded)

    def _compare_further(self, place: int) -> Finding:
        finding, sooner = self.compare(place), self._span.sooner(place)
        # guard: lucky-agreement-is-tried-on-other-rows
        fault = self._fault_on_other_rows(sooner, self._inputs) if finding.proven else None
        return Finding(fault=fault) if fault else finding

    def mixes(self, place: int) -> bool:
        may_mix = self.may_mix(place)
        if not (may_mix and all(self._aligned)):
            return may_mix
        masked = self._parts(place, self._span.masked)
        return any(self._reached(leaf, masked, place) is not None for leaf in range(len(masked)))

    def may_mix(self, place: int) -> bool:
        span, trials, result = self._span, self._trials, self._sample.result
        if not all(self._aligned):
            first, second, shared = map(_sizes, self._overlapping(place))
            return any(map(symptoms.do_not_add_up, first + second, _sizes(result) + shared))

        def differs(window: Window) -> list[Any]:
            own = self._cropped(result, span.whole, window.core)
            return list(map(trials.differs, self._cropped(self._on(window), window), own))

        windows = span.masked(0, place), span.masked(place, span.length)
        return bool(np.any(trials.download(list(map(differs, windows)))))

    def _reached(self, leaf: int, masked: list[Any], place: int) -> Array | None:
        whole, axis, at = self._whole[leaf], self._axes[leaf], self._span.cut.scaled(place)
        # guard: repeated-flip-is-one-flip
        by_sign = not self._has_repeats
        given = whole, masked[leaf], self._inputs, axis, at
        marks = symptoms.reaches_across(*given, by_sign)
        if marks is None and agreement.epsilon(whole.dtype):
            return symptoms.reaches_across_in_detail(*given)
        return marks

    def _stays_in_the_usual_shape(
        self, leaf: int, place: int, seam: int, parts: Array, shown: Array
    ) -> bool:
        """Tell whether the parts differ as `shown` with their cut at the end of a whole chunk, too.

        That has the chunk's own kernels. But with a halo, `fn` may be a transform or a running sum.
        So the first part, which has moved, must then differ by the same amounts.
        """
        span, axis, whole, inputs = self._span, self._axes[leaf], self._whole[leaf], self._inputs

        def again(window: Window, rows: slice) -> Array:
            result = self._on(window)
            leaves = self._cropped(result, window) if all(self._aligned) else result.leaves
            return np.asarray(self._trials.download(take(leaves[leaf], axis, rows)))

        if span.has_halo:
            shown = detail.beyond_its_column(shown, whole, parts, inputs, axis)
        if self._has_repeats or not seam:
            return False
        # guard: flips-are-not-tried-in-the-usual-shape
        crowds = symptoms.crowds(whole, parts, shown, axis, seam)
        # guard: signal-on-a-pedestal-is-tried-in-the-usual-shape
        if not (crowds or self._seems_resampled(leaf, place, seam, shown)):
            return False
        first = again(span.at_the_end(place), slice(-seam, None))
        if span.has_halo and first.shape[axis] == seam:
            real, short = (take(array, axis, slice(seam)) for array in (whole, parts))
            alike = symptoms.differ_alike((real, short), (real, first), inputs, axis, 0.25)
            return alike >= _FEWEST_ALIKE
        second = again(span.shifted(place, span.length), slice(whole.shape[axis] - seam))
        both = np.concatenate([first, second], axis)
        if both.shape != whole.shape:
            return False
        return bool(symptoms.suspect(whole, both, inputs, axis)[shown].mean() > _MOSTLY)

    def _seems_resampled(self, leaf: int, place: int, seam: int, shown: Array) -> bool:
        """A signal has few values at a cut. They alone differ, or else many behind them do too."""
        if self._aligned[leaf]:
            return False
        behind = take(shown, self._axes[leaf], slice(seam, None))
        if np.count_nonzero(behind) <= _COMMON * behind.size:
            # guard: filter-before-decimation-needs-a-halo
            return symptoms.gathers(shown, self._axes[leaf], seam)

        def agrees(place: int, width: int) -> bool:
            both, *halves = self._trials.download([r.leaves for r in self._around(place, width)])
            whole, parts = both[leaf], self._joined(*halves)[leaf]
            return whole.size > 0 and self._are_alike(whole, parts, self._axes[leaf])

        # guard: bins-of-a-running-sum-may-round
        return not any(self._in_tiny_windows(place, agrees))

    def _drifts(self, leaf: int, place: int, inputs: list[Array]) -> bool:
        span, whole, axis = self._span, self._whole[leaf], self._axes[leaf]
        if not all(self._aligned) or not agreement.epsilon(whole.dtype):
            return False
        # guard: drift-is-tried-far-from-the-front
        place = span.further(place)
        # At the array's end, `fn` should see no rows behind the last.
        window = span.shifted(place, max(place, span.length - span.cut.high + span.extent.high))
        moved = self._trials.download(self._cropped(self._on(window), window)[leaf])
        part = take(whole, axis, window.core)
        # guard: slight-drift-is-a-fault
        drifts = symptoms.drifts(whole, part, moved, inputs)
        # guard: slight-shift-is-a-fault
        return drifts or symptoms.slides(part, moved)

    def _fault_on_other_rows(self, place: int, inputs: list[Array]) -> Fault | None:
        span, trials = self._span, self._trials
        if not all(self._aligned):
            return None
        with contextlib.suppress(Exception):  # `fn` may take only some lengths
            if self.glance(span.places()[0]).finding().fault is None:
                return None
        windows = span.moved(place, _NEAR, max(_FEWEST_MOVED, self._cuts))
        window, at = span.shifted if self._one_shape else span.window, span.cut.scaled(place)
        near, most = slice(max(0, at - _NEAR), None), max(1, 4 * GLANCE // min(at, _NEAR))

        def rows(start: int, stop: int, part: slice) -> list[Array]:
            one = window(start, stop)
            cropped = self._cropped(self._on(one), one, part)
            return list(trials.download(self._thinned(cropped, most)))

        wholes, joins = list[Any](), list[Any]()
        try:
            for start, cut, stop in windows:
                wholes.append(rows(start, stop, near))
                joins.append(self._joined(rows(start, cut, near), rows(cut, stop, slice(None))))
        except Exception:
            return None
        for leaf, axis in enumerate(self._axes if windows else ()):
            a, b = (np.stack([one[leaf] for one in side], -1) for side in (wholes, joins))
            marks = symptoms.recurs(a, b, inputs, axis % (a.ndim - 1), at - near.start)
            if marks is not None:
                return leaf, agreement.describe(a, b, marks)
        return None

    def amplifies_rounding(self, places: Sequence[int] = ()) -> bool:
        """Tell whether the chunk differs from its parts, and only by noise that is `fn`'s own."""
        span, trials, differs = self._span, self._trials, False
        if span.length < own_noise.FEWEST_ROWS:
            return False
        try:
            rows = [own_noise.stirred(trials, block, self._axis) for block in self._sample.inputs]
            again = trials.download(self._cropped(trials.call(rows), span.whole))
            for place in [*self._tried, *places]:
                joined = self._parts(place, span.shifted if self._one_shape else span.window)
                leaves = zip(self._whole, joined, again, self._axes, strict=True)
                for whole, parts, other, axis in leaves:
                    if self._are_alike(whole, parts, axis):
                        continue
                    if not own_noise.explains(whole, parts, other, axis):
                        return False
                    differs = True
        except Exception:
            return False  # `fn` may want its rows in order, and the parts may not join
        return differs

    def agrees_after(self, after: Callable[[Any], Any]) -> bool:
        """Tell whether the chunk and its parts agree once `after` has had them."""
        span, trials, inputs = self._span, self._trials, self._inputs
        place = span.places()[0]

        def finished(window: Window) -> list[Array]:
            arrays = trials.download(self._cropped(self._on(window), window))
            given = nests.refill(self._sample.result.form, map(trials.link.adapter.present, arrays))
            return [np.asarray(leaf) for leaf in nests.leaves(after(given))]

        def agrees(whole: Array, first: Array, second: Array) -> bool:
            return any(
                agreement.difference(whole, np.concatenate([first, second], axis), inputs) is None
                for axis in range(whole.ndim)
                if first.shape[axis] + second.shape[axis] == whole.shape[axis]
            )

        window = span.shifted if self._one_shape else span.window
        windows = span.whole, window(0, place), window(place, span.length)
        return all(map(agrees, *map(finished, windows)))

    @property
    def _may_repeat(self) -> bool:
        return not self._trims and (self._counts or self._span.length <= LONGEST_PERIOD)

    def _agree(self, results: Results) -> bool:
        whole, *parts = self._trials.download([result.leaves for result in results])
        return all(map(self._are_alike, whole, self._joined(*parts), self._axes))

    def _differs_by_chance(self, whole: Array, joined: Array | None, place: int) -> bool:
        """Rounding may carry a few of many elements over the threshold that selects them."""
        if joined is None or abs(joined.size - whole.size) > whole.size // 100:
            return False
        glances = self._in_tiny_windows(place, self._glance_at_parts)
        return any(g.finding().proven for g in glances) and not self._is_no_chance(place)

    def _if_tiny_windows_differ(
        self, whole: Array, joined: Array, inputs: list[Array], place: int
    ) -> Array | None:
        """Without a length to go by, nothing can be masked. But a fault grows in a small window."""

        def differs(place: int, width: int) -> bool:
            both, *halves = self._trials.download([r.leaves for r in self._around(place, width)])
            return any(
                symptoms.follows_position(a, b, inputs, axis, None) is not None
                for a, b, axis in zip(both, self._joined(*halves), self._axes, strict=True)
                if b is not None and a.shape == b.shape
            )

        differed = self._in_tiny_windows(place, differs)
        gross = differed and all(differed)
        return symptoms.beyond_rounding(whole, joined, inputs) if gross else None

    def _parts(self, place: int, window: Callable[[int, int], Window]) -> list[Any]:
        return self._joined(*self._sides(place, window))

    def _sides(self, place: int, window: Callable[[int, int], Window]) -> list[list[Array]]:
        windows = window(0, place), window(place, self._span.length)
        return [self._trials.download(self._cropped(self._on(w), w)) for w in windows]

    @staticmethod
    def _varies_near(whole: Array, axis: int, fraction: float) -> bool:
        middle = round(whole.shape[axis] * fraction)
        near = take(whole, axis, slice(max(0, middle - EDGE), middle + EDGE))
        return agreement.varies_along(near, axis)


def _sizes(result: Result) -> Array:
    return np.array([math.prod(leaf.shape) for leaf in result.leaves])


def _lost(whole: list[Array], parts: list[Array]) -> list[int]:
    return [a.size - b.size for a, b in zip(whole, parts, strict=True)]
