"""A connection to a detector, which one series after another uses.

What a detector has sent to a receiver is gone when that receiver disconnects, and ZeroMQ cannot ask
it to stop first. So a connection outlasts its series wherever a next one is expected or has begun.
"""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from gapless._core.errors import FrameError
from gapless._core.markers import END, PENDING
from gapless._engine import closing
from gapless._engine.stage import WorkerThread
from gapless._frames import dectris_messages
from gapless._frames.messages import Bounds, Messages
from gapless._native import Wakeup

_PATIENCE = 10.0  # seconds for which a series that has begun waits for new frames to take it
_LOOK_AGAIN = 0.1

# Weakly, so that frames that are dropped leave no receiver.
_idle: dict[tuple[int, tuple[str, int]], "weakref.ref[Connection]"] = {}


class Claim:
    """Exists until its frames are closed or dropped."""

    stays = False
    """Whether they are in a `with` block."""


class Connection(Messages):
    def __init__(
        self, address: tuple[str, int], name: str, timeout: float | None, bounds: Bounds
    ) -> None:
        super().__init__(address, name, timeout, bounds)
        self.turn = 0
        """Counts its users, so that an earlier one cannot end a later one's series."""
        self.in_series = False
        """Whether a start message has been taken, and its end message has not."""
        self._had_series = self._awaits_images = False
        self._start: memoryview | None = None
        self._keeper: tuple[WorkerThread, threading.Lock] | None = None

    @classmethod
    def to(
        cls, address: tuple[str, int], name: str, timeout: float | None, bounds: Bounds
    ) -> "Connection":
        """Take over the idle connection to this address, or else make one."""
        reference = _idle.pop((closing.pid, address), None)
        if reference is not None and (idle := reference()) is not None and idle._take(timeout):
            return idle
        return cls(address, name, timeout, bounds)

    def receive_start(self, wakeup: Wakeup, wanted: str) -> Any:
        """As `receive`, but pass over the rest of a series that was left early."""
        with self._lock:
            message, self._start, self._awaits_images = self._start, None, False
            if message is None:
                message = self.receive(wakeup, wanted)
            if message is END or message is PENDING:
                return message
            if self._begins_series(message):
                self.in_series = self._had_series = self._awaits_images = True
                return message
        wakeup.wake()
        return PENDING

    def put_back(self, turn: int, claim: Callable[[], Claim | None]) -> None:
        """End this turn. The connection is closed, unless that could lose the next series."""
        if self._pid != closing.pid:
            return
        with self._lock:
            if turn != self.turn:
                return
            # guard: with-block-stays-connected
            stays = getattr(claim(), "stays", False)
            watcher = None if self.closed or closing.exiting else self._watcher
            # guard: begun-series-is-kept
            if watcher is not None and (stays or self._has_begun()):
                _idle[closing.pid, self._source] = weakref.ref(self)
                watcher.wake_by(0)  # a reader that waits must see that its pass is over
                if not stays and self._keeper is None:
                    self._start_keeper(claim)
                return
            self.closed = True
        self.close()

    def _report_absence(self, wanted: str) -> None:
        # guard: detector-lost-in-a-series-is-error
        if self._awaits_images:
            raise FrameError(
                f"The connection to {self.name} was lost before {wanted}, and has not come back, "
                "so the series may never end. Check the detector and its network, or pass a "
                "timeout to wait longer."
            )
        super()._report_absence(wanted)

    def _take(self, timeout: float | None) -> bool:
        with self._lock:
            self.turn += 1
            self._timeout, self._silent_since = timeout, None
            keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper[1].release()
            keeper[0].join()
        return not self.closed

    def _begins_series(self, message: memoryview) -> bool:
        if self.in_series:
            try:
                fields, _ = dectris_messages.parse(message, dectris_messages.library())
            except dectris_messages.Malformed:
                return False
            self.in_series = fields["type"] != "start"
        return not self.in_series

    def _has_begun(self) -> bool:
        """Tell whether a further series has. Whoever leaves before the first one wants none."""
        if not self._had_series:
            return False
        # With a limit, because a detector may send faster than its images are passed over.
        for _ in range(2 * self._bounds.waiting):
            if self._start is not None or (message := self._next()) is None:
                break
            self._start = message if self._begins_series(message) else None
        return self._start is not None

    def _start_keeper(self, claim: Callable[[], Claim | None]) -> None:
        turn, taken = self.turn, threading.Lock()
        taken.acquire()
        thread = WorkerThread("keep", lambda: self._keep(turn, claim, taken))
        thread.start()
        self._keeper = thread, taken

    def _keep(self, turn: int, claim: Callable[[], Claim | None], taken: threading.Lock) -> None:
        """Not for good, since it would take its share of the messages from any other receiver."""
        while claim() is not None:
            if taken.acquire(timeout=_LOOK_AGAIN):
                return
        taken.acquire(timeout=_PATIENCE)
        with self._lock:
            if turn != self.turn:
                return
            self.closed = True
        self.close()
        warnings.warn(
            f"The next series from {self.name} had begun when its frames were closed or dropped. "
            f"Nothing read it within {_PATIENCE:g} s, so what had come of it is lost. Read one "
            "series after another in one `with gapless.frames(...)` block.",
            RuntimeWarning,
            stacklevel=1,
        )
