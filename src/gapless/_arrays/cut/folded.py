"""`reduce`'s comparison: the results of a chunk's parts are combined."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.comparisons import (
    GLANCE,
    LONGEST_GLANCE,
    LONGEST_PERIOD,
    Comparison,
    Fault,
    Finding,
    Glance,
    Results,
    Seen,
    has_few_values,
    shapes,
)
from gapless._arrays.cut.totals import Totals, lose_one_share
from gapless._arrays.cut.trials import Result, Sample, Trials, take, thinned
from gapless._arrays.cut.windows import Window
from gapless._arrays.fold import Combine
from gapless._arrays.harmless import NoTrial
from gapless._core.dtypes import Array
from gapless._frameworks import agreement


class Half(NamedTuple):
    inputs: list[Any]
    result: Result


class Folded(Comparison):
    def __init__(
        self, trials: Trials, sample: Sample, number: int, seams: bool, combine: Combine
    ) -> None:
        super().__init__(trials, sample, number, seams)
        self._adds, self._selects = combine.adds, combine.selects
        self._is_plain = combine.is_plain
        self._unmoved = frozenset[int]()  # the leaves that the first part won in the last finding

    def _glance(self, place: int) -> Glance:
        width = self._span.width(min(self._rows_for(GLANCE, self._row_size), LONGEST_GLANCE, place))
        results = self._with_total(self._around(place, width, ahead=3))
        for whole, *parts in self._at_many_cuts(place):
            results += whole, self._trials.combine(*parts)
        arrays = [[thinned(leaf, GLANCE) for leaf in result.leaves] for result in results]

        def read(arrays: list[list[Array]], inputs: list[Array]) -> Finding:
            if any(map(_unequal_count, arrays[4::2], arrays[5::2])):
                return Finding(fault=(0, ""))
            leaves = [Totals(*leaf) for leaf in zip(*arrays[:4], strict=True)]
            return self._finding(leaves, lambda _, t: t.rounding_marks(inputs, 4 * width))

        return Glance(self._trials.start_download([arrays, self._inputs_near(place)]), read)

    def halves(self) -> list[Half]:
        span = self._span
        length = span.widths(max(1, span.length // 8))[0]
        length *= span.length // 2 // length
        last = (span.length - length) // span.cut.unit * span.cut.unit
        windows = [span.window(start, start + length) for start in (0, last)] if length else []
        inputs = self._sample.inputs
        return [Half([take(x, self._axis, w.rows) for x in inputs], self._on(w)) for w in windows]

    def across(self, first: Half, second: Half) -> Finding:
        """Compare halves of two chunks with both together, where data is too sparse for one."""
        pairs = zip(first.inputs, second.inputs, strict=True)
        both = self._trials.call([self._trials.join(self._axis, *pair) for pair in pairs])
        finding = self._judge((both, first.result, second.result), self._span.places()[0])
        if finding.fault and self.is_random():
            raise NoTrial
        return finding

    @property
    def _counts(self) -> bool:
        return self._adds and any(map(self._trials.is_count, self._sample.result.leaves))

    def in_parts(self, places: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Floats that `combine` may round are 0 here."""
        trials = self._trials
        whole, combined = (
            [leaf if self._selects or trials.is_count(leaf) else 0 for leaf in result.leaves]
            for result in (self._sample.result, trials.total(self._sample, self._number, places))
        )
        return whole, combined

    def _shows_again(self, place: int, seen: Seen) -> bool:
        if seen.total is not None:
            # guard: maximum-is-wrong-only-if-it-is-outdone
            leaves = self._totals((seen.total, seen.total, self._sample.result))
            return any(one.rounding_marks(self._inputs, self._span.length).any() for one in leaves)
        here = map(agreement.distance, *self._trials.download(list(self.in_parts([place]))))
        there = map(agreement.distance, seen.whole, seen.sides)
        # guard: border-must-lose-as-many-in-a-chunk
        return not any(agreement.unequal(a, b).any() for a, b in zip(here, there, strict=True))

    def _miscount(self, results: Results) -> Fault | None:
        total = self._trials.combine(*results[1:])
        return _unequal_count(*self._trials.download([results[0].leaves, total.leaves]))

    @property
    def _may_repeat(self) -> bool:
        trials, span = self._trials, self._span
        # guard: users-chunk-may-be-a-period
        if span.cut.auto and span.length > LONGEST_PERIOD and not self._counts:
            return False
        # A mean of two means is right for two chunks, and for no more.
        a, b = (self._on(span.shifted(at, at + 1)) for at in (0, span.length - 1))
        combine = trials.combine
        # guard: mean-of-means-is-no-period
        return self._are_equal(combine(combine(a, b), b), combine(a, combine(b, b)))

    def _agree(self, results: Results) -> bool:
        return self._are_equal(results[0], self._trials.combine(*results[1:]))

    def _are_equal(self, first: Result, second: Result) -> bool:
        pairs = zip(*self._trials.download([first.leaves, second.leaves]), strict=True)
        return all(self._are_alike(a, b, None, 2 * self._span.length) for a, b in pairs)

    def _places(self) -> list[int]:
        span = self._span
        if self._is_plain:
            return span.places()
        # Between equal parts, an unweighted mean of means would pass.
        uneven = np.ones(span.length, bool)
        uneven[span.length * 3 // 10 : span.length * 7 // 10] = False
        # So near the front, a position would be off by no more than a flip.
        # guard: position-is-cut-far-from-the-front
        uneven[: span.length // 8] = False
        return span.places(uneven) or span.places()

    def compare(self, place: int) -> Finding:
        span = self._span
        first, second = self._on(span.window(0, place)), self._on(span.window(place, span.length))
        finding = self._judge((self._sample.result, first, second), place)
        if finding.fault or self._is_plain or not self._unmoved:
            return finding
        # guard: first-part-is-moved-back
        return self._behind_repeats(first, place, finding)

    def _behind_repeats(self, first: Result, place: int, finding: Finding) -> Finding:
        """Try the first part behind repeats of its first row, for the leaves that it has won.

        Unlike a swap of the parts, that keeps sorted rows sorted, and makes no jump.
        """
        span, unmoved = self._span, self._unmoved
        grain = math.gcd(place, span.cut.step)
        if not (front := (max(span.length, span.cut.step) - place) // grain * grain):
            return finding
        try:
            whole = self._on(span.window(0, place)._replace(front=front))
            repeats = self._on(span.window(0, 1)._replace(front=front - 1))
            leaves = self._totals((whole, repeats, first))
        except Exception:
            return finding  # `fn` may refuse rows that do not vary
        # guard: repeats-may-give-nan
        if any(totals.gains_nan for totals in leaves):
            return finding
        for leaf in sorted(unmoved):
            whole_leaf, _, _, combined = leaves[leaf]
            if (marks := leaves[leaf].moved_by(front)).any():
                return Finding(fault=(leaf, agreement.describe(whole_leaf, combined, marks)))
        return Finding(finding.proven | {leaf for leaf in unmoved if leaves[leaf].keeps_the_second})

    def _judge(self, results: Results, place: int) -> Finding:
        inputs, rows = self._inputs, self._span.length

        def marks(leaf: int, totals: Totals) -> Array:
            gross = symptoms.beyond_doubt(totals.whole, totals.combined, inputs, self._terms(rows))
            close = totals.rounding_marks(inputs, rows)
            confirmed = close.any() and (
                gross.any()
                or (self._is_exact(leaf) and self._is_no_chance(place))
                or self._ignores_combine(leaf, totals, place)
                or self._grows_in_tiny_windows(leaf, inputs, place)
                # guard: position-is-no-flip
                or (not self._is_plain and totals.lacks_offset(place))
                # guard: mean-is-no-cancellation
                or self._fails_to_double(leaf, close, place)
            )
            # guard: lost-term-is-no-rounding
            return close if confirmed else self._lost_terms(leaf, totals, place)

        return self._finding(self._totals(results), marks)

    def _compare_further(self, place: int) -> Finding:
        # What needs two far rows, as a range does, is lost only to a cut between them.
        finding = self.compare(place)
        by_luck = self._selects and has_few_values(self._sample.result.leaves)
        others = self._span.like(place) if by_luck and not finding.fault else []
        # guard: maximum-is-cut-in-several-places
        for other in others if others and self._differs_in_parts(others) else ():
            if (found := self.compare(other)).fault:
                self._tried.append(other)
                return found
        return finding

    def _differs_in_parts(self, places: Sequence[int]) -> bool:
        total = self._trials.total(self._sample, self._number, places)
        return not self._are_equal(self._sample.result, total)

    def mixes(self, place: int) -> bool:
        trials, result, span = self._trials, self._sample.result, self._span
        exact = list(filter(self._is_exact, range(len(result.leaves))))
        if not exact:
            return False
        # guard: parts-of-a-maximum-are-repeated
        if self._selects:
            # Repeats of one row would leave a quantile where it was.
            totals = trials.combine(*map(self._repeated, span.parts([place]))), result
        else:
            first, second, shared = self._overlapping(place)
            totals = trials.combine(first, second), trials.combine(result, shared)
        pairs = trials.download([[total.leaves[leaf] for total in totals] for leaf in exact])
        return any(
            # A leaf whose parts are put side by side has them in another order here.
            a.shape == np.shape(result.leaves[leaf])
            and (not self._are_alike(a, b, None) if self._selects else symptoms.do_not_add_up(a, b))
            for leaf, (a, b) in zip(exact, pairs, strict=True)
        )

    def _repeated(self, window: Window) -> Result:
        trials, axis = self._trials, self._axis
        rows = trials.windowed(self._sample, self._number, window)
        return trials.call([trials.stretched(block, axis, self._span.length) for block in rows])

    def _is_exact(self, leaf: int) -> bool:
        """Tell whether `combine` does not round this leaf."""
        return self._selects or (
            self._adds and self._trials.is_count(self._sample.result.leaves[leaf])
        )

    def _lost_terms(self, leaf: int, totals: Totals, place: int) -> Array:
        """Mark where a sum loses just as much as that of a tiny window, for which it is much."""
        lost = agreement.distance(totals.whole, totals.combined)

        def alike(place: int, width: int) -> Array:
            tiny = self._totals(self._around(place, width))[leaf]
            there = agreement.distance(tiny.whole, tiny.combined)
            marks = tiny.rounding_marks(self._inputs, self._span.length)
            return np.asarray(marks & (abs(lost - there) < there / 100)[marks].all())

        found = self._in_tiny_windows(place, alike) if self._adds and lost.any() else []
        return np.asarray(np.all(found, 0)) if found else np.zeros(lost.shape, bool)

    def _ignores_combine(self, leaf: int, totals: Totals, place: int) -> bool:
        """A minimum, a variance or a mean may be wrong by very little, but in a way of its own."""
        span = self._span
        widths = (span.width(min(place, span.length - place) // share) for share in (3, 6))
        windows = [totals, *(self._totals(self._around(place, w, ahead=3))[leaf] for w in widths)]
        signs = [symptoms.keeps_to_a_part, *([] if self._adds else [symptoms.lies_between])]
        return any(all(sign(*window) for window in windows) for sign in signs)

    def _grows_in_tiny_windows(self, leaf: int, inputs: list[Array], place: int) -> bool:
        def look(place: int, width: int) -> tuple[bool, bool]:
            totals = self._totals(self._around(place, width))[leaf]
            terms = self._terms(2 * width)
            gross = symptoms.beyond_doubt(totals.whole, totals.combined, inputs, terms, tiny=True)
            return bool(totals.rounding_marks(inputs, width).any()), bool(gross.any())

        # One window alone may come out nearly right by chance.
        unit, length = self._span.cut.unit, self._span.length
        places = {place, *(length * third // 3 // unit * unit for third in (1, 2))} - {0}
        seen = [one for at in places for one in self._in_tiny_windows(at, look)]
        gross = sum(gross for _, gross in seen)
        return all(differs for differs, _ in seen) and 2 * gross >= max(1, len(seen))

    def _fails_to_double(self, leaf: int, marks: Array, place: int) -> bool:
        """A mean may be smaller than what cancellation leaves of its inputs. But it is no sum."""
        span, trials = self._span, self._trials
        grain = math.gcd(place, span.cut.step)

        def doubled(width: int) -> Iterator[Totals]:
            for start in range(0, span.length - width + 1, width):
                rows = trials.windowed(
                    self._sample, self._number, span.window(start, start + width)
                )
                once = trials.call(rows)
                twice = trials.call([trials.join(self._axis, block, block) for block in rows])
                yield self._totals((twice, once, once))[leaf]

        half = span.length // 2 // grain * grain
        quarter = half // 2 // grain * grain or half // 2 // span.cut.unit * span.cut.unit
        try:
            return not self._selects and lose_one_share(
                map(doubled, filter(None, (half, quarter))), marks
            )
        except Exception:
            return False  # `fn` may take only some lengths

    def _finding(self, leaves: list[Totals], marks: Callable[[int, Totals], Array]) -> Finding:
        for leaf, totals in enumerate(leaves):
            whole, combined = totals.whole, totals.combined
            if whole.shape != combined.shape:
                return Finding(fault=(leaf, shapes(whole, combined)))
            if (marked := marks(leaf, totals)).any():
                return Finding(fault=(leaf, agreement.describe(whole, combined, marked)))
        telling = frozenset(leaf for leaf, totals in enumerate(leaves) if totals.tells(self._adds))
        kept = (leaf for leaf in telling if not self._is_plain and leaves[leaf].keeps_the_first)
        self._unmoved = frozenset(kept)
        # guard: first-part-proves-no-position
        return Finding(telling - self._unmoved)

    def _totals(self, results: Results) -> list[Totals]:
        arrays = self._trials.download([result.leaves for result in self._with_total(results)])
        return [Totals(*leaf) for leaf in zip(*arrays, strict=True)]

    def _with_total(self, results: Results) -> list[Result]:
        return [*results, self._trials.combine(*results[1:])]

    def _terms(self, rows: int) -> int:
        size = sum(math.prod(block.shape) for block in self._sample.inputs)
        return size * rows // self._span.length


def _unequal_count(whole: list[Array], combined: list[Array]) -> Fault | None:
    for leaf, (a, b) in enumerate(zip(whole, combined, strict=True)):
        if a.dtype.kind in "iu" and a.shape == b.shape and (marks := a != b).any():
            return leaf, agreement.describe(a, b, np.asarray(marks))
    return None
