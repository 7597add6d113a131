"""Keeps the state of `fn` or `finish` as the real calls have left it, whatever the extra calls do.

A real call that changes nothing proves little about other rows: `fn` may count those that repeat.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from gapless._arrays.harmless import NoTrial
from gapless._core.current import Current
from gapless._engine.stage import WorkerThread
from gapless._frameworks import code
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Change, Place, Snapshot

Call = Callable[[], object]

CHANGES_OF_STATE = 3  # real calls that change something. Fewer may be filling caches.
_ONLY_DRAW_BARS = ("rich.", "tqdm.")


class Rivals(NamedTuple):
    """What the call's own threads work on while `fn` is called again."""

    code: Sequence[Any] = ()
    """Callbacks, and inputs that read themselves."""
    out: Any = None
    since: float = math.inf
    """Workers that were made before this time are another call's."""

    @classmethod
    def of(cls, callbacks: Iterable[Any], inputs: Iterable[Any], out: Any) -> Self:
        """Call it before the line starts. A callback may be None."""
        own = (array for array in inputs if not code.is_library(type(array).__module__))
        return cls([*filter(None, callbacks), *own], out, time.monotonic())


NO_RIVALS = Rivals()


class Keeper:
    """`state` is from before the first real call."""

    def __init__(self, state: Snapshot, rivals: Rivals = NO_RIVALS) -> None:
        self.state, self._rivals = state, rivals
        # From before the state was taken, and from the last time that `can_undo` was asked.
        self._times = self._times_asked = self.others_times()

    def look(self) -> Change:
        """Return what has changed since the last look."""
        self._times = self.others_times()
        before, self.state = self.state, self.state.again()
        if self.state.unknown:
            raise NoTrial
        return before.change_to(self.state)

    @property
    def is_contested(self) -> bool:
        """Whether `fn` assigns to something that a rival uses, which would see any change."""
        rebound = self.state.rebound(constructors=False)
        return bool(rebound and self._rivals.code and self._reach().uses(rebound))

    def can_undo(self) -> bool:
        """Tell whether no change by an extra call would have to stay."""
        state, before, self._times_asked = self.state, self._times_asked, self.others_times()
        if state.only_computes or state.insists_on_warning or before != self._times_asked:
            return state.only_computes
        # A thread that wakes meanwhile could have made the change.
        # guard: fn-that-fills-gets-no-borders-beside-a-thread
        if before and state.may_fill:
            return False
        theirs = self._reach()
        shared = state.fillable() & state.shared_with(theirs)
        return not (shared - state.unused_generators() or theirs.uses(state.rebound()))

    @contextlib.contextmanager
    def extra_calls(
        self, at: contextlib.AbstractContextManager[Current], replay: Call
    ) -> Iterator[Snapshot]:
        """Do as `undoing` does, with `fn` at this place, for which it must not ask."""
        with at as current, self.guarding(replay):
            yield self.state
        if current._asked:
            raise NoTrial

    def guarding(self, replay: Call | None = None) -> contextlib.AbstractContextManager[object]:
        """Do as `undoing` does, unless there is nothing to change."""
        # The next chunk waits for this, and a look takes a fifth of a glance's time.
        return self.quiet() if self.state.only_computes else self.undoing(replay)

    def quiet(self) -> contextlib.AbstractContextManager[None]:
        # guard: extra-calls-print-nothing
        return muted() if self.state.speaks else contextlib.nullcontext()

    @contextlib.contextmanager
    def undoing(self, replay: Call | None = None) -> Iterator[Snapshot]:
        """For extra calls, directly after a look. Any change but a cache's ends the check.

        `replay` repeats the last real call, which gives back what could not be restored.
        """
        before = self.state
        with self.quiet():
            try:
                yield before
            finally:
                later = before.again()
                change = Change.CHANGED if later.unknown else before.change_to(later)
                if change:
                    alone = self._times == self.others_times()
                    # guard: extra-calls-are-undone
                    before.restore(later, self._own(later, alone))
                self.state = before.again() if change else later
                if change and replay and before.change_to(self.state) > Change.GROWN:
                    # guard: filters-state-is-put-back
                    replay()
                if change > Change.GROWN:
                    raise NoTrial

    def others_times(self) -> list[object]:
        """Return the CPU time of each thread that is not the call's. It stands still in a wait."""
        this, since = threading.current_thread(), self._rivals.since
        return [
            _cpu_time(thread)
            for thread in threading.enumerate()
            if not type(thread).__module__.startswith(_ONLY_DRAW_BARS)
            # guard: another-calls-workers-are-others
            if thread is not this and not (isinstance(thread, WorkerThread) and thread.made > since)
        ]

    def _own(self, later: Snapshot, alone: bool) -> set[Place]:
        """Return the places whose changes can only be `fn`'s."""
        theirs, rebound = self._reach(), self.state.rebound() | later.rebound()
        # guard: callbacks-changes-are-not-undone
        filled = self.state.fillable() - self.state.shared_with(theirs)
        filled -= self.state.unused_generators() if self.others_times() else set()
        # guard: other-threads-changes-are-not-undone
        return {*(rebound - theirs.uses(rebound)), *(filled if alone else ())}

    def _reach(self) -> Snapshot:
        theirs, out, _ = self._rivals
        # guard: results-are-not-undone
        return Snapshot(*theirs, out, shared=bool(theirs), most_bytes=0)


@contextlib.contextmanager
def undone(state: Snapshot) -> Iterator[Snapshot]:
    """For calls that may well change something, while no callback is running."""
    if state.unknown:
        raise NoTrial
    try:
        yield state
    finally:
        if state.change_to(later := state.again()):
            # guard: early-calls-spare-what-they-do-not-name
            own: set[Place] = {*state.rebound(), *later.rebound(), *state.fillable()}
            # guard: early-calls-are-undone
            state.restore(later, own)
            raise NoTrial


def _cpu_time(thread: threading.Thread) -> object:
    # This is Linux's id of that clock. `pthread_getcpuclockid` may crash once a thread has ended.
    with contextlib.suppress(OSError):
        if thread.native_id is not None:
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return object()
