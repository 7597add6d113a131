"""Keeps `fn`'s state as the real calls have left it, whatever the extra calls do.

A real call that changes nothing proves little about other rows: `fn` may count those that repeat.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from gapless._arrays.cut.trials import NoTrial
from gapless._engine.stage import WorkerThread
from gapless._frameworks import code
from gapless._frameworks.muting import muted
from gapless._frameworks.state import Change, Snapshot


class Rivals(NamedTuple):
    """What is at work on other threads while `fn` is called again."""

    code: Sequence[Any] = ()
    """Callbacks, and inputs that read themselves."""
    out: Any = None


NO_RIVALS = Rivals()


class Keeper:
    """`state` is from before the first real call."""

    def __init__(self, state: Snapshot, rivals: Rivals) -> None:
        self.state, self._rivals = state, rivals

    def look(self) -> Change:
        """Return what has changed since the last look."""
        before, self.state = self.state, self.state.again()
        if self.state.unknown:
            raise NoTrial
        return before.change_to(self.state)

    @property
    def is_contested(self) -> bool:
        """Whether `fn` may write where a rival may too, so that nothing there could be undone."""
        writable, roots = self.state.writable(), self._rivals.code
        return bool(writable and roots and writable & self.state.within(_reach(roots)))

    def quiet(self) -> contextlib.AbstractContextManager[None]:
        # guard: extra-calls-print-nothing
        return muted() if self.state.speaks else contextlib.nullcontext()

    @contextlib.contextmanager
    def undoing(self, replay: Callable[[], object]) -> Iterator[None]:
        """For extra calls, directly after a look. Any change but a cache's ends the check.

        `replay` repeats the last real call, which gives back what cannot be restored.
        """
        before, frames = self.state, sys._current_frames()
        with self.quiet():
            try:
                yield
            finally:
                later = before.again()
                change = Change.CHANGED if later.unknown else before.change_to(later)
                if change:
                    # guard: extra-calls-are-undone
                    before.restore(later, before.writable() - self._of_others(frames))
                self.state = before.again() if change else later
                if before.change_to(self.state) > Change.GROWN:
                    # guard: filters-state-is-put-back
                    replay()
                if change > Change.GROWN:
                    raise NoTrial

    def _of_others(self, frames: dict[int, FrameType]) -> set[int]:
        # guard: other-threads-changes-are-not-undone
        running = [*self._rivals.code, *_active_since(frames)]
        # guard: results-are-not-undone
        return self.state.within(_reach([*running, self._rivals.out], shared=bool(running)))


@contextlib.contextmanager
def undone(state: Snapshot) -> Iterator[Snapshot]:
    """For calls that are not known to be harmless, while no callback is running."""
    if state.unknown:
        raise NoTrial
    try:
        yield state
    finally:
        if state.change_to(later := state.again()):
            # guard: early-calls-are-undone
            state.restore(later)
            raise NoTrial


def _reach(roots: Sequence[Any], shared: bool = True) -> Snapshot:
    return Snapshot(*roots, shared=shared, most_bytes=0)


def _active_since(before: dict[int, FrameType]) -> Iterator[FrameType]:
    """Yield the user's frames of other threads, unless those have been waiting in a library."""
    ours = {thread.ident for thread in threading.enumerate() if isinstance(thread, WorkerThread)}
    for thread, top in sys._current_frames().items():
        waits = top is before.get(thread) and code.is_library(top.f_globals.get("__name__"))
        frame = None if waits or thread in ours or thread == threading.get_ident() else top
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            # An executor may call `map` itself, whose frame then holds the function.
            if not code.is_library(module) or module.startswith("gapless._api."):
                yield frame
            frame = frame.f_back
