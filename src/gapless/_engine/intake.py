"""The start of a line: reads the source while there is room, and hands items to `before`."""

import collections
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gapless._core import nests
from gapless._core.markers import END, PENDING, SKIP, HostOnly
from gapless._devices import waiting
from gapless._engine.credits import Credits
from gapless._engine.item import Counts, Item, Source
from gapless._engine.link import Link
from gapless._engine.pace import Pace
from gapless._engine.settings import Settings
from gapless._engine.stage import PacedStage, RunState, Stage, WorkerThread
from gapless._engine.turn import Turn
from gapless._frameworks import tensors
from gapless._frameworks.refills import UNWATCHED
from gapless._native import Wakeup

_MOST_TO_CATCH_UP = 64


class Intake:
    """Takes no lock, like `Credits`: each counter has one writer, and deques are atomic."""

    own_stages: tuple[Stage, ...] = ()
    """Stages that only some items pass, unlike `stages`."""

    def __init__(
        self, source: Source, link: Link, state: RunState, settings: Settings, credits: Credits
    ) -> None:
        depth, before, drops = settings.depth, settings.before, settings.drops
        self.arrived: collections.deque[Item] = collections.deque()
        self._entered = self.arrived  # where items go as they are let in
        self.counts = source.counts = Counts(refuse=state.refuse)
        self.turn: Turn | None = None  # set once an event loop drives the line
        self.credits = credits
        self.live = source.live
        self.wakeup = waiting.new_wakeup()
        self.source, self._link, self._state, self._before = source, link, state, before
        self._exhausted = self._source_closed = False
        self._closing_error: Exception | None = None
        self.drops = drops
        self._newest: collections.deque[Item] = collections.deque()
        self._most_waiting = 1
        self._room = waiting.new_wakeup(spin=False)

        alone = depth == 1
        link.reads_groups = not alone or settings.batch is not None
        self._make_paces(settings, credits)
        self._paced: PacedStage | None = None
        self.stages = []
        if source.load is not None:
            self.stages.append(Stage("read", self._load, 0 if alone else source.loaders, state))
        # Alone, it runs only once the batch before is through.
        # guard: before-waits-for-its-objects
        if self.befores_pace is not None and not alone:
            self._paced = PacedStage("before", self._prepare, state, self._befores_wait)
            self.stages.append(self._paced)
        elif before is not None:
            self.stages.append(
                Stage("before", self._prepare, 0 if alone else settings.workers[0], state)
            )
        self._threaded = not alone and not source.tied and (source.blocks or self.drops)
        if self._threaded or (before is not None and not alone):
            link.order_threads()
        self._weak = _WeakIntake(self, self._room) if self._threaded else None
        self._reader: WorkerThread | None = None

    def _make_paces(self, settings: Settings, credits: Credits) -> None:
        ahead = settings.depth > 1 or settings.batch is not None
        self.pace = Pace(settings, self.counts, credits) if self.source.pulled and ahead else None
        self.befores_pace = None
        # Several workers could share no buffer.
        in_turn = settings.before is not None and settings.workers[0] == 1 and ahead
        if in_turn and settings.verb != "map" and not settings.expected:
            as_source = dataclasses.replace(settings, before=None)
            self.befores_pace = Pace(as_source, self.counts, credits)

    @property
    def ended(self) -> bool:
        """Whether every item that there will be has been taken from `arrived`."""
        return self._exhausted and not self._newest and not self.arrived

    @property
    def threads(self) -> list[WorkerThread]:
        return [] if self._reader is None else [self._reader]

    def admit(self, only_one: bool = False) -> None:
        """On the calling thread: let in what is ready, without blocking on another thread."""
        if not self._threaded and not self.drops:
            for _ in range(min(1, self.credits.free) if only_one else self.credits.free):
                if self._exhausted or (item := self._read(self.wakeup)) is None:
                    return
                self._enter(item)
                if self.turn is not None and self.turn.is_over():
                    return
        elif self._reader is None and (weak := self._weak) is not None:
            self._reader = WorkerThread("read", weak.follow)
            self._reader.start()
        else:
            if not self._threaded:
                self._catch_up()
            while self._newest and self.credits.free > 0:
                if (item := _pop(self._newest)) is not None:
                    self._enter(item)

    def note_through(self, index: int) -> None:
        """Note that the consumer is done with the items before `index`, unlike in `retire`."""
        if (pace := self.pace) is not None and pace.through != index:
            pace.through = index
            # guard: consumers-return-wakes-reader
            self._room.wake()
        if (pace := self.befores_pace) is not None and pace.through != index:
            pace.through = index
            if (paced := self._paced) is not None:
                # guard: consumers-return-wakes-before
                paced.wake()

    def _catch_up(self) -> None:
        """Take what a tied source has ready, keeping the newest. It may never run dry."""
        for _ in range(_MOST_TO_CATCH_UP):
            if self._exhausted or (item := self._read(self.wakeup)) is None:
                return
            self._offer(item)

    def retire(self) -> None:
        credits = self.credits
        credits.retire()
        if self._reader is not None and credits.free >= credits.burst:
            self._room.wake()

    def stop(self) -> None:
        self.source.stop()
        if (weak := self._weak) is not None:
            weak.pull(self)
            self._weak = None  # or the two would hold each other

    def discard(self) -> None:
        self._newest.clear()
        if self._reader is None or self._reader.ident is None:
            self._close_source()

    def dismiss(self) -> None:
        self._reader = self._paced = self.pace = self.befores_pace = None

    def check_closed(self) -> None:
        """Raise what the source raised as the reader closed it, as a generator's `finally` may."""
        error, self._closing_error = self._closing_error, None
        if error is not None:
            raise error

    def read_on(self) -> bool:
        """On the reader: read while there is room and input. Return whether more may follow."""
        thread, idle = threading.current_thread(), False
        assert isinstance(thread, WorkerThread)
        try:
            while not idle and not self._exhausted and not self._state.closed:
                idle = not self._read_one(thread)
        finally:
            try:
                if not idle:
                    self._close_source()
            except Exception as error:
                self._closing_error = error
        return idle

    def _read_one(self, thread: WorkerThread) -> bool:
        # guard: reader-waits-for-credit
        if not self.drops and self.credits.free <= 0:
            return False
        if (pace := self.pace) is not None and 0 < (left := pace.time_to_wait()) < math.inf:
            self._room.wait(left)
            return True
        thread.reading = True
        item = self._read(self._room)
        thread.reading = False
        if item is None and not self._exhausted:
            return False
        if item is not None and not self._state.closed:
            (self._offer if self.drops else self._enter)(item)
        self.wakeup.wake()
        return True

    def _offer(self, item: Item) -> None:
        forget = self.source.forget
        if item.value is SKIP:
            self.counts.skipped_early += 1
            return forget(item.index) if forget else None
        # An error waits behind the last item rather than taking its place.
        full = len(self._newest) >= self._most_waiting
        if item.error is None and full and (oldest := _pop(self._newest)) is not None:
            # guard: dropped-items-are-counted
            self.counts.dropped += 1
            if self.pace is not None:
                # guard: dropped-item-is-not-waited-for
                self.pace.prepared(SKIP, oldest.index)
            if forget:
                forget(oldest.index)
        self._newest.append(item)
        self._exhausted = item.error is not None
        return None

    def _enter(self, item: Item) -> None:
        self.credits.admitted += 1
        for stage in self.stages:
            stage.submit(item)
        self._entered.append(item)
        if item.error is not None:
            self._exhausted = True

    def _read(self, wakeup: Wakeup) -> Item | None:
        source, observer, pace = self.source, self._state.observer, self.pace
        if pace is not None and pace.time_to_wait():
            return None
        index, item, entered = source.first + self.counts.received, None, None
        if observer is not None and source.blocks and not source.live:
            entered = (observer.enter("read", index),)
        try:
            if pace is not None:
                pace.resume()
            value = source.read(wakeup)
            if value is PENDING or value is END:
                self._exhausted = value is END
                return None
            item = Item(index, value, None, self._link)
            item.owned = source.owned
            if source.load is not None:
                item.place = source.place(value)
            elif not source.stable:
                self._secure(item)
            if pace is not None:
                self._show(pace, item.value, index)
            self.counts.received += 1
        except BaseException as error:
            item = item or Item(index, None, None, self._link)
            self._state.catch(item, "read", error)
        finally:
            if observer is not None and entered is not None:
                observer.leave(*entered)
        if observer is not None and source.receipt is not None and item.error is None:
            observer.transfers(index, [("read", source.receipt)])
        return item

    def _show(self, pace: Pace, value: Any, index: int) -> None:
        if not (self.source.pulled and pace.see(value, index)):
            self.pace, self.counts.unpaced = None, True

    def _load(self, item: Item) -> None:
        assert self.source.load is not None
        item.value = self.source.load(item.value)
        if not self.source.stable:
            self._secure(item)

    def _secure(self, item: Item) -> None:
        """Make sure that the source cannot change the item when it makes the next."""
        if self._before is None:
            # guard: sources-item-is-copied
            self._link.snapshot(item)
        else:
            # guard: refill-that-was-waited-for-is-no-error
            watch = UNWATCHED if (pace := self.pace) and pace.protects else self._link.given
            # guard: sources-item-is-copied-for-before
            item.value = self._link.duplicate(item.value, watch, item.index)

    def _prepare(self, item: Item) -> None:
        assert self._before is not None
        host_only: dict[int, HostOnly] = {}

        def unwrap(leaf: Any) -> Any:
            item.tensors = item.tensors or tensors.is_tensor(leaf)
            if type(leaf) is not HostOnly:
                return leaf
            host_only[id(leaf.value)] = leaf
            return leaf.value

        if (own := self.befores_pace) is not None:
            own.resume(holds_last=False)
        item.value = self._before(nests.map_leaves(unwrap, item.value))
        if host_only:
            item.value = nests.map_leaves(lambda leaf: host_only.get(id(leaf), leaf), item.value)
        # `before` may refill the same buffer for the next item.
        # guard: befores-result-is-copied
        self._link.snapshot(item)
        if own is not None and not own.see(item.value, item.index):
            self.befores_pace = None
        if (pace := self.pace) is not None and pace.prepared(item.value, item.index):
            # guard: before-wakes-reader
            (self._room if self._threaded else self.wakeup).wake()

    def _befores_wait(self) -> float:
        return 0.0 if (pace := self.befores_pace) is None else pace.time_to_wait()

    def _close_source(self) -> None:
        if not self._source_closed:
            self._source_closed = True
            self.source.close()


class _WeakIntake:
    """How the reader reaches its intake, without keeping it alive while idle.

    The source or a callback may lead back to the stream, which could then never be collected.
    """

    def __init__(self, intake: Intake, room: Wakeup) -> None:
        self._reach: Callable[[], Intake | None] = weakref.ref(intake)
        self._room = room

    def pull(self, intake: Intake) -> None:
        """Wake the reader, and hold the intake until it has closed the source."""
        self._reach = lambda: intake
        self._room.wake()

    def follow(self) -> None:
        # The collector clears the reference first, and then closes the line, which pulls.
        while (intake := self._reach()) is None or intake.read_on():
            del intake
            waiting.wait(self._room)


def _pop(items: collections.deque[Item]) -> Item | None:
    """Take the item that both the reader and the calling thread may be reaching for."""
    try:
        return items.popleft()
    except IndexError:
        return None
