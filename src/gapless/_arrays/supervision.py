"""Runs a call's chunks: checks their cut, and shrinks automatic ones that do not fit."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

from gapless._arrays import planning
from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut.callbacks import CallbackCheck
from gapless._arrays.cut.chain import Callbacks, Chain
from gapless._arrays.cut.check import CutCheck
from gapless._arrays.cut.choice import gap_checks
from gapless._arrays.cut.chunk_check import Ahead
from gapless._arrays.cut.gap_check import Lasting
from gapless._arrays.cut.review import Review
from gapless._arrays.cut.state import state_of
from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Trials
from gapless._arrays.fold import Combine
from gapless._arrays.geometry import Chunk, Plan
from gapless._arrays.keeper import NO_RIVALS, Rivals
from gapless._arrays.tiles.sizing import TooHeavy
from gapless._core.current import running
from gapless._core.errors import is_out_of_memory
from gapless._engine.item import Item
from gapless._engine.sinks import Sink
from gapless._frameworks import agreement
from gapless._frameworks.state import Snapshot, affordable

Compute = Callable[[Any], Any]


class Supervisor:
    """Runs a call's chunks, and watches `fn` unless the user has accepted the cut."""

    def __init__(
        self, call: ChunkedCall, combine: Combine | None, is_local: bool,
        callbacks: Callbacks | None = None,
    ) -> None:  # fmt: skip
        """`callbacks` are the user's own `before` and `after`, if the call's wrap them."""
        self._callbacks = callbacks or (call.settings.before, call.settings.after)
        self._postponed: list[CallbackCheck] = []
        self._call, self._combine, self._is_local = call, combine, is_local
        self._check: CutCheck | None = None
        self._lasting: list[Lasting] = []
        self._rivals = NO_RIVALS  # of the check, where there is one
        self._prepared: Snapshot | None = None  # from before the first call of `before`
        self._early: Snapshot | None = None  # from before the first call of `fn`
        self._started = False
        self._lack: BaseException | None = None

    def run(self, run: range, sink: Sink, compute: Compute | None = None) -> None:
        if not self._started:
            self._begin()
        self._run(run, sink, compute)
        postponed, self._postponed = self._postponed, []
        if postponed and self._check is not None:
            with self._call.link.scope():
                is_harmless = self._check.has_seen_no_state()
            try:
                if is_harmless:
                    any(check.run_last() for check in postponed)
            finally:
                self._call.drop_wholes()

    def _run(self, run: range, sink: Sink, compute: Compute | None) -> None:
        call = self._call
        compute, check = compute or call.launch, self._check
        if (check is None or not check.active) and (self._started or not self._may_shrink):
            return call.run(run, sink, compute)
        watched = functools.partial(self._compute, compute)
        try:
            if check is None or not check.active:
                return call.run(run, sink, watched, meanwhile=self._look_early)
            for lasting in self._lasting:
                lasting.begin(run, sink)
            followed = cast(Sink, _Followed(sink, check.proceed))
            return call.run(run, followed, watched, check, self._look_early)
        except BaseException as error:
            # The batch that it has seen is not computed again.
            if check is not None and not isinstance(error, TooHeavy):
                check.stop()
            raise

    def awaits_verdict(self, run: range) -> bool:
        """Tell whether these chunks, which are written, should not yet count as done.

        The last verdict comes after the last write. If it is never reached, the run that resumes
        must have the last full chunk to compute, or it would publish unchecked.
        """
        is_last = run.stop >= self._call.plan.count - 1
        return is_last and any(check.active for check in self._lasting)

    def shrink(self, error: BaseException) -> bool:
        """Halve the chunk, if `fn` found no room for the first, and to start again does no harm."""
        if isinstance(error, TooHeavy):
            self._call.follow(self._call.grouping.regrouped(error.weight))
            return True
        lack, self._lack = self._lack, None
        smaller = planning.halved(self._call.tiles) if error is lack else None
        # guard: chunk-shrinks-only-without-state
        if smaller is None or (self._prepared is not None and not self._prepared.is_unchanged()):
            return False
        self._call.cut_into(smaller)
        self._started = False
        return True

    @property
    def _may_shrink(self) -> bool:
        call = self._call
        return self._is_local and not call.options.resume and any(c.auto for c in call.tiles.cuts)

    def _begin(self) -> None:
        call, plan, combine = self._call, self._call.tiles, self._combine
        # With `blend`, `before` may be called twice for a tile in any case.
        regroups = call.plan is not plan and call.options.blend is None
        if (self._may_shrink or regroups) and call.settings.before is not None:
            self._prepared = Snapshot(call.settings.before)
            if regroups:
                call.grouping.restart_only_if(self._prepared.is_unchanged)
        hidden = combine is not None and combine.is_default
        cuts = [
            number
            for number, cut in enumerate(plan.cuts)
            # A chunk of one unit cannot be cut again, and `fn` is never given a longer one.
            if (cut.auto or hidden) and cut.unit < cut.step < cut.length
        ]
        self._check = self._early = None
        self._lasting, self._postponed = [], []
        self._rivals = NO_RIVALS
        if not cuts:
            return
        self._rivals = Rivals.of(self._callbacks, (o.array for o in call.inputs), call.options.out)
        chains = self._chains()
        review = self._review(chains, cuts)
        if any(self._callbacks):
            together = [CallbackCheck(chain, cuts) for chain in chains]
            # guard: before-and-after-are-checked
            self._postponed = [] if together[0].run_first(review) else together
        merge = combine.merge if combine else None
        subject = Subject.of_batches(call, self._callbacks[1])
        trials = Trials(call.link, subject.apply, merge, call.settings.memory or 0)
        for number in cuts if call.plan is plan else ():
            self._lasting += gap_checks(call, subject, trials, number, combine, self._is_local)
        self._lasting += filter(None, [review])
        self._check = CutCheck(
            trials, subject, cuts,
            combine=combine, ahead=self._ahead(),
            in_place=bool(call.overwritten), prompt=bool(call.options.resume),
            later=_later(plan, call.options.batch or 1, combine is not None),
            rivals=self._rivals, lasting=self._lasting,
        )  # fmt: skip

    def _chains(self) -> list[Chain]:
        """Return the ways to check the call outside its line, if the line leaves a need for one."""
        call, (before, after) = self._call, self._callbacks
        if not (before or after or call.overwritten or call.plan is not call.tiles):
            return []
        chains = [Chain(call, (before, after), self._combine)]
        # guard: after-with-state-leaves-the-rest-checked
        if after and (before or call.plan is not call.tiles):
            chains.append(Chain(call, (before, None), self._combine, precedes_after=True))
        return chains

    def _review(self, chains: list[Chain], cuts: list[int]) -> Review | None:
        call = self._call
        # In place, another worker or an earlier run may have written already.
        is_untouched = not call.overwritten or (self._is_local and not call.options.resume)
        if not (chains and cuts and is_untouched):
            return None
        may_read = all(operand.stable for operand in call.inputs) and not any(self._callbacks)
        early = bool(call.overwritten) and may_read
        return Review(chains, cuts, self._rivals, is_local=self._is_local, early=early)

    def _ahead(self) -> Ahead | None:
        call = self._call
        if not call.overwritten or call.settings.before is not None:
            return None
        if all(operand.stable for operand in call.inputs):
            return functools.partial(_varied, call)
        # Once the line has started, only its own thread may read these.
        return {far: _varied(call, far) for far in (False, True)}.get

    def _look_early(self) -> None:
        """Use the wait for the first upload, where no callback can change anything during it."""
        call = self._call
        if not self._started and call.settings.before is None and call.link.decided:
            # An error comes again in its place, where it is explained.
            with contextlib.suppress(Exception), call.link.scope():
                self._early = self._snapshot()

    def _compute(self, compute: Compute, chunks: Any) -> Any:
        state, check = None if self._started else self._early or self._snapshot(), self._check
        self._started, self._early = True, None
        if state is not None and self._may_shrink:
            compute = functools.partial(self._noting_lack, compute, state)
        assert running.item is not None
        if check is None:
            return compute(chunks)
        if not check.wants(running.item._index):
            return check.watched(compute)(chunks)
        observe = functools.partial(check.observe, chunks=chunks, state=state)
        return check.subject.observed(observe, compute)

    def _noting_lack(self, compute: Compute, state: Snapshot, chunks: Any) -> Any:
        try:
            return compute(chunks)
        except Exception as error:
            if is_out_of_memory(error) and state.is_unchanged():
                self._lack = error
            raise

    def _snapshot(self) -> Snapshot:
        call, combine = self._call, self._combine
        # The default is an object, which would count as something that could change.
        # guard: default-combine-is-no-state
        functions = () if combine is None or combine.is_default else combine.functions
        if not self._check:
            # A call of one chunk may be over sooner than a large array is copied.
            most = affordable(call.settings.facts["chunk_bytes"])
            return Snapshot(*call.reach(), *functions, most_bytes=most, muted=True)
        rivals = self._rivals.code
        theirs = Snapshot(*rivals, shared=False, most_bytes=0).attributes if rivals else ()
        return state_of(call, *functions, theirs=theirs)


class _Followed:
    """A sink, with work to do each time that it has received a result."""

    def __init__(self, sink: Sink, then: Callable[[], None]) -> None:
        self._sink, self._then = sink, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)

    def receive(self, item: Item, result: Any) -> None:
        self._sink.receive(item, result)
        self._then()


def _later(plan: Plan, batch: int, folds: bool) -> list[int]:
    """Return a few indexes at growing intervals. Copies are still under way behind the last."""
    stub = 2 * plan.chunk(plan.count - 1).size < plan.chunk(0).size
    last = min(plan.count * 3 // 4 if folds else plan.count, plan.count - batch - stub)
    powers = (batch * 4**power for power in itertools.count(2))
    return [*itertools.takewhile(lambda index: 2 * index <= last, powers), last]


def _varied(call: ChunkedCall, far: bool) -> tuple[int, Chunk, Any] | None:
    plan: Plan = call.tiles
    for index in range(plan.count * 3 // 4, 0, -1) if far else range(1, plan.count):
        chunk = plan.chunk(index)
        arrays = call.read(chunk)
        if any(agreement.varies_along(a, axis) for a in arrays for axis in plan.axes):
            return index, chunk, arrays
    return None
