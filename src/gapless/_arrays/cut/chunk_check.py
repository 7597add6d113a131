"""Compares real chunks with their parts, until each leaf of the result is proven along each cut.

A chunk gets a glance, and an examination if that leaves a doubt. While a leaf is unproven, as on
blank data, the next chunk whose result differs is examined.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gapless._arrays.cut.comparisons import Glance
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Sample, Trials
from gapless._arrays.download import Download
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._arrays.harmless import NoTrial
from gapless._arrays.keeper import Keeper, undone
from gapless._core.errors import CutError
from gapless._frameworks.state import Change, Snapshot

_FREE_EXAMINATIONS = 6  # after so many, the intervals between them double

Ahead = Callable[[bool], tuple[int, Chunk, Any] | None]
"""Reads a chunk that is not uniform: the next, or with True a far one."""


class Pending(NamedTuple):
    """A chunk whose fate is on its way from the device."""

    sample: Sample
    glances: dict[int, Glance | None]
    """By cut. None asks for an examination."""
    changes: Download | None = None
    """For each leaf, whether it is unlike the chunk's before."""
    before: Sample | None = None

    @property
    def downloads(self) -> list[Download]:
        glances = [glance.download for glance in self.glances.values() if glance]
        return [*glances, self.changes] if self.changes else glances


