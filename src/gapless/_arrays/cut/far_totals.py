"""A total of floats, on rows from far apart.

A sum of squares about the mean loses next to nothing to a cut within a chunk, which passes for
rounding. But it loses all that the mean drifts from chunk to chunk. So the front of one real chunk
is put before the back of another. Rounding stays as it was, and such a loss grows.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.borders import Border
from gapless._arrays.cut.comparisons import GLANCE
from gapless._arrays.cut.far_rows import mix
from gapless._arrays.cut.rereading import Offence, Rereading, described
from gapless._arrays.cut.trials import Sample, Trials, thinned
from gapless._core.dtypes import Array
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot

_LEAST_LOSS = 2.0**-10  # of the total
_LEFT_BY_A_FADE = 1 / 16  # of the loss, at least. A sum of squares keeps a quarter.
_GROWTH = 2  # so many times what any cut loses within the chunks is no rounding


class Split(NamedTuple):
    """One leaf on the host: of some rows in one piece, and of their parts combined."""

    whole: Array
    combined: Array

    @property
    def is_comparable(self) -> bool:
        return self.whole.shape == self.combined.shape and agreement.epsilon(self.whole.dtype) > 0

    @property
    def loss(self) -> float:
        return agreement.magnitude(agreement.distance(*self)) if self.is_comparable else 0.0

    def exceeds_rounding(self, rows: int) -> bool:
        return self.is_comparable and bool(symptoms.beyond_rounding(*self, [], rows).any())

    def loses_over(self, least: float) -> bool:
        share = max(_LEAST_LOSS, 4 * agreement.epsilon(self.whole.dtype))
        return self.loss > least + share * agreement.magnitude(self.whole) if self.loss else False


class FarTotals:
    """Making it calls `fn` on the `overview` and its thirds. It does not wait for them."""

    def __init__(self, trials: Trials, rereading: Rereading, overview: Border) -> None:
        self._trials, self._rereading, self.overview = trials, rereading, overview
        self._borders = borders = rereading.borders
        sample = overview.sample(trials.call(overview.inputs))
        # Two halves would be alike where the data rises and falls again.
        thirds = {borders.length * max(1, overview.cuts * third // 3) for third in (1, 2)}
        totals = sample.result, trials.total(sample, borders.number, sorted(thirds))
        both = [[thinned(leaf, GLANCE) for leaf in total.leaves] for total in totals]
        self._download = trials.start_download(both)

    def cancel(self) -> None:
        self._download.cancel()

    def is_in_doubt(self) -> bool:
        rows = self.overview.cuts * self._borders.length
        return any(one.exceeds_rounding(rows) for one in map(Split, *self._download.wait()))

    def offence(self, picks: list[int], state: Snapshot) -> Offence | None:
        """The overview has a piece of each of these chunks."""
        pieces = list(self._borders.each(self.overview, []))
        # Either end may be blank.
        every = itertools.combinations(range(len(picks)), 2)
        pairs = [(early, late) for early, late in every if early == 0 or late == len(picks) - 1]
        tried = [self._of_two(pieces[early], pieces[late]) for early, late in pairs]
        for leaf, splits in enumerate(zip(*tried, strict=True)):
            far = max(range(len(splits)), key=[split.loss for split in splits].__getitem__)
            # guard: sum-that-rounds-reads-nothing-again
            if splits[far].loses_over(0):
                early, late = (picks[number] for number in pairs[far])
                if offence := self._between(early, late, leaf, state):
                    return offence
        return None

    def _of_two(self, first: Border, second: Border) -> list[Split]:
        trials, borders = self._trials, self._borders
        both = zip(first.inputs, second.inputs, strict=True)
        inputs = [trials.join(borders.cut.axis, *pair) for pair in both]
        sample = Sample(0, borders.in_a_row(2), inputs, trials.call(inputs))
        return self._split(sample, borders.length)

    def _between(self, early: int, late: int, leaf: int, state: Snapshot) -> Offence | None:
        number, rows, noise = self._borders.number, np.arange(self._borders.cut.step), self._noise()
        found: dict[int, Split] = {}
        # guard: period-in-a-total-is-no-fault
        for place in self._borders.places:
            found[place] = self._split(self._mixed(early, late, rows < place), place)[leaf]
            if not found[place].loses_over(noise):
                return None
        place = min(found, key=lambda place: found[place].loss)
        # An unwrapping or a mean interval of times feels only the jump, which real rows lack.
        faded = self._split(self._mixed(early, late, 1 - rows / len(rows)), place)[leaf]
        # guard: total-that-feels-only-a-jump-is-no-fault
        if faded.loss < _LEFT_BY_A_FADE * found[place].loss:
            return None
        for item in (early, late):
            sample = self._rereading.sample(item, self._borders.plan.chunk(item))
            near = [place, *sample.span(number).like(place)]
            usual = max(self._split(sample, at)[leaf].loss for at in near)
            # guard: loss-must-grow-with-the-distance
            if not found[place].loses_over(_GROWTH * usual):
                # It is rounding, or this very chunk holds the change.
                return self._rereading.examine([(item, sample.chunk)], state)
        sample = self._mixed(early, late, rows < place)
        comparison = self._rereading.examiner.comparison(sample, number, state)
        # guard: total-of-blocks-as-long-as-the-chunk-is-no-fault
        if comparison.is_random() or comparison.repeats_with_chunk([place]):
            return None
        difference = agreement.describe(*found[place], agreement.unequal(*found[place]))
        return Offence(sample, number, (leaf, difference), described(sample.chunk, is_made_up=True))

    def _noise(self) -> float:
        """Return what may be left of a chunk's terms where they cancel."""
        blocks, borders = self.overview.inputs, self._borders
        row = sum(math.prod(x.shape) // x.shape[borders.cut.axis] for x in blocks)
        some = self._trials.download([thinned(x, GLANCE) for x in blocks])
        tamed = [agreement.tamed(array)[0] for array in some]  # a no-data value would excuse all
        return agreement.cancellation(tamed, row * borders.cut.step)

    def _mixed(self, early: int, late: int, shares: Array) -> Sample:
        """Each row has such a share of the early chunk's in its place, so times stay in order."""
        read, trials, plan = self._rereading.read, self._rereading.trials, self._borders.plan
        arrays, axis = read(chunk := plan.chunk(late)), self._borders.cut.axis
        for ours, theirs in zip(arrays, read(plan.chunk(early)), strict=True):
            mix(np.moveaxis(ours, axis, -1), np.moveaxis(theirs, axis, -1), shares)
        inputs = trials.put(arrays)
        return Sample(late, chunk, inputs, trials.call(inputs))

    def _split(self, sample: Sample, place: int) -> list[Split]:
        total = self._trials.total(sample, self._borders.number, [place])
        return list(map(Split, *self._trials.download([sample.result.leaves, total.leaves])))
