"""Feeds runs of chunks to the scheduler, a few for each worker at a time."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gapless._cluster.pacing import Pace
from gapless._cluster.session import Key, Session
from gapless._cluster.worker import Step
from gapless._core.sizes import MIB

_WINDOW = 2  # tasks for each worker: one runs, and the next is there when it ends
_UNFOLDED = 4  # runs for each worker whose parts may wait for those before them
_PARTS_OF_A_RUN = 256 * MIB
_CHECKPOINT = 30.0  # seconds


def spread(session: Session, step: Step, missing: Iterable[range]) -> Iterator[tuple[range, Any]]:
    """Run `step` over all the chunks, and yield each run with its result, as they end."""
    pace = Pace(missing, time.monotonic())

    def top_up() -> None:
        while pace.left and session.pending < _WINDOW * session.workers:
            session.submit(step, pace.take(session.workers))

    top_up()
    for key, run in session.completed():
        pace.finished(run, time.monotonic(), session.workers)
        top_up()
        yield run, session.result(key, run)


class Relay:
    """Folds the parts of all chunks from left to right, as one machine would.

    A total for each run would regroup them, and change the result of any `combine` that is not
    associative, such as the addition of floats. So each chunk's part waits on its worker, and one
    task at a time takes the total further.
    """

    def __init__(self, session: Session, make_parts: Step, fold: Step, count: int) -> None:
        self._session, self._make_parts, self._fold, self._count = session, make_parts, fold, count
        self._pace = Pace([range(count)], time.monotonic())
        self._waiting: dict[int, tuple[range, Key]] = {}  # finished runs, by their first chunk
        self._total: Any = None
        self._folding: Key | None = None
        self._folded = 0  # chunks that the total holds, or will when `_folding` has ended
        self._checkpoint = time.monotonic()

    def run(self, advance: Callable[[range], None]) -> Any:
        self._top_up()
        for key, run in self._session.completed():
            if key == self._folding:
                self._take_total(key, run)
            else:
                self._take_parts(key, run)
                advance(run)
            self._fold_on()
            self._top_up()
        return self._total.value

    def _top_up(self) -> None:
        session, pace = self._session, self._pace
        while (
            pace.left
            and session.pending - (self._folding is not None) < _WINDOW * session.workers
            and len(self._waiting) < _UNFOLDED * session.workers
        ):
            session.submit(self._make_parts, pace.take(session.workers))

    def _take_parts(self, key: Key, run: range) -> None:
        self._waiting[run.start] = run, key
        self._pace.finished(run, time.monotonic(), self._session.workers)
        if self._pace.most is None and (nbytes := self._session.nbytes(key)):
            self._pace.most = max(1, _PARTS_OF_A_RUN * len(run) // nbytes)

    def _take_total(self, key: Key, run: range) -> None:
        self._total, self._folding = key, None
        # Dask remembers all that led to a task, and does it all again if its worker is lost.
        if run.stop == self._count or time.monotonic() - self._checkpoint > _CHECKPOINT:
            self._total, self._checkpoint = self._session.result(key, run), time.monotonic()

    def _fold_on(self) -> None:
        if self._folding is not None:
            return
        start, parts = self._folded, []
        while self._folded in self._waiting:
            run, key = self._waiting.pop(self._folded)
            self._folded = run.stop
            parts.append(key)
        if parts:
            run = range(start, self._folded)
            self._folding = self._session.submit(self._fold, run, self._total, *parts, urgent=True)


class Total:
    """Keeps Dask from looking for tasks and keys inside a total that the client sends back."""

    def __init__(self, value: Any, unrounded: Any) -> None:
        self.value, self.unrounded = value, unrounded
