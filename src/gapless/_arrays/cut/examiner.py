"""Picks the comparison for one chunk, and tries what could excuse a fault that it finds."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from gapless._arrays.cut.borders import Borders
from gapless._arrays.cut.by_length import fault_by_length
from gapless._arrays.cut.comparisons import Comparison, Fault, Finding, Glance, Seen
from gapless._arrays.cut.finished import Finished
from gapless._arrays.cut.folded import Folded, Half
from gapless._arrays.cut.joined import Joined
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Sample, Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._arrays.harmless import NoTrial
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot

_REPEATS = 3


class Examiner:
    """Its methods call `fn`, whose `state` tells what rows it may be given."""

    def __init__(self, trials: Trials, subject: Subject, combine: Combine | None) -> None:
        self._trials, self._combine = trials, combine
        self.axes, self._plan, self._after = subject.axes, subject.plan, subject.after
        self._half: dict[int, Half] = {}

    def forget(self) -> None:
        self._half = {}

    def glance(self, sample: Sample, cut: int, state: Snapshot) -> Glance | None:
        comparison = self.comparison(sample, cut, state)
        try:
            return comparison.glance(sample.span(cut).places()[0])
        except Exception:
            return None  # `fn` may refuse so short a chunk

    def examine(self, sample: Sample, cut: int, leaves: set[int], state: Snapshot) -> Finding:
        """`leaves` are those of the result that are yet to be proven."""
        comparison = self.comparison(sample, cut, state)
        finding = comparison.examine()
        unproven = leaves - finding.proven
        # guard: after-may-undo-what-the-cut-did
        if finding.fault and self._after_mends(comparison):
            raise NoTrial
        # guard: after-may-finish-what-combine-collects
        if finding.fault and self._after_finishes(sample, cut, finding.fault[0], state):
            return Finding()
        # guard: period-as-long-as-the-chunk-is-no-fault
        if finding.fault and _is_excused(comparison):
            return Finding(frozenset(leaves))
        # guard: short-chunk-may-lie-within-a-period
        if finding.fault and (filled := self._filled(sample, cut)):
            return finding if self.examine(filled, cut, leaves, state).fault else Finding()
        if finding.fault or not unproven or not isinstance(comparison, Folded):
            return finding
        # All that counts may lie in one half. With such a half of another chunk, it tells more.
        for half in comparison.halves():
            values = self._trials.download([half.result.leaves[leaf] for leaf in unproven])
            if any(agreement.numbers(value).any() for value in values):
                other, self._half[cut] = self._half.get(cut), half
                # They may be tiles of two shapes.
                with contextlib.suppress(ValueError, RuntimeError, TypeError):
                    return finding if other is None else comparison.across(other, half)
        return finding

    def by_length(self, sample: Sample, cut: int, state: Snapshot) -> Fault | None:
        """For an `fn` that is compiled, once a chunk has passed. Padding promises it one shape."""
        if self._combine is not None or self._after is not None or self._plan.cuts[cut].padded:
            return None
        axes = self.axes(sample.chunk, sample.result, cut)
        attempt = functools.partial(fault_by_length, self._trials, sample, cut, axes)
        if (fault := attempt()) is None:
            return None
        is_steady = all(attempt() == fault for _ in range(_REPEATS))
        # guard: random-gain-is-not-by-length
        return fault if is_steady and not self.comparison(sample, cut, state).is_random() else None

    def stays(
        self, staged: Callable[[int], Sample], borders: Borders, seen: Seen, state: Snapshot
    ) -> bool:
        """Tell whether a border's fault stays, wherever its cut is put in a chunk."""
        failed = None
        for place in borders.places:
            with contextlib.suppress(Exception):  # `fn` may take only some lengths
                comparison = self.comparison(staged(place), borders.number, state)
                if not comparison.shows_again(place, seen):
                    return False
                failed = comparison
        if failed and (failed.is_random() or self._after_mends(failed)):
            raise NoTrial
        return failed is not None and not _is_excused(failed)

    def fault_at_every_place(
        self, sample: Sample, cut: int, places: list[int], state: Snapshot
    ) -> Fault | None:
        """For a chunk of which a part is made up, and must be cut nowhere in that."""
        comparison, fault = self.comparison(sample, cut, state), None
        for place in places:
            if not (fault := comparison.compare(place).fault):
                return None
        if fault and (comparison.is_random() or self._after_mends(comparison)):
            raise NoTrial
        return None if _is_excused(comparison, places) else fault

    def _filled(self, sample: Sample, cut: int) -> Sample | None:
        """Return a short chunk with its last row repeated, so that it has room for any period."""
        span, extents = sample.span(cut), list(sample.chunk.extents)
        if span.has_halo or (lack := span.cut.step - span.length) <= 0:
            return None
        extents[cut] = span.extent._replace(stop=span.extent.stop + lack)
        inputs = [self._trials.filled(block, span.cut.axis, lack) for block in sample.inputs]
        chunk = Chunk(sample.chunk.plan, tuple(extents))
        return Sample(sample.item, chunk, inputs, self._trials.call(inputs))

    def _after_mends(self, comparison: Comparison) -> bool:
        """`after` may drop or undo what differs. It is asked only if it has nothing to change."""
        if self._after is None or not Snapshot(self._after, shared=False).inert:
            return False
        return isinstance(comparison, Joined) and comparison.agrees_after(self._after)

    def _after_finishes(self, sample: Sample, cut: int, leaf: int, state: Snapshot) -> bool:
        """Do so for `reduce`. The check ends only if the agreement cannot have been luck."""
        combine = self._combine
        if not (combine and combine.after) or combine.is_plain:
            return False
        # guard: totals-after-with-state-is-not-tried
        if not Snapshot(combine.after, shared=False).inert:
            return False
        finished = Finished(self._trials, sample, cut, state.only_computes, combine, combine.after)
        if mends := finished.mends(leaf):
            raise NoTrial
        return mends is None

    def comparison(self, sample: Sample, cut: int, state: Snapshot) -> Comparison:
        # State that no real chunk has changed may still count the gaps between rows.
        # guard: only-a-pure-fn-gets-seams
        seams = state.only_computes
        if self._combine is not None:
            return Folded(self._trials, sample, cut, seams, self._combine)
        one_shape = self._plan.cuts[cut].padded or state.compiled
        return Joined(
            self._trials, sample, cut, seams, self.axes(sample.chunk, sample.result, cut), one_shape
        )


def _is_excused(comparison: Comparison, places: Sequence[int] = ()) -> bool:
    """Tell whether a difference is none that the real cuts cause. The other checks go on."""
    # guard: amplified-rounding-is-no-fault
    if isinstance(comparison, Joined) and comparison.amplifies_rounding(places):
        return True
    return comparison.repeats_with_chunk(places)