class ChunkCheck:
    """Make it once a real call has changed nothing. `cuts` are the numbers of the plan's cuts.

    Once a chunk has passed, it rests. Only those at the indexes `later` then get a glance, since
    the data may be of another kind there.
    """

    def __init__(
        self, trials: Trials, subject: Subject, keeper: Keeper, cuts: Sequence[int], *,
        combine: Combine | None, later: Sequence[int], refusal: Callable[..., str],
    ) -> None:  # fmt: skip
        self._trials, self._subject, self._keeper, self._cuts = trials, subject, keeper, cuts
        self._combine, self._refusal = combine, refusal
        self._examiner = Examiner(trials, subject, combine)
        self._later, self._final = list(later), max(later, default=None)
        self._unproven: dict[int, set[int]] = {}  # the leaves, by cut
        self._pending: list[Pending] = []
        self._last: Sample | None = None  # None while it rests
        self._has_passed = False
        self._examinations = self._due = 0
        self._examined = -1

    @property
    def is_over(self) -> bool:
        return self._is_resting and not self._later

    def is_due_by(self, index: int) -> bool:
        """Tell whether it will take any chunk up to this one."""
        # guard: later-chunks-get-a-glance
        return not self._is_resting or any(one <= index for one in self._later[:1])

    @property
    def has_arrived(self) -> bool:
        """Whether `settle` would wait for no glance."""
        return all(download.done for one in self._pending for download in one.downloads)

    def take(self, sample: Sample, may_call: bool) -> None:
        """Start on a real chunk. Unless it `may_call` `fn` yet, that is left to `settle`."""
        before, self._last = self._last, sample
        if before is not None:
            pairs = zip(before.result.leaves, sample.result.leaves, strict=True)
            changes = self._trials.start_download([self._trials.differs(*pair) for pair in pairs])
            self._pending.append(Pending(sample, {}, changes, before))
        # guard: later-glance-needs-an-fn-without-state
        elif self._has_passed and self._keeper.look():
            raise NoTrial
        else:
            self._begin(sample, may_call)

    def settle(self, left: int) -> None:
        """Reach a verdict on all but the last `left` chunks that it has taken."""
        while len(self._pending) > left:
            sample, glances, changes, before = self._pending[0]
            doubted = [
                cut for cut, glance in glances.items() if not self._clears(sample, cut, glance)
            ]
            if doubted:
                self._examine(sample, doubted)
            elif changes is not None and sample.item >= self._due:
                changed = {leaf for leaf, flag in enumerate(changes.wait()) if flag}
                cuts = [cut for cut, leaves in self._unproven.items() if leaves & changed]
                for one in (before, sample) if cuts else ():
                    assert one is not None
                    self._examine(one, cuts)
            elif changes is not None:
                changes.wait()
            del self._pending[0]
            if self._has_passed or self._is_proven:
                self._rest(sample)

    def look_ahead(self, first: Sample, ahead: Ahead | None) -> None:
        """In place, a later chunk has its turn now, and none once this one has passed."""
        self._later = []
        self._examine(first, self._cuts)
        self._last, passed = first, self._is_proven
        # A second opinion is not worth the risk of undoing another thread's change.
        wanted = not passed or not self._keeper.others_times()
        if wanted and ahead and (found := ahead(passed)):
            self._require_no_new_state(first)
            # guard: look-ahead-is-undone
            with undone(self._keeper.state):
                self._try_early(*found)
        self._due = 0
        if passed or self._is_proven:
            self._rest(first)

    def let_go(self) -> None:
        for pending in self._pending:
            for download in pending.downloads:
                download.cancel()
        self._pending, self._last = [], None
        self._examiner.forget()

    @property
    def _is_resting(self) -> bool:
        return self._has_passed and self._last is None

    @property
    def _is_proven(self) -> bool:
        return not any(self._unproven.values())

    def _rest(self, sample: Sample) -> None:
        # guard: compiled-fn-gets-another-length
        if self._keeper.state.compiled and not self._has_passed:
            self._try_other_lengths(sample)
        self._later = [index for index in self._later if index > sample.item]
        self._has_passed = True
        self.let_go()

    def _try_other_lengths(self, sample: Sample) -> None:
        self._require_no_new_state(sample)
        with self._extra_calls(sample) as state:
            faults = {cut: self._examiner.by_length(sample, cut, state) for cut in self._cuts}
        for cut, fault in faults.items():
            if fault:
                raise CutError(self._refusal(sample, cut, *fault))

    def _begin(self, sample: Sample, may_call: bool) -> None:
        self._unproven = {cut: set(range(len(sample.result.leaves))) for cut in self._cuts}
        glances: dict[int, Glance | None] = dict.fromkeys(self._cuts)
        if may_call:
            with self._extra_calls(sample) as state:
                glances = {cut: self._examiner.glance(sample, cut, state) for cut in self._cuts}
        self._pending.append(Pending(sample, glances))

    def _clears(self, sample: Sample, cut: int, glance: Glance | None) -> bool:
        finding = None if glance is None else glance.finding()
        if finding is not None and finding.second_look is not None:
            differed = finding.fault is not None
            # guard: second-look-needs-an-fn-without-state
            self._require_no_new_state(sample)
            with self._extra_calls(sample), contextlib.suppress(Exception):
                finding = finding.second_look()
            if differed and not finding.fault:
                self._later = []  # each would take a whole call to find another kernel's rounding
        if finding is None or finding.fault:
            return False
        self._unproven[cut] -= finding.proven
        # A glance at the end shows in the call's time, as those on the way do not.
        if finding.rough and finding.proven and self._later[-1:] == [self._final]:
            self._later.pop()
        return True

    def _try_early(self, index: int, place: Chunk, arrays: Any) -> None:
        inputs = self._trials.put(self._subject.arguments(arrays))
        chunk = self._subject.chunk(place)
        with self._trials.at(index, chunk) as current, self._keeper.quiet():
            sample = Sample(index, chunk, inputs, self._trials.call(inputs))
        if current._asked:
            raise NoTrial
        if self._is_proven:
            self._require_no_new_state(sample)
            self._begin(sample, may_call=True)
            self.settle(0)
        else:
            self._examine(sample, self._cuts)

    def _examine(self, sample: Sample, cuts: Sequence[int]) -> None:
        cuts = [cut for cut in cuts if self._unproven[cut]]
        if sample.item == self._examined or not cuts:
            return
        self._require_no_new_state(sample)
        self._examined, self._examinations = sample.item, self._examinations + 1
        self._due = sample.item + 2 ** max(0, self._examinations - _FREE_EXAMINATIONS)
        examine = self._examiner.examine
        with self._extra_calls(sample) as state:
            findings = {cut: examine(sample, cut, self._unproven[cut], state) for cut in cuts}
        for cut, finding in findings.items():
            if finding.fault:
                raise CutError(self._refusal(sample, cut, *finding.fault))
            # guard: rounding-is-judged-once
            self._later = [] if finding.rounded else self._later
            self._unproven[cut] -= finding.proven

    def _extra_calls(self, sample: Sample) -> contextlib.AbstractContextManager[Snapshot]:
        assert self._last is not None
        # Such as a filter whose last rows were blank so far. The replay gives them back.
        replay = functools.partial(self._trials.call, self._last.inputs)
        return self._keeper.extra_calls(self._trials.at(sample.item, sample.chunk), replay)

    def _require_no_new_state(self, sample: Sample) -> None:
        # guard: state-that-changes-late-ends-the-check
        if self._keeper.look() > (Change.GROWN if self._may_have_cached(sample) else Change.NONE):
            raise NoTrial

    def _may_have_cached(self, sample: Sample) -> bool:
        """Tell whether `fn` has since met a new shape, and `combine` cannot be what has grown."""
        assert self._last is not None
        new_shape = self._last.inputs[0].shape != sample.inputs[0].shape
        return new_shape and (self._combine is None or self._combine.inert)
