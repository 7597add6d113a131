"""Host code on worker threads: the user's callbacks, and a source's or sink's slow work."""

import collections
import contextlib
import contextvars
import functools
import math
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from gapless._core import checks, spans
from gapless._core.current import Current, Site, running
from gapless._core.errors import DeviceError, annotate
from gapless._core.markers import SKIP
from gapless._devices import choice, waiting
from gapless._engine.item import Item
from gapless._frameworks import tensors
from gapless._frameworks.refills import RefillError
from gapless._native import Transfer, Wakeup

_WHAT = {"read": " (the source)", "compute": " (fn)", "write": " (out)"}

Work = Callable[[Item], None]
Order = tuple[Item, list[Transfer], Transfer]  # with what it needs, and its own end
Task = Callable[[Wakeup], None]


def explain(error: BaseException, stage: str, item: Item) -> BaseException:
    """Return the exception to raise for `error`, with a note that says where it came from."""
    # guard: stopiteration-is-error
    if isinstance(error, StopIteration):
        # Passed on as it is, it would end the caller's loop early and in silence.
        cause, error = error, RuntimeError(f"StopIteration came out of the {stage} stage")
        error.__cause__ = cause
    annotate(error, f"gapless: in the {stage} stage{_WHAT.get(stage, '')}, on {item.describe()}")
    return error


@functools.lru_cache(maxsize=256)
def _is_coroutine(kind: type) -> bool:
    """Those of Cython and aiohttp have types of their own. A future is none: it runs by itself."""
    return issubclass(kind, Coroutine)


def _never_run(coroutine: Coroutine[Any, Any, Any]) -> TypeError:
    coroutine.close()
    name = getattr(coroutine, "__qualname__", type(coroutine).__qualname__)
    return TypeError(f"{name} {checks.IS_ASYNC}")


class RunState:
    """What the threads of one line share: whether to go on, and how to run a stage on an item."""

    def __init__(self, site: Site, observer: spans.Observer | None) -> None:
        self.observer = observer
        self.closed = False
        self.refusal: BaseException | None = None  # comes in place of every item in flight
        self._site = site
        self._last = sys.maxsize  # the index of the first item that failed

    def wants(self, item: Item) -> bool:
        return item.index < self._last and item.value is not SKIP and not self.closed

    def fail(self, item: Item, stage: str, error: BaseException) -> None:
        if item.error is None:
            item.error, item.value = explain(error, stage, item), None
        self._last = min(self._last, item.index)
        # guard: refusal-comes-ahead-of-earlier-items
        if isinstance(error, RefillError):
            self.refuse(error)

    def refuse(self, error: BaseException) -> None:
        """Give up the items in flight, whose values may be wrong."""
        self.refusal, self._last = error, -1

    def forgive(self, index: int) -> None:
        """Let the items before `index` run after all, though a batch of them has failed."""
        self._last = index

    def run(self, stage: str, item: Item, work: Work, stream: int | None = None) -> None:
        """Do a stage's work, unless the item is out. An exception becomes the item's error."""
        if not self.wants(item):
            return
        outer, running.item = running.item, Current(item.index, item.place, stage, self._site)
        observer = self.observer
        try:
            if observer is None:
                work(item)
            elif stage == "read":
                with spans.Reading(observer, item.index):
                    work(item)
            else:
                entered = observer.enter(stage, item.index, stream)
                try:
                    work(item)
                finally:
                    observer.leave(entered)
            # guard: coroutine-is-no-result
            if _is_coroutine(type(item.value)):  # type: ignore[arg-type]
                raise _never_run(item.value)
        except BaseException as error:
            self.catch(item, stage, error)
        finally:
            running.item = outer

    def catch(self, item: Item, stage: str, error: BaseException) -> None:
        """Make `error` the item's, unless it is Ctrl-C, which does not wait for its turn."""
        if isinstance(error, KeyboardInterrupt) and not isinstance(
            threading.current_thread(), WorkerThread
        ):
            raise error
        self.fail(item, stage, error)

    def check(self, item: Item) -> None:
        """Give the item the error of any of its transfers that has failed."""
        for stage, transfer in item.transfers:
            try:
                transfer.check()
            except Exception as error:
                # Anything but a device fault came from the file at the other end.
                if not isinstance(error, DeviceError):
                    stage = {"upload": "read", "download": "write"}.get(stage, stage)
                self.fail(item, stage or "compute", error)


