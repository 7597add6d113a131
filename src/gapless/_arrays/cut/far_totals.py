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
from gapless._arrays.fold import Combine
from gapless._core.dtypes import Array
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot

# Of the total. A merge of moments multiplies the rounding of the means by their distance.
_LEAST_LOSS, _LEAST_OF_A_MERGE = 2.0**-10, 2.0**-5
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

    def loss_beyond(self, share: float) -> float:
        """Return by how much the loss exceeds this share of the total, or else 0."""
        share = max(share, 4 * agreement.epsilon(self.whole.dtype))
        return self.loss and max(0.0, self.loss - share * agreement.magnitude(self.whole))


class FarTotals:
    """Making it calls `fn` on the `overview` and its thirds. It does not wait for them."""

    def __init__(
        self, trials: Trials, rereading: Rereading, overview: Border, combine: Combine
    ) -> None:
        # guard: merge-of-moments-may-round
        self._share = _LEAST_LOSS if combine.is_plain else _LEAST_OF_A_MERGE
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
        tried = [self._losses(pieces[early], pieces[late]) for early, late in pairs]
        for leaf, losses in enumerate(np.transpose(tried)):
            # guard: sum-that-rounds-reads-nothing-again
            if losses.any():
                early, late = (picks[number] for number in pairs[losses.argmax()])
                if offence := self._between(early, late, leaf, state):
                    return offence
        return None

    def _losses(self, first: Border, second: Border) -> list[float]:
        trials, borders = self._trials, self._borders
        both = zip(first.inputs, second.inputs, strict=True)
        inputs = [trials.join(borders.cut.axis, *pair) for pair in both]
        sample = Sample(0, borders.in_a_row(2), inputs, trials.call(inputs))
        return [split.loss_beyond(self._share) for split in self._split(sample, borders.length)]

    def _between(self, early: int, late: int, leaf: int, state: Snapshot) -> Offence | None:
        number, rows, noise = self._borders.number, np.arange(self._borders.cut.step), self._noise()
        found: dict[int, Split] = {}
        # guard: period-in-a-total-is-no-fault
        for place in self._borders.places:
            found[place] = self._split(self._mixed(early, late, rows < place), place)[leaf]
            if found[place].loss_beyond(self._share) <= noise:
                return None
        place = min(found, key=lambda place: found[place].loss)
        # An unwrapping feels only the jump, which real rows lack.
        faded = self._split(self._mixed(early, late, 1 - rows / len(rows)), place)[leaf]
        # guard: total-that-feels-only-a-jump-is-no-fault
        if faded.loss < _LEFT_BY_A_FADE * found[place].loss:
            return None
        for item in (early, late):
            sample = self._rereading.sample(item, self._borders.full(item))
            near = [place, *sample.span(number).like(place)]
            usual = max(self._split(sample, at)[leaf].loss for at in near)
            # guard: loss-must-grow-with-the-distance
            if found[place].loss_beyond(self._share) <= _GROWTH * usual:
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
        """Return the late chunk with such a share of the early one in each row."""
        read, trials, full = self._rereading.read, self._rereading.trials, self._borders.full
        arrays, axis = read(chunk := full(late)), self._borders.cut.axis
        for both in zip(arrays, read(full(early)), strict=True):
            ours, theirs = (np.moveaxis(array, axis, -1) for array in both)
            # `fn` may count on from the first of its times or indexes.
            # guard: times-in-a-total-stay-in-step
            mix(ours, np.where(_are_sorted(ours), ours, theirs), shares)
        inputs = trials.put(arrays)
        return Sample(late, chunk, inputs, trials.call(inputs))

    def _split(self, sample: Sample, place: int) -> list[Split]:
        total = self._trials.total(sample, self._borders.number, [place])
        return list(map(Split, *self._trials.download([sample.result.leaves, total.leaves])))


def _are_sorted(array: Array) -> Array:
    """Mark the runs along the last axis that rise and never fall, or the reverse."""
    values = agreement.numbers(array).real
    steps = values[..., 1:], values[..., :-1]
    rises, falls = (compare(*steps).any(-1, keepdims=True) for compare in (np.greater, np.less))
    return np.asarray(rises != falls)
