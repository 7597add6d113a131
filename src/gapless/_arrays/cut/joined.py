"""`map`'s comparison: the results of a chunk's parts are cropped and joined."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.comparisons import (
    EDGE,
    GLANCE,
    LONGEST_GLANCE,
    Comparison,
    Finding,
    Glance,
    shapes,
)
from gapless._arrays.cut.trials import NoTrial, Result, Sample, Trials, take, thinned
from gapless._arrays.cut.windows import Pieces, Window
from gapless._core import nests
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

# A maximum or a threshold often agrees at one value by luck. So many must have lain at a cut.
_VALUES_AT_CUTS = 32
_NEAR = 4096  # rows on each side of such a cut

Reading = Callable[[list[Array], list[Array], list[Array]], Finding]
"""Judges a glance, given the leaves of the chunk's result, of the windows', and the inputs."""


class Joined(Comparison):
    """For `map`. `axes` has, for each leaf, the axis along which it is joined."""

    def __init__(
        self, trials: Trials, sample: Sample, number: int, axes: Sequence[int], one_shape: bool
    ) -> None:
        super().__init__(trials, sample, number)
        span, plan = self._span, sample.chunk.plan
        self._axes, self._trims = axes, plan.trims
        length = span.cut.trim(span.extent, plan.crop).length
        pairs = zip(sample.result.leaves, axes, strict=True)
        self._aligned = [leaf.shape[axis] == length for leaf, axis in pairs]
        if plan.trims and not all(self._aligned):
            raise NoTrial  # the sink says why it cannot be cropped
        # At the array's end, rows behind the window would stand where `fn` should see none.
        self._one_shape = one_shape and all(self._aligned) and span.extent.high == span.cut.high
        self._whole: list[Array] = []
        narrowest = min(math.prod(leaf.shape) // max(1, length) for leaf in sample.result.leaves)
        self._cuts = -(-_VALUES_AT_CUTS // max(1, narrowest))

    def glance(self, place: int) -> Glance:
        span, width = self._span, self._rows_for(GLANCE)
        if not all(self._aligned):
            return self._glance_at_parts(place, span.width(min(width, LONGEST_GLANCE, place)))
        # guard: narrow-rows-get-many-cuts
        scattered = span.scattered(place, width, self._cuts) if self._cuts > 1 else None
        windows = [scattered or span.window(place, min(span.length, place + width))]
        if not scattered and place + width + span.cut.high >= span.length:
            # That window ends with the chunk, and so tells nothing of what `fn` needs ahead.
            windows.append(span.window(max(0, place - width), place))
        filled = list(map(span.filled, windows))

        def second_look() -> Finding:
            # In a chunk of the same shape the rows meet the same kernels. They move to its front,
            # or a taper would pass, which is flat in the middle.
            # guard: second-look-moves-the-rows
            return self._glance_through(filled, place, self._read_glance).finding()

        def read(whole: list[Array], parts: list[Array], inputs: list[Array]) -> Finding:
            finding = self._read_glance(whole, parts, inputs)
            # guard: gross-difference-gets-no-second-look
            slight = finding.fault and all(map(symptoms.are_close, whole, parts))
            return finding._replace(second_look=second_look) if slight else finding

        return self._glance_through(filled if self._one_shape else windows, place, read)

    def _glance_through(self, windows: list[Window], place: int, read: Reading) -> Glance:
        if windows[0].pieces:
            return self._glance_at_pieces(windows[0], place, read)
        span, theirs, ours = self._span, [], []
        for window in windows:
            most = max(1, 4 * GLANCE // (window.core.stop - window.core.start))
            theirs += self._thinned(
                self._cropped(self._sample.result, span.whole, window.core), most
            )
            ours += self._thinned(self._cropped(self._on(window), window), most)
        arrays = [theirs, ours, self._inputs_near(place)]
        return Glance(self._trials.start_download(arrays), read)

    def _glance_at_pieces(self, window: Window, place: int, read: Reading) -> Glance:
        assert window.pieces is not None
        span, trials, kept = self._span, self._trials, window.kept
        count, period, rows = window.pieces.periods, *map(span.cut.scaled, window.pieces[1:])
        cores = Pieces(count, period, kept.stop - kept.start)
        among = slice(window.core.start, window.core.start + count * period)
        pairs = zip(self._cropped(self._sample.result, span.whole, among), self._axes, strict=True)
        theirs = [trials.picked(leaf, axis, cores) for leaf, axis in pairs]
        pairs = zip(self._on(window).leaves, self._axes, strict=True)
        ours = [take(leaf, axis, slice(count * rows)) for leaf, axis in pairs]
        at = np.add.outer(np.arange(count) * rows, np.arange(kept.start, kept.stop)).reshape(-1)

        def crop(whole: list[Array], joined: list[Array], inputs: list[Array]) -> Finding:
            pairs = zip(joined, self._axes, strict=True)
            parts = [array.take(at[at < array.shape[axis]], axis) for array, axis in pairs]
            return read(whole, parts, inputs)

        most = max(1, 4 * GLANCE // len(at))
        arrays = [self._thinned(theirs, most), self._thinned(ours, most), self._inputs_near(place)]
        return Glance(trials.start_download(arrays), crop)

    def _glance_at_parts(self, place: int, width: int) -> Glance:
        results = [self._thinned(r.leaves, GLANCE) for r in self._around(place, width)]

        def read(whole: list[Array], first: Any, second: Any, inputs: Any) -> Finding:
            return self._read_glance(whole, self._joined(first, second), inputs)

        return Glance(self._trials.start_download([*results, self._inputs_near(place)]), read)

    def _read_glance(self, whole: list[Array], parts: Any, inputs: list[Array]) -> Finding:
        for leaf, (a, b) in enumerate(zip(whole, parts, strict=True)):
            if b is None or a.shape != b.shape or symptoms.beyond_rounding(a, b, inputs).any():
                return Finding(fault=(leaf, ""))
        if not any(agreement.changes_along(array, self._axis).any() for array in inputs):
            return Finding()
        first = enumerate(whole[: len(self._axes)])
        return Finding(frozenset(leaf for leaf, array in first if not agreement.is_uniform(array)))

    def _places(self) -> list[int]:
        span = self._span
        self._whole = self._trials.download(self._cropped(self._sample.result, span.whole))
        if not all(self._aligned) or span.cut.scale != 1:
            return span.places()
        pairs = zip(self._whole, self._axes, strict=True)
        telling = np.logical_or.reduce([symptoms.telling_places(*pair) for pair in pairs])
        return span.places(telling) or span.places()

    def _compare(self, place: int) -> Finding:
        span, inputs = self._span, self._inputs()
        parts = self._parts(place, span.shifted if self._one_shape else span.window)
        masked, proven = None, set()
        for leaf, (whole, axis) in enumerate(zip(self._whole, self._axes, strict=True)):
            joined = parts[leaf]
            if joined is None or joined.shape != whole.shape:
                if not self._differs_by_chance(whole, joined, place):
                    return Finding(fault=(leaf, shapes(whole, joined)))
            elif symptoms.beyond_rounding(whole, joined, inputs).any():
                marks, at = None, span.cut.scaled(place) if self._aligned[leaf] else None
                if at is not None and all(self._aligned):
                    masked = masked or self._parts(place, span.masked)
                    marks = symptoms.reaches_across(whole, masked[leaf], inputs, axis, at)
                if marks is None:
                    marks = symptoms.follows_position(whole, joined, inputs, axis, at)
                if marks is None and not all(self._aligned):
                    marks = self._if_tiny_windows_differ(whole, joined, inputs, place)
                if marks is not None or self._drifts(leaf, place, inputs):
                    shown = symptoms.beyond_rounding(whole, joined, inputs)
                    return Finding(fault=(leaf, agreement.describe(whole, joined, shown)))
            if self._varies_near(whole, axis, place / span.length):
                proven.add(leaf)
        # guard: lucky-agreement-is-tried-on-other-rows
        fault = self._fault_on_other_rows(place, inputs) if proven and self._cuts > 1 else None
        return Finding(fault=fault) if fault else Finding(frozenset(proven))

    def _drifts(self, leaf: int, place: int, inputs: list[Array]) -> bool:
        span, whole, axis = self._span, self._whole[leaf], self._axes[leaf]
        if not all(self._aligned) or not agreement.epsilon(whole.dtype):
            return False
        # At the array's end, `fn` should see no rows behind the last.
        window = span.shifted(place, max(place, span.length - span.cut.high + span.extent.high))
        moved = self._trials.download(self._cropped(self._on(window), window)[leaf])
        # guard: slight-drift-is-a-fault
        return symptoms.drifts(whole, take(whole, axis, window.core), moved, inputs)

    def _fault_on_other_rows(self, place: int, inputs: list[Array]) -> tuple[int, str] | None:
        """Cut windows that start later at the same place, so that a period stays whole."""
        span, trials = self._span, self._trials
        if not all(self._aligned):
            return None
        with contextlib.suppress(Exception):  # `fn` may take only some lengths
            if self.glance(span.places()[0]).finding().fault is None:
                return None
        starts, behind = span.moved(place, _NEAR, self._cuts)
        window, at = span.shifted if self._one_shape else span.window, span.cut.scaled(place)
        near = slice(max(0, at - _NEAR), None)

        def rows(start: int, stop: int, part: slice) -> list[Array]:
            one = window(start, stop)
            return list(trials.download(self._cropped(self._on(one), one, part)))

        wholes, joins = list[Any](), list[Any]()
        try:
            for start in starts:
                cut, stop = start + place, start + place + behind
                wholes.append(rows(start, stop, near))
                joins.append(self._joined(rows(start, cut, near), rows(cut, stop, slice(None))))
        except Exception:
            return None
        for leaf, axis in enumerate(self._axes if starts else ()):
            a, b = (np.stack([one[leaf] for one in all_], -1) for all_ in (wholes, joins))
            marks = symptoms.recurs(a, b, inputs, axis % (a.ndim - 1), at - near.start)
            if marks is not None:
                return leaf, agreement.describe(a, b, marks)
        return None

    def agrees_after(self, after: Callable[[Any], Any]) -> bool:
        """Tell whether the chunk and its parts agree once `after` has had them."""
        span, trials, inputs = self._span, self._trials, self._inputs()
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

    def repeats_with_chunk(self) -> bool:
        """Tell whether `fn` works in periods as long as the chunk, as `x[::4]` does on 4 rows.

        No shorter call can tell that from `x[:1]`. So it gets two chunks in one, as a last resort.
        """
        span, trials, axis = self._span, self._trials, self._axis
        whole_step = span.extent.length == span.length == span.cut.step
        if all(self._aligned) or self._trims or not whole_step:
            return False

        def agrees(window: Window) -> bool:
            other = trials.windowed(self._sample, self._number, window)
            pairs = zip(self._sample.inputs, other, strict=True)
            both = trials.call([trials.join(axis, *pair) for pair in pairs])
            whole, second = trials.download([both.leaves, trials.call(other).leaves])
            return all(
                b is not None and agreement.difference(a, b, self._inputs()) is None
                for a, b in zip(whole, self._joined(self._whole, second), strict=True)
            )

        # The chunk twice shows another period, but has the same mean. Its ends, repeated, do not.
        seconds = span.whole, span.shifted(0, 1), span.shifted(span.length - 1, span.length)
        try:
            return all(map(agrees, seconds))
        except Exception:
            return False  # `fn` may refuse that length, or find no room for it

    def _differs_by_chance(self, whole: Array, joined: Array | None, place: int) -> bool:
        """Rounding may carry a few of many elements over the threshold that selects them."""
        if joined is None or abs(joined.size - whole.size) > whole.size // 100:
            return False
        return any(g.finding().proven for g in self._in_tiny_windows(place, self._glance_at_parts))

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
        windows = window(0, place), window(place, self._span.length)
        return self._joined(
            *(self._trials.download(self._cropped(self._on(w), w)) for w in windows)
        )

    def _joined(self, first: list[Array], second: list[Array]) -> list[Array | None]:
        triples = zip(first, second, self._axes, strict=True)
        return [
            np.concatenate([a, b], axis) if _across(a, axis) == _across(b, axis) else None
            for a, b, axis in triples
        ]

    def _cropped(self, result: Result, window: Window, part: slice = slice(None)) -> list[Any]:
        kept = window.kept if self._trims or window.front or window.back else slice(None)
        pairs = zip(result.leaves, self._axes, strict=True)
        return [take(take(leaf, axis, kept), axis, part) for leaf, axis in pairs]

    def _thinned(self, leaves: list[Any], most: int) -> list[Any]:
        return [thinned(leaf, most, axis) for leaf, axis in zip(leaves, self._axes, strict=True)]

    @staticmethod
    def _varies_near(whole: Array, axis: int, fraction: float) -> bool:
        middle = round(whole.shape[axis] * fraction)
        near = take(whole, axis, slice(max(0, middle - EDGE), middle + EDGE))
        return bool(agreement.changes_along(near, axis).any())


def _across(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(np.moveaxis(array, axis, 0).shape[1:])
