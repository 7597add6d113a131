"""Keeps `fn`'s state as the real calls have left it, whatever the extra calls do.

A real call that changes nothing proves little about other rows: `fn` may count those that repeat.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gapless._arrays.cut.trials import NoTrial
from gapless._engine.stage import WorkerThread
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Change, Snapshot


class Rivals(NamedTuple):
    """What gapless's own threads work on while `fn` is called again."""

    code: Sequence[Any] = ()
    """Callbacks, and inputs that read themselves."""
    out: Any = None


NO_RIVALS = Rivals()


class Keeper:
    """`state` is from before the first real call."""

    def __init__(self, state: Snapshot, rivals: Rivals = NO_RIVALS) -> None:
        self.state, self._rivals = state, rivals

    def look(self) -> Change:
        """Return what has changed since the last look."""
        before, self.state = self.state, self.state.again()
        if self.state.unknown:
            raise NoTrial
        return before.change_to(self.state)

    @property
    def is_contested(self) -> bool:
        """Whether `fn` assigns to what a rival reaches, which would see any change."""
        rebound = self.state.rebound()
        return bool(rebound and rebound - self._apart_from(self._rivals.code))

    def quiet(self) -> contextlib.AbstractContextManager[None]:
        # guard: extra-calls-print-nothing
        return muted() if self.state.speaks else contextlib.nullcontext()

    @contextlib.contextmanager
    def undoing(self, replay: Callable[[], object] | None = None) -> Iterator[Snapshot]:
        """For extra calls, directly after a look. Any change but a cache's ends the check.

        `replay` repeats the last real call, which gives back what could not be restored.
        """
        before, times = self.state, others_times()
        with self.quiet():
            try:
                yield before
            finally:
                later = before.again()
                change = Change.CHANGED if later.unknown else before.change_to(later)
                if change:
                    # guard: extra-calls-are-undone
                    before.restore(later, self._own(alone=times == others_times()))
                self.state = before.again() if change else later
                if change and replay and before.change_to(self.state) > Change.GROWN:
                    # guard: filters-state-is-put-back
                    replay()
                if change > Change.GROWN:
                    raise NoTrial

    def _own(self, alone: bool) -> set[int]:
        """Return the holders whose changes can only be `fn`'s."""
        # guard: callbacks-changes-are-not-undone
        # guard: results-are-not-undone
        own = self._apart_from(self._rivals.code, self._rivals.out)
        # guard: other-threads-changes-are-not-undone
        return own if alone else own & self.state.rebound()

    def _apart_from(self, code: Sequence[Any], *arrays: Any) -> set[int]:
        return self.state.apart_from(Snapshot(*code, *arrays, shared=bool(code), most_bytes=0))


@contextlib.contextmanager
def undone(state: Snapshot) -> Iterator[Snapshot]:
    """For calls that may well change something, while no callback is running."""
    if state.unknown:
        raise NoTrial
    times = others_times()
    try:
        yield state
    finally:
        if state.change_to(later := state.again()):
            # guard: early-calls-spare-what-they-do-not-name
            only = None if times == others_times() else state.named()
            # guard: early-calls-are-undone
            state.restore(later, only)
            raise NoTrial


def others_times() -> list[object]:
    """Return the CPU time of each of the user's other threads, which stands still as it waits."""
    this = threading.current_thread()
    others = (t for t in threading.enumerate() if t is not this and not isinstance(t, WorkerThread))
    return [_cpu_time(thread) for thread in others]


def _cpu_time(thread: threading.Thread) -> object:
    # This is Linux's id of that clock. `pthread_getcpuclockid` may crash once a thread has ended.
    with contextlib.suppress(OSError):
        if thread.native_id is not None:
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return object()
