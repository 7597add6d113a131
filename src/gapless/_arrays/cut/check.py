"""Checks, as a call runs, that its result does not depend on where the input is cut.

`fn` runs once for each chunk, and programs rely on that. So it is called again only after a real
call has changed nothing that it can reach.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gapless._arrays.cut.comparisons import Glance
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.gap_check import Lasting
from gapless._arrays.cut.keeper import NO_RIVALS, Keeper, Rivals, undone
from gapless._arrays.cut.refusals import OVERWRITTEN, refusal
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import NoTrial, Sample, Trials, harmless
from gapless._arrays.download import Download
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._core.current import running
from gapless._core.errors import CutError
from gapless._frameworks.state import Change, Snapshot

_CHANGES_OF_STATE = 3  # calls in a row that change something. Fewer may be filling caches.
_FREE_EXAMINATIONS = 6  # after so many, the intervals between them double

Ahead = Callable[[bool], tuple[int, Chunk, Any] | None]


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

    @property
    def arrived(self) -> bool:
        return all(download.done for download in self.downloads)


class CutCheck:
    """`cuts` are the numbers of the plan's cuts to check.

    In place, `ahead` reads a chunk that is not uniform: the next, or with True a far one. With
    `prompt`, each chunk is judged before it is written, so that a journal never records one that is
    refused. Once a chunk has passed, only those at the indexes `later` get a glance, since the data
    may be of another kind there. The `lasting` checks go on to the end.
    """

    def __init__(
        self, trials: Trials, subject: Subject, cuts: Sequence[int], *,
        combine: Combine | None, in_place: bool, ahead: Ahead | None, prompt: bool,
        maker: str = "fn", later: Sequence[int] = (), rivals: Rivals = NO_RIVALS,
        lasting: Sequence[Lasting] = (),
    ) -> None:  # fmt: skip
        self.subject, self._cuts, self._combine = subject, cuts, combine
        self._examiner = Examiner(trials, subject, combine)
        self._in_place, self._ahead = in_place, ahead
        self._lag = 0 if prompt else 1
        self._trials, self.active = trials, True
        self._later, self._final, self._rivals = list(later), max(later, default=None), rivals
        self._kept: Keeper | None = None
        self._unproven: dict[int, set[int]] = {}  # the leaves, by cut, once a call has been clean
        self._pending: list[Pending] = []
        self._fresh: Sample | None = None
        self._last: Sample | None = None
        self._calls = self._changes = self._examinations = self._due = 0
        self._examined = self._index = -1
        self._passed = False
        self._lasting = lasting
        self._belated: str | None = None
        self._refusal = functools.partial(refusal, subject, combine, maker)

    def has_seen_no_state(self) -> bool:
        """Tell, after a run, whether a real call has changed nothing, and nor has any since."""
        if not self._unproven:
            return False
        with harmless(self.stop):
            # guard: state-that-began-late-gets-no-last-calls
            if self._kept is not None and self._kept.look():
                raise NoTrial
        clean = self._kept is not None
        if not self.active:
            self.stop()
        return clean

    @property
    def _keeper(self) -> Keeper:
        assert self._kept is not None
        return self._kept

    @property
    def nbytes(self) -> int:
        """The memory that it needs while it keeps no chunk."""
        return sum(check.nbytes for check in self._lasting)

    def is_due_within(self, count: int) -> bool:
        """Tell whether it will keep a copy of any of so many chunks after the last."""
        rests = self._passed and self._last is None
        # guard: later-chunks-get-a-glance
        soon = any(index <= self._index + count for index in self._later[:1])
        return self.active and (soon or not rests)

    def wants(self, index: int) -> bool:
        """Tell whether to `observe` the chunk of this index, which is the next."""
        self._index = index
        return self.is_due_within(0)

    def observe(self, compute: Any, chunks: Any, state: Snapshot | None) -> Any:
        """Make the real call. The first comes with the `state` from before it."""
        if self._kept is None and state is not None:
            self._kept = Keeper(state, self._rivals)
        current = running.item
        assert current is not None
        assert isinstance(current._place, Chunk)
        inputs = self._keep(chunks)
        if inputs is None:
            return compute(chunks)
        # A kernel on another stream may write to the chunks, and must wait for their copies.
        result = self._trials.link.compute(compute, chunks)
        self._calls += 1
        with harmless(self.stop):
            # guard: fn-that-asks-where-it-is-is-not-checked
            if current._asked:
                raise NoTrial
            kept = self._trials.keep_result(result)
            self._fresh = Sample(current._index, self.subject.chunk(current._place), inputs, kept)
            if self._in_place or not self._lag:
                # The extra calls may refill an array that `fn` returns each time.
                # guard: result-is-safe-from-extra-calls
                result = self._trials.present(kept)
                self.proceed()
        return result

    def proceed(self) -> None:
        """Work on the last chunk. Once its download has begun, this holds up nothing."""
        sample, self._fresh = self._fresh, None
        with harmless(self.stop):
            for check in self._lasting if self._kept else ():
                check.take_result(self._keeper.state)
        if sample is not None:
            with harmless(self.stop):
                self._take(sample)
        for check in self._lasting:
            if check.has_work:
                self._give_turn(check, ended=False)

    def _give_turn(self, check: Lasting, ended: bool) -> None:
        if not (check.active and self._unproven):
            return
        with harmless(self.stop):
            # Its look at the state would hide a change from the verdicts that are pending.
            settle = functools.partial(self._settle, 0)
            may_call = ended or not self._waits_for_combine
            if may_call and (found := check.proceed(self._keeper, settle, ended)):
                self._refuse(self._refusal(found.sample, found.number, *found.fault, found.rows))

    def _refuse(self, message: str) -> None:
        # guard: in-place-run-is-refused-only-at-its-end
        if not self._in_place:
            raise CutError(message)
        self._belated = f"{message} {OVERWRITTEN}"
        self.stop()

    def _keep(self, chunks: Any) -> list[Any] | None:
        with harmless(self.stop):
            if self._keeper.state.unknown:
                raise NoTrial
            self.catch_up()
            if self.is_due_within(0):
                return self._trials.keep(chunks).leaves
        return None

    def catch_up(self) -> None:
        """Reach a verdict on all that has been seen, if that takes no wait."""
        with harmless(self.stop):
            if not self._waits_for_combine and all(pending.arrived for pending in self._pending):
                self._settle(0)

    def finish(self) -> None:
        """Reach a verdict on all that has been seen."""
        with harmless(self.stop):
            self._settle(0)
        for check in self._lasting:
            self._give_turn(check, ended=True)
        if self._belated is not None:
            raise CutError(self._belated)

    def stop(self) -> None:
        self._let_go()
        self.active, self._kept = False, None
        for check in self._lasting:
            check.stop()

    def _leave_to_callbacks(self) -> None:
        """Stop, but go on watching the state for the check of the callbacks, if there are any."""
        keeper = self._kept if self._rivals.code else None
        self.stop()
        self._kept = keeper

    def _rest(self, sample: Sample) -> None:
        self._later = [index for index in self._later if index > sample.item]
        self._passed = True
        if self._later or any(check.active for check in self._lasting):
            self._let_go()
        else:
            self._leave_to_callbacks()

    def _let_go(self) -> None:
        for pending in self._pending:
            for download in pending.downloads:
                download.cancel()
        self._pending, self._last = [], None
        self._examiner.forget()

    def _take(self, sample: Sample) -> None:
        before, self._last = self._last, sample
        if before is not None and self._unproven:
            pairs = zip(before.result.leaves, sample.result.leaves, strict=True)
            changes = self._trials.start_download([self._trials.differs(*pair) for pair in pairs])
            self._pending.append(Pending(sample, {}, changes, before))
        # guard: later-glance-needs-an-fn-without-state
        elif self._passed and self._keeper.look():
            self.stop()
        elif self._passed or self._is_clean(sample):
            self._begin(sample)
        # guard: in-place-is-checked-before-the-first-write
        if self._in_place and self._calls == 1:
            self._settle(0)
            self._look_ahead(sample)
        elif not self._waits_for_combine:
            # The device has the next chunk's work meanwhile, so this wait does not leave it idle.
            self._settle(self._lag)

    def _begin(self, sample: Sample) -> None:
        self._unproven = {cut: set(range(len(sample.result.leaves))) for cut in self._cuts}
        # guard: contested-state-gets-no-extra-calls
        if not self._passed and self._keeper.is_contested:
            self._leave_to_callbacks()
        else:
            self._pending.append(Pending(sample, self._glances(sample)))

    @property
    def _waits_for_combine(self) -> bool:
        """`combine` too must be seen to change nothing, and it first runs after two chunks."""
        return self._combine is not None and self._calls < 3 and not self._combine.inert

    def _is_clean(self, sample: Sample) -> bool:
        change = self._keeper.look(first=True)
        if change is Change.GROWN and self._in_place and self._calls == 1 and self._ahead:
            # A cache has filled, or so it seems. No second chunk can tell before the first write.
            with undone(self._keeper.state), self._keeper.quiet():
                self._trials.call(sample.inputs)
            return True
        self._changes += 1
        if change and self._changes == _CHANGES_OF_STATE:
            raise NoTrial
        # guard: fn-with-state-is-not-called-again
        return not change

    def _extra_calls(self, sample: Sample) -> contextlib.AbstractContextManager[Snapshot]:
        last = self._last
        assert last is not None
        # Such as a filter whose last rows were blank so far. The replay gives them back.
        replay = functools.partial(self._trials.call, last.inputs)
        return self._keeper.extra_calls(self._trials.at(sample.item, sample.chunk), replay)

    def _glances(self, sample: Sample) -> dict[int, Glance | None]:
        if self._waits_for_combine:
            return dict.fromkeys(self._cuts)
        with self._extra_calls(sample) as state:
            return {cut: self._examiner.glance(sample, cut, state) for cut in self._cuts}

    def _settle(self, left: int) -> None:
        while self.active and len(self._pending) > left:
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
            if self._passed or not any(self._unproven.values()):
                self._rest(sample)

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

    def _look_ahead(self, sample: Sample) -> None:
        """In place, a later chunk has its turn now, and none once this one has passed."""
        self._later = []
        if not (self.active and self._unproven):
            return
        self._examine(sample, self._cuts)
        self._last, passed = sample, not any(self._unproven.values())
        # A second opinion is not worth the risk of undoing another thread's change.
        wanted = not passed or not self._keeper.others_times()
        if wanted and self._ahead and (found := self._ahead(passed)):
            self._require_no_new_state(sample)
            # guard: look-ahead-is-undone
            with undone(self._keeper.state):
                self._try_early(sample, *found)
        self._due = 0
        if passed or not any(self._unproven.values()):
            self._rest(sample)

    def _try_early(self, first: Sample, index: int, chunk: Chunk, arrays: Any) -> None:
        inputs = self._trials.put(self.subject.arguments(arrays))
        sample = first._replace(item=index, chunk=self.subject.chunk(chunk), inputs=inputs)
        with self._trials.at(sample.item, sample.chunk) as current, self._keeper.quiet():
            sample = sample._replace(result=self._trials.call(inputs))
        if current._asked:
            raise NoTrial
        if any(self._unproven.values()):
            self._examine(sample, self._cuts)
        else:
            self._require_no_new_state(sample)
            self._begin(sample)
            self._settle(0)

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

    def _require_no_new_state(self, sample: Sample) -> None:
        # guard: state-that-changes-late-ends-the-check
        if self._keeper.look() > (Change.GROWN if self._may_have_cached(sample) else Change.NONE):
            raise NoTrial

    def _may_have_cached(self, sample: Sample) -> bool:
        """Tell whether `fn` has since met a new shape, and `combine` cannot be what has grown."""
        assert self._last is not None
        new_shape = self._last.inputs[0].shape != sample.inputs[0].shape
        return new_shape and (self._combine is None or self._combine.inert)