class WorkerThread(threading.Thread):
    """A thread of a line. It has the caller's context and PyTorch's modes, and is a daemon."""

    def __init__(self, stage: str, work: Callable[[], Any]) -> None:
        super().__init__(name=f"gapless-{stage}", daemon=True)
        self._work: Callable[[], Any] | None = work
        self.stage, self.made = stage, time.monotonic()
        self.reading = False  # whether it is in the source, which may block for good

    def run(self) -> None:
        work, self._work = self._work, None
        assert work is not None
        try:
            # The user's code here never ran beside `fn` in the plain loop.
            choice.ignore_captures()
            with self._modes:
                self._variables.run(work)
        finally:
            del self._modes, self._variables
            _free_ended()
            # guard: ended-thread-is-freed-by-a-worker
            _ended.append(self)

    def start(self) -> None:
        self._variables, self._modes = contextvars.copy_context(), tensors.modes()
        try:
            super().start()
        except RuntimeError as error:
            # Ctrl-C in the wait for the new thread can make that wait fail to release its lock.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise


# As a thread is freed, `threading` runs Python code, which would swallow a Ctrl-C on the main
# thread. So the last reference to each is kept here, for a later worker to drop.
_ended: collections.deque[WorkerThread] = collections.deque()


def _free_ended() -> None:
    with contextlib.suppress(IndexError):  # another worker is doing the same
        for _ in range(len(_ended)):
            reference = weakref.ref(_ended.popleft())
            if (still_in_use := reference()) is not None:
                _ended.append(still_in_use)


class Stage:
    """A pool of workers. Items start in the order in which they were submitted."""

    def __init__(self, name: str, work: Work, workers: int, state: RunState) -> None:
        self.threads: list[WorkerThread] = []
        self._name, self._work, self._workers, self._state = name, work, workers, state
        self._queue: queue.SimpleQueue[Task | None] = queue.SimpleQueue()

    def submit(self, item: Item) -> None:
        """Have the work done once the item's `needs` have ended. It then needs that work."""
        if self._workers == 0:
            if item.needs:
                # guard: stage-on-calling-thread-waits
                waiting.settle(item.needs)
            self._perform(item)
            return
        if len(self.threads) < self._workers and not self._start_worker(item):
            return
        done = Transfer.latch()
        needs, item.needs = item.needs, [done]
        self._assign((item, needs, done))

    def _assign(self, order: Order) -> None:
        self._queue.put(functools.partial(self._carry_out, order))

    def _carry_out(self, order: Order, wakeup: Wakeup) -> None:
        item, needs, done = order
        try:
            # guard: worker-waits
            waiting.settle(needs, wakeup)
            self._perform(item)
        finally:
            done.open()

    def _start_worker(self, item: Item) -> bool:
        self.threads.append(WorkerThread(self._name, functools.partial(_serve, self._queue)))
        try:
            self.threads[-1].start()
        except RuntimeError as error:
            # The system has no thread to give. Raised here, that might be on the reader's thread.
            self._state.fail(item, self._name, error)
            return False
        return True

    def stop(self) -> None:
        self._queue.put(None)

    def dismiss(self) -> None:
        """Forget the workers and their work, once the line has closed."""
        self.threads, self._work = [], lambda item: None

    def _perform(self, item: Item) -> None:
        if item.transfers:
            self._state.check(item)
        self._state.run(self._name, item, self._work)


class PacedStage(Stage):
    """One worker, which starts no item while `time_to_wait` says so.

    The items wait here and the worker is idle meanwhile, so that a dropped stream can be collected.
    """

    def __init__(
        self, name: str, work: Work, state: RunState, time_to_wait: Callable[[], float]
    ) -> None:
        super().__init__(name, work, 1, state)
        self._time_to_wait = time_to_wait
        self._orders: collections.deque[Order] = collections.deque()
        self._pause = waiting.new_wakeup(spin=False)

    def wake(self) -> None:
        """Have the worker ask `time_to_wait` again."""
        if self._orders:
            self._pause.wake()
            self._queue.put(self._work_off)

    def stop(self) -> None:
        self.wake()
        super().stop()

    def dismiss(self) -> None:
        super().dismiss()
        self._time_to_wait = lambda: 0.0

    def _assign(self, order: Order) -> None:
        self._orders.append(order)
        self._queue.put(self._work_off)

    def _work_off(self, wakeup: Wakeup) -> None:
        while self._orders:
            left = self._time_to_wait() if self._state.wants(self._orders[0][0]) else 0.0
            # guard: paced-worker-holds-no-stream
            if left == math.inf:
                return
            if left:
                self._pause.wait(left)
            else:
                self._carry_out(self._orders.popleft(), wakeup)


def _serve(tasks: queue.SimpleQueue[Task | None]) -> None:
    wakeup = waiting.new_wakeup()
    while (task := tasks.get()) is not None:
        task(wakeup)
        # An idle worker must keep no buffer out of its pool, and no dropped stream alive.
        # guard: idle-worker-holds-no-stream
        del task
    tasks.put(None)  # for the next worker
