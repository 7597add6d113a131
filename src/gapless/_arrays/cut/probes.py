"""The first look at some borders: few calls, and a comparison of bytes on the device."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.borders import Border, Borders
from gapless._arrays.cut.comparisons import Fault, shapes
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.trials import Trials, take
from gapless._core.dtypes import Array
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot


class _Probe(NamedTuple):
    """The results of some borders in one piece and of their sides, on the device."""

    borders: list[Border]
    whole: list[Any]
    sides: list[Any]


class Probes:
    """Making it calls `fn`, on up to `most` borders at a time, and does not wait for the device."""

    def __init__(
        self, trials: Trials, borders: Borders, examiner: Examiner, state: Snapshot,
        waiting: list[Border], most: int,
    ) -> None:  # fmt: skip
        self._trials, self._borders, self._axes = trials, borders, borders.axes or []
        self._probes: list[_Probe] = []
        for _, run in itertools.groupby(waiting, Border.kind):
            alike = list(run)
            if alike[0].results is not None:
                groups = (alike[at : at + most] for at in range(0, len(alike), most))
                self._probes += map(self._together, groups)
                continue
            for border in alike:
                sample = border.sample(trials.call(border.inputs))
                comparison = examiner.comparison(sample, borders.number, state)
                self._probes.append(_Probe([border], *comparison.in_two(borders.width)))
        flags = [list(map(trials.differs, probe.whole, probe.sides)) for probe in self._probes]
        self._flags = trials.start_download(flags)

    @property
    def have_arrived(self) -> bool:
        return self._flags.done

    def cancel(self) -> None:
        self._flags.cancel()

    def doubted(self) -> Iterator[tuple[Border, bool]]:
        """Yield the borders that differ, each with whether no other kernel could explain that."""
        for probe, flags in zip(self._probes, self._flags.wait(), strict=True):
            pairs = zip(probe.whole, probe.sides, strict=True)
            if any(flags) or any(np.shape(a) != np.shape(b) for a, b in pairs):
                yield from self._beyond_rounding(probe)

    def _together(self, group: list[Border]) -> _Probe:
        trials, cut = self._trials, self._borders.cut
        inputs = zip(*(border.inputs for border in group), strict=True)
        result = trials.call([trials.join(cut.axis, *blocks) for blocks in inputs])
        whole = result.leaves
        if cut.low or cut.high:
            span = group[0].sample(result).span(self._borders.number)
            kept, period = span.whole.kept, cut.scaled(span.extent.length)
            starts = range(0, period * len(group), period)
            cores = [slice(at + kept.start, at + kept.stop) for at in starts]
            pairs = zip(whole, self._axes, strict=True)
            whole = [trials.join(ax, *(take(x, ax, core) for core in cores)) for x, ax in pairs]
        known = zip(self._axes, *(border.results or () for border in group), strict=True)
        return _Probe(group, whole, [trials.join(*blocks) for blocks in known])

    def _beyond_rounding(self, probe: _Probe) -> Iterator[tuple[Border, bool]]:
        first, count = probe.borders[0], len(probe.borders)
        whole, sides, inputs = self._trials.download([probe.whole, probe.sides, first.inputs])
        if first.results is None:
            yield from [(first, False)] if difference(whole, sides, inputs) else ()
            return
        shares = [
            [
                (*pair, axis)
                for pair in zip(*(np.array_split(x, count, axis) for x in both), strict=True)
            ]
            for *both, axis in zip(whole, sides, self._axes, strict=True)
        ]
        for border, *leaves in zip(probe.borders, *shares, strict=True):
            if difference([a for a, _, _ in leaves], [b for _, b, _ in leaves], inputs):
                marks = (symptoms.follows_position(a, b, inputs, ax, None) for a, b, ax in leaves)
                yield border, any(found is not None for found in marks)


def difference(whole: list[Array], sides: list[Array], inputs: list[Array]) -> Fault | None:
    for leaf, (a, b) in enumerate(zip(whole, sides, strict=True)):
        if a.shape != b.shape:
            return leaf, shapes(a, b)
        if (marks := symptoms.beyond_rounding(a, b, inputs)).any():
            return leaf, agreement.describe(a, b, marks)
    return None


def is_another_kernels(
    whole: list[Array], sides: list[Array], inputs: list[Array], axes: list[int] | None
) -> bool:
    """Tell whether a border differs from its sides only slightly, and at both its far ends too."""
    if axes is None or not all(map(symptoms.are_close, whole, sides)):
        return False
    for a, b, axis in zip(whole, sides, axes, strict=True):
        marks = np.moveaxis(symptoms.beyond_rounding(a, b, inputs), axis, 0)
        quarter = max(1, len(marks) // 4)
        if marks.any() and not (marks[:quarter].any() and marks[-quarter:].any()):
            return False
    return True
