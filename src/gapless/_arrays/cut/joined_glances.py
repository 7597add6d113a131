"""`map`'s glances: a few rows of a chunk's result, beside the result of those rows alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.comparisons import (
    GLANCE,
    LONGEST_GLANCE,
    MOST_WINDOWS,
    VALUES_AT_CUTS,
    Comparison,
    Fault,
    Finding,
    Glance,
    Results,
)
from gapless._arrays.cut.trials import Result, Sample, Trials, take, thinned
from gapless._arrays.cut.windows import Pieces, Window
from gapless._arrays.harmless import NoTrial
from gapless._core.dtypes import Array
from gapless._frameworks import agreement

Reading = Callable[[list[Array], list[Array], list[Array]], Finding]
"""Judges a glance, given the leaves of the chunk's result, of the windows', and the inputs."""


class JoinedGlances(Comparison):
    """`axes` has, for each leaf, the axis along which it is joined."""

    def __init__(
        self, trials: Trials, sample: Sample, number: int, seams: bool, axes: Sequence[int],
        one_shape: bool,
    ) -> None:  # fmt: skip
        super().__init__(trials, sample, number, seams)
        span, plan = self._span, sample.chunk.plan
        self._axes, self._trims = axes, plan.trims
        length = sample.chunk.trim(number).length
        pairs = zip(sample.result.leaves, axes, strict=True)
        self._aligned = [leaf.shape[axis] == length for leaf, axis in pairs]
        if plan.trims and not all(self._aligned):
            raise NoTrial  # the sink says why it cannot be cropped
        # At the array's end, rows behind the window would stand where `fn` should see none.
        self._one_shape = one_shape and all(self._aligned) and span.extent.high == span.cut.high
        sizes = (math.prod(leaf.shape) // max(1, length) for leaf in sample.result.leaves)
        self._narrowest = min(sizes)

    @property
    def _cuts(self) -> int:
        return -(-VALUES_AT_CUTS // max(1, min(self._narrowest, self._variety)))

    @property
    def _is_discrete(self) -> bool:
        return not {"b", "i", "u"}.isdisjoint(map(self._trials.kind_of, self._sample.result.leaves))

    def _glance(self, place: int) -> Glance:
        span, width = self._span, self._rows_for(GLANCE, self._row_size)
        if not all(self._aligned):
            glance = self._glance_at_parts(place, span.width(min(width, LONGEST_GLANCE, place)))
            wrong = any(map(self._miscount, self._at_many_cuts(place)))
            return glance._replace(read=lambda *_: Finding(fault=(0, ""))) if wrong else glance
        # A window that begins with the chunk does not move when it is put at the front.
        # guard: glance-begins-behind-the-halo
        place = place if span.window(place, span.length).rows.start else span.further(place)
        # guard: narrow-rows-get-many-cuts
        scattered = span.scattered(place, width, self._cuts) if self._cuts > 1 else None
        windows = [scattered or span.window(place, min(span.length, place + width))]
        if scattered and not self._seams:
            windows = span.apart(scattered)[:MOST_WINDOWS]
        elif scattered and scattered.pieces and self._is_discrete:
            # A statistic of these rows alone may be too near the chunk's to flip any of them.
            # guard: glance-at-a-mask-moves-the-statistic
            windows = [scattered._replace(back=scattered.pieces.periods * scattered.pieces.rows)]
        elif not scattered and place + width + span.cut.high >= span.length:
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
            axis = self._axes[leaf % len(self._axes)]
            if b is None or a.shape != b.shape or symptoms.suspect(a, b, inputs, axis).any():
                return Finding(fault=(leaf, ""))
        if not any(agreement.varies_along(array, self._axis) for array in inputs):
            return Finding()
        uniform = np.reshape(list(map(agreement.is_uniform, whole)), (-1, len(self._axes)))
        # A leaf must vary in most of the windows.
        proven = frozenset(np.flatnonzero(uniform.mean(0) < 0.5).tolist())
        # Rows that are wide enough to need no more than one cut are few in a glance.
        seen = (inputs[0], self._axis) if self._cuts == 1 else (whole[0], self._axes[0])
        # Of a small chunk, the glance may hold the very maximum that `fn` divides by.
        large = self._span.length * self._variety >= 64 * GLANCE
        return Finding(proven, rough=large and not self._counts and symptoms.is_rough(*seen))

    @property
    def _counts(self) -> bool:
        return not all(self._aligned)

    def _miscount(self, results: Results) -> Fault | None:
        for leaf, axis in enumerate(self._axes):
            whole, first, second = (result.leaves[leaf].shape[axis] for result in results)
            if whole != first + second:
                return leaf, f"length {whole} against {first + second}"
        return None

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


def _across(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(np.moveaxis(array, axis, 0).shape[1:])
