"""The first look at some borders: few calls, and a comparison of bytes on the device."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.comparisons import Fault, Seen, shapes
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.trials import Sample, Trials, take
from gapless._core.dtypes import Array
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot


class Doubt(NamedTuple):
    borders: list[Border]
    """Something differs in one of them."""
    is_slight: bool = False
    """Whether a real result differs by no more than another kernel could explain."""
    is_gross: bool = False
    """Whether it differs by more, and in many places. Or a count or a length does, by much."""


class _Probe(NamedTuple):
    """A border's result in one piece, and that of its sides, on the device."""

    border: Border
    whole: list[Any]
    sides: list[Any]


class Probes:
    """Making it calls `fn`, and does not wait for the device. `axes` are those of the results."""

    def __init__(
        self, trials: Trials, borders: Borders, examiner: Examiner, state: Snapshot,
        waiting: Iterable[Border], axes: list[int],
    ) -> None:  # fmt: skip
        self._trials, self._borders, self._axes = trials, borders, axes
        self._probes: list[_Probe] = []
        for border in waiting:
            sample = border.sample(trials.call(border.inputs))
            if border.results is not None:
                pair = self._cores(border, sample), border.results
            else:
                comparison = examiner.comparison(sample, borders.number, state)
                pair = comparison.in_parts(borders.cuts_in(border))
            self._probes.append(_Probe(border, *pair))
        flags = [list(map(trials.differs, probe.whole, probe.sides)) for probe in self._probes]
        self._flags = trials.start_download(flags)

    @property
    def have_arrived(self) -> bool:
        return self._flags.done

    def cancel(self) -> None:
        self._flags.cancel()

    def doubted(self) -> Iterator[Doubt]:
        for probe, flags in zip(self._probes, self._flags.wait(), strict=True):
            pairs = zip(probe.whole, probe.sides, strict=True)
            if any(flags) or any(np.shape(a) != np.shape(b) for a, b in pairs):
                yield from self._beyond_rounding(probe)

    def _cores(self, border: Border, sample: Sample) -> list[Any]:
        borders, cut = self._borders, self._borders.cut
        if not (cut.low or cut.high):
            return sample.result.leaves
        kept, period = sample.span(borders.number).whole.kept, cut.scaled(borders.length)
        starts = range(kept.start, kept.stop, period)
        cores = [slice(at, min(at + 2 * borders.result_width, kept.stop)) for at in starts]
        pairs = zip(sample.result.leaves, self._axes, strict=True)
        return [self._trials.join(ax, *(take(x, ax, core) for core in cores)) for x, ax in pairs]

    def _beyond_rounding(self, probe: _Probe) -> Iterator[Doubt]:
        each = list(self._borders.each(probe.border, self._axes))
        whole, sides, inputs = self._trials.download([probe.whole, probe.sides, each[0].inputs])
        if probe.border.results is None:
            if difference(whole, sides, inputs, self._axes):
                is_slight = all(map(symptoms.are_close, whole, sides))
                yield Doubt(each, is_slight, any(map(symptoms.are_far_apart, whole, sides)))
            return
        rows = 2 * self._borders.result_width
        for at, border in enumerate(each):
            core = [slice(at * rows, (at + 1) * rows)] * len(whole)
            ours, theirs = (list(map(take, both, self._axes, core)) for both in (whole, sides))
            if difference(ours, theirs, inputs, self._axes):
                leaves = zip(ours, theirs, self._axes, strict=True)
                marks = (symptoms.follows_position(a, b, inputs, ax, None) for a, b, ax in leaves)
                is_slight = all(map(symptoms.are_close, ours, theirs))
                yield Doubt([border], is_slight, any(found is not None for found in marks))


def difference(
    whole: list[Array], sides: list[Array], inputs: list[Array], axes: list[int]
) -> Fault | None:
    """Totals have no `axes`."""
    for leaf, (a, b) in enumerate(zip(whole, sides, strict=True)):
        if a.shape != b.shape:
            return leaf, shapes(a, b)
        if (marks := symptoms.suspect(a, b, inputs, axes[leaf] if axes else None)).any():
            return leaf, agreement.describe(a, b, marks)
    return None


def is_another_kernels(seen: Seen, axes: list[int]) -> bool:
    """Tell whether a border differs from its sides only slightly, and at both its far ends too."""
    whole, sides, inputs = seen[:3]
    if not axes or not all(map(symptoms.are_close, whole, sides)):
        return False
    for a, b, axis in zip(whole, sides, axes, strict=True):
        marks = np.moveaxis(symptoms.suspect(a, b, inputs, axis), axis, 0)
        quarter = max(1, len(marks) // 4)
        if marks.any() and not (marks[:quarter].any() and marks[-quarter:].any()):
            return False
    return True
