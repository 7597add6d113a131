"""`reduce`'s comparison where `combine` only collects the parts, and `after` makes the total."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gapless._arrays.cut.comparisons import Finding, Results
from gapless._arrays.cut.folded import Folded
from gapless._arrays.cut.totals import Totals
from gapless._arrays.cut.trials import Sample, Trials
from gapless._arrays.fold import Combine
from gapless._core import nests
from gapless._core.dtypes import Array

_MOST_LEAVES = 32  # more are the numbers of a list


class Finished(Folded):
    """Its leaves are those of what `after` returns. That must have no state."""

    def __init__(
        self, trials: Trials, sample: Sample, number: int, seams: bool, combine: Combine,
        after: Callable[[Any], Any],
    ) -> None:  # fmt: skip
        super().__init__(trials, sample, number, seams, combine)
        self._after, self._adds, self._selects = after, False, False
        self._leaves = 0
        self._collected: set[int] = set()  # of `fn`'s leaves

    def mends(self, leaf: int) -> bool | None:
        """Tell whether `after` undoes the fault of this leaf of `fn`'s, or None if it seems to."""
        finding = self.examine()
        # An error in a sum grows with each chunk, so a threshold may hide it in two parts only.
        # guard: after-mends-only-what-is-collected
        if finding.fault or leaf not in self._collected:
            return False
        # guard: after-that-averages-mends-nothing
        if self._averages(self._tried[-1]):
            return False
        return len(finding.proven) == self._leaves or None

    def _averages(self, place: int) -> bool:
        """A median of medians may be off by very little, but it is so at most places."""
        span, seen = self._span, []
        for at in {place, *(span.like(place) or span.like(span.cut.unit))}:
            with contextlib.suppress(Exception):  # `fn` may take only some lengths
                parts = map(self._on, span.parts([at]))
                leaves = self._totals((self._sample.result, next(parts), next(parts)))
                seen.append(any(totals.is_compromise for totals in leaves))
        return 3 * sum(seen) >= max(1, len(seen))

    def _judge(self, results: Results, place: int) -> Finding:
        finding = super()._judge(results, place)
        raw = super()._totals(results)
        # Candidates outnumber the whole's. Positions or running sums do not, and their error grows
        # with each chunk, which a coarse `after` would hide in two parts.
        # guard: after-mends-only-candidates
        more = (leaf for leaf, one in enumerate(raw) if one.whole.size < one.combined.size)
        self._collected |= {leaf for leaf in more if raw[leaf].is_collected}
        return finding

    def _totals(self, results: Results) -> list[Totals]:
        finished = [self._finish(arrays) for arrays in zip(*super()._totals(results), strict=True)]
        if len(set(map(len, finished))) > 1 or len(finished[0]) > _MOST_LEAVES:
            finished = [[np.concatenate([[], *map(np.ravel, arrays)])] for arrays in finished]
        self._leaves = len(finished[0])
        return [Totals(*leaf) for leaf in zip(*finished, strict=True)]

    def _finish(self, arrays: tuple[Array, ...]) -> list[Array]:
        present = self._trials.link.adapter.present
        total = self._after(nests.refill(self._sample.result.form, map(present, arrays)))
        return [np.asarray(leaf) for leaf in nests.leaves(total)]
