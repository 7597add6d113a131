"""Drives a line from an event loop. What would block happens on a thread, which then signals it."""

import asyncio
import queue
import threading
import time
from typing import Any

from gapless._core import h5py_lock
from gapless._core.markers import END, PENDING
from gapless._devices import waiting
from gapless._engine.line import Line
from gapless._engine.stage import WorkerThread
from gapless._engine.turn import Turn
from gapless._frames.feed import resolve_soon

_GRACE = 1.0  # seconds for an async source to act on its cancellation
_LOOK_AGAIN = 0.1  # seconds


class LoopDriver:
    def __init__(self, line: Line) -> None:
        self._line, self._turn = line, Turn()
        self._waiter = _Waiter(self._turn)
        self._busy = False
        line.attach(self._waiter)

    async def next(self, stream: Any) -> Any:
        """It holds `stream`, which would be closed if it were dropped during the wait."""
        if self._busy:
            raise RuntimeError(
                "This stream is already running. Await its results in one task at a time."
            )
        self._busy, line, turn = True, self._line, self._turn
        try:
            # A stream that always has a result ready would otherwise keep the loop for good.
            if time.perf_counter() > turn.ends:
                await asyncio.sleep(0)
                turn.begin()
            while (item := line.poll(turn)) is PENDING:
                await self._wait()
                turn.begin()
        except (KeyboardInterrupt, GeneratorExit):
            stream.__exit__(KeyboardInterrupt)
            raise
        except BaseException as error:
            # guard: cancelling-closes-stream
            await self.close(stream, isinstance(error, asyncio.CancelledError))
            raise
        finally:
            self._busy = False
        if item is END:
            await self.close(stream, False)
            raise StopAsyncIteration
        return item.value

    async def close(self, stream: Any, interrupted: bool) -> None:
        line = self._line
        line.stop()
        if not line.discarded:
            # guard: loop-does-not-wait-for-closing
            await _close_on_a_thread(line, interrupted)
        stream.close()  # which has nothing left to wait for
        if tasks := [task for task in line.intake.source.tasks if not task.done()]:
            await asyncio.wait(tasks, timeout=_GRACE)

    async def _wait(self) -> None:
        if self._turn.wait(0.0):
            return await asyncio.sleep(0)
        fired = self._waiter.ask()
        # The thread of a line that was closed just now may have left.
        return None if self._line.closed else await fired


class _Waiter:
    """The thread that waits for a turn. It holds nothing of the line, which ends it."""

    def __init__(self, turn: Turn) -> None:
        self.threads: list[WorkerThread] = []
        self._turn = turn
        self._asked: queue.SimpleQueue[asyncio.Future[None] | None] = queue.SimpleQueue()

    def ask(self) -> "asyncio.Future[None]":
        if not self.threads:
            self.threads.append(WorkerThread("await", self._run))
            self.threads[0].start()
        fired = asyncio.get_running_loop().create_future()
        self._asked.put(fired)
        h5py_lock.lend_until(fired)
        return fired

    def stop(self) -> None:
        self._asked.put(None)
        self._turn.wake()

    def dismiss(self) -> None:
        self.threads = []

    def _run(self) -> None:
        while (fired := self._asked.get()) is not None:
            waiting.wait(self._turn)
            resolve_soon(fired)
            del fired


async def _close_on_a_thread(line: Line, interrupted: bool) -> None:
    closed, errors = asyncio.get_running_loop().create_future(), list[BaseException]()
    ended = threading.Event()

    def close() -> None:
        try:
            line.close(interrupted)
        except BaseException as error:
            errors.append(error)
        ended.set()
        resolve_soon(closed)

    try:
        WorkerThread("close", close).start()
    except RuntimeError:  # the system has no thread to give
        close()
    h5py_lock.lend_until(closed)
    # Until then the feed lacks the items that return, and a recording its last ones.
    # It waits at least once, so that what the closing has asked of the loop comes first.
    has_ended = False
    # guard: cancelled-closing-is-waited-for
    while not has_ended:
        try:
            # Ctrl-C may land in the loop's callback, which would have ended this wait.
            await asyncio.wait([closed], timeout=_LOOK_AGAIN)
        except asyncio.CancelledError as cancellation:
            if not errors:
                errors.append(cancellation)
        has_ended = ended.is_set()
    closed.cancel()  # which ends the lending
    if errors:
        raise errors.pop()
