"""Checks, as a call runs, that its result does not depend on where the input is cut.

`fn` runs once for each chunk, and programs rely on that. So it is only watched until a real call
has changed nothing that it can reach. Then the check of the chunks and the lasting checks get their
turns, which end as soon as an extra call could do harm.
"""

import functools
from collections.abc import Sequence
from typing import Any

from gapless._arrays.cut.chunk_check import Ahead, ChunkCheck
from gapless._arrays.cut.gap_check import Lasting
from gapless._arrays.cut.refusals import refusal
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Sample, Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk
from gapless._arrays.harmless import NoTrial, harmless
from gapless._arrays.keeper import CHANGES_OF_STATE, NO_RIVALS, Keeper, Rivals, undone
from gapless._arrays.targets import OVERWRITTEN
from gapless._core.current import running
from gapless._core.errors import CutError
from gapless._frameworks.state import Change, Snapshot

# The first look at the state, the glance and its verdict each take most of the time between two
# chunks. One after the other they would leave the link idle, so each gets a turn of its own.
_LAGGING_CALLS = 2


class CutCheck:
    """`cuts`, `later` and `ahead` are for the `ChunkCheck`. The `lasting` checks go on to the end.

    With `prompt`, each chunk is judged before it is written, so that a journal never records one
    that is refused.
    """

    def __init__(
        self, trials: Trials, subject: Subject, cuts: Sequence[int], *,
        combine: Combine | None, in_place: bool, ahead: Ahead | None, prompt: bool,
        maker: str = "fn", later: Sequence[int] = (), rivals: Rivals = NO_RIVALS,
        lasting: Sequence[Lasting] = (),
    ) -> None:  # fmt: skip
        self.subject, self._trials, self._combine = subject, trials, combine
        self._in_place, self._ahead, self._prompt = in_place, ahead, prompt
        self._cuts, self._later, self._rivals, self._lasting = cuts, later, rivals, lasting
        self._refusal = functools.partial(refusal, subject, combine, maker)
        self.active = True
        self._kept: Keeper | None = None  # from the first real call on
        self._chunks: ChunkCheck | None = None  # from the first that has changed nothing
        self._fresh: Sample | None = None
        self._held: Sample | None = None  # for the next turn
        self._calls, self._index = 0, -1
        self._belated: str | None = None

    @property
    def nbytes(self) -> int:
        """The memory that it needs while it keeps no chunk."""
        return sum(check.nbytes for check in self._lasting)

    def is_due_within(self, count: int) -> bool:
        """Tell whether it will keep a copy of any of so many chunks after the last."""
        return self.active and (not self._chunks or self._chunks.is_due_by(self._index + count))

    def wants(self, index: int) -> bool:
        """Tell whether to `observe` the chunk of this index, which is the next."""
        self._index = index
        return self.is_due_within(0)

    def watched(self, compute: Any, copies: Any = None) -> Any:
        """Return `compute` with the lasting checks around it."""
        for check in self._lasting:
            if check.active:
                compute = functools.partial(check.observe, compute, copies=copies)
        return compute

    def observe(self, compute: Any, chunks: Any, state: Snapshot | None) -> Any:
        """Make the real call. The first comes with the `state` from before it."""
        if self._kept is None and state is not None:
            self._kept = Keeper(state, self._rivals)
        current = running.item
        assert current is not None
        assert isinstance(current._place, Chunk)
        inputs = self._keep(chunks)
        compute = self.watched(compute, inputs)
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
            if self._in_place or self._prompt:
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
            if sample is not None and self.active:
                self._take(sample)
        for check in self._lasting:
            if check.has_work:
                self._give_turn(check, ended=False)

    def catch_up(self) -> None:
        """Reach a verdict on all that has been seen, if that takes no wait."""
        with harmless(self.stop):
            if self._chunks and self._may_call and not self._held and self._chunks.has_arrived:
                self._settle()

    def finish(self) -> None:
        """Reach a verdict on all that has been seen."""
        with harmless(self.stop):
            self._settle()
        for check in self._lasting:
            self._give_turn(check, ended=True)
        if self._belated is not None:
            raise CutError(self._belated)

    def has_seen_no_state(self) -> bool:
        """Tell, after a run, whether a real call has changed nothing, and nor has any since."""
        if self.active and not self._chunks:
            return False
        with harmless(self.stop):
            # guard: state-that-began-late-gets-no-last-calls
            if self._kept is not None and self._kept.look():
                raise NoTrial
        clean = self._kept is not None
        if not self.active:
            self.stop()
        return clean

    def stop(self) -> None:
        if self._chunks:
            self._chunks.let_go()
        self.active, self._kept, self._chunks, self._held = False, None, None, None
        for check in self._lasting:
            check.stop()

    @property
    def _keeper(self) -> Keeper:
        assert self._kept is not None
        return self._kept

    @property
    def _may_call(self) -> bool:
        """`combine` too must be seen to change nothing, and it first runs after two chunks."""
        return self._combine is None or self._calls > 2 or self._combine.inert

    def _keep(self, chunks: Any) -> list[Any] | None:
        with harmless(self.stop):
            if self._keeper.state.unknown:
                raise NoTrial
            self.catch_up()
            if self.is_due_within(0):
                return self._trials.keep(chunks).leaves
        return None

    def _take(self, sample: Sample) -> None:
        if not self._chunks and self._is_clean(sample):
            self._begin()
        if self._chunks and self._calls <= _LAGGING_CALLS and self._may_lag:
            self._take_held()
            self._held = sample
            return
        if self._held:
            self._settle()
        if not (self._chunks and self._chunks.is_due_by(sample.item)):
            return
        self._chunks.take(sample, self._may_call)
        # guard: in-place-is-checked-before-the-first-write
        if self._in_place and self._calls == 1:
            self._settle()
            if self._chunks:
                self._chunks.look_ahead(sample, self._ahead)
                self._settle()
        elif self._may_call:
            # The device has the next chunk's work meanwhile, so this wait does not leave it idle.
            self._settle(left=0 if self._prompt else 1)

    @property
    def _may_lag(self) -> bool:
        """Whether later real calls leave an earlier chunk as good to try as their own."""
        is_urgent = self._in_place or self._prompt or not self._trials.link.asynchronous
        return not is_urgent and self._combine is None and self._keeper.state.only_computes

    def _take_held(self) -> None:
        held, self._held = self._held, None
        # guard: held-chunk-is-checked
        if held and self._chunks and self._chunks.is_due_by(held.item):
            self._chunks.take(held, may_call=True)

    def _begin(self) -> None:
        # guard: contested-state-gets-no-extra-calls
        if self._keeper.is_contested:
            self._leave_to_callbacks()
        else:
            self._chunks = ChunkCheck(
                self._trials, self.subject, self._keeper, self._cuts,
                combine=self._combine, later=self._later, refusal=self._refusal,
            )  # fmt: skip

    def _is_clean(self, sample: Sample) -> bool:
        change = self._keeper.look()
        if change is Change.GROWN and self._in_place and self._calls == 1 and self._ahead:
            # A cache has filled, or so it seems. No second chunk can tell before the first write.
            with undone(self._keeper.state), self._keeper.quiet():
                self._trials.call(sample.inputs)
            return True
        if change and self._calls >= CHANGES_OF_STATE:
            raise NoTrial
        # guard: fn-with-state-is-not-called-again
        return not change

    def _settle(self, left: int = 0) -> None:
        if self._chunks:
            self._chunks.settle(left)
            if self._held:
                self._take_held()
                self._chunks.settle(left)
            if self._chunks.is_over and not any(check.active for check in self._lasting):
                self._leave_to_callbacks()

    def _give_turn(self, check: Lasting, ended: bool) -> None:
        if not (check.active and self._chunks and (ended or self._may_call)):
            return
        with harmless(self.stop):
            # Its look at the state would hide a change from the verdicts that are pending.
            if found := check.proceed(self._keeper, self._settle, ended):
                self._refuse(self._refusal(found.sample, found.number, *found.fault, found.rows))

    def _refuse(self, message: str) -> None:
        # guard: in-place-run-is-refused-only-at-its-end
        if not self._in_place:
            raise CutError(message)
        self._belated = f"{message} {OVERWRITTEN}"
        self.stop()

    def _leave_to_callbacks(self) -> None:
        """Stop, but go on watching the state for the check of the callbacks, if there are any."""
        keeper = self._kept if self._rivals.code else None
        self.stop()
        self._kept = keeper
