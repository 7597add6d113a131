"""The line: read -> before -> upload -> compute -> download -> after -> write or yield.

The calling thread drives it. Host stages run on workers, each of which waits for what its item
needs, so they go on while the caller is in `fn` or away. Order comes from the queues here.
"""

import collections
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

from gapless._core import h5py_lock, spans
from gapless._core.errors import Error, annotate, is_out_of_memory
from gapless._core.markers import END, PENDING, SKIP, Marker
from gapless._devices import waiting
from gapless._engine import closing
from gapless._engine.credits import WAITING_LAUNCH, Credits
from gapless._engine.intake import Intake
from gapless._engine.item import NEEDS_A_LOOP, Item, Source
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._engine.sinks import Sink
from gapless._engine.stage import RunState, Stage, WorkerThread
from gapless._engine.turn import Turn
from gapless._native import Transfer, Wakeup


class ThreadGroup(Protocol):
    """Threads that end with a line, as a `Stage`'s do."""

    threads: list[WorkerThread]

    def stop(self) -> None: ...
    def dismiss(self) -> None: ...


class Line:
    """Owns the threads, the credits and the only way to shut them down."""

    def __init__(
        self,
        source: Source,
        fn: Callable[[Any], Any] | None,
        sink: Sink,
        link: Link,
        settings: Settings,
    ) -> None:
        self._fn, self._sink, self._link, self._settings = fn, sink, link, settings
        self._observer = _observer(source, link, settings)
        link.timed = self._observer is not None
        self._state = state = RunState(link, self._observer)
        self._credits = Credits(settings, sink.lends)
        self.intake = self._intake_type(source)(source, link, state, settings, self._credits)
        if settings.verb in ("stream", "prefetch") and (settings.depth > 1 or settings.batch):
            link.watch(self.intake.counts.first_in_flight)
        threads = settings.depth > 1
        self._afters = Stage("after", self._after, threads * settings.workers[1], state)
        self._writer = Stage("write", self._write, int(threads), state)
        self._stages: tuple[ThreadGroup, ...] = (
            *self.intake.stages,
            *self.intake.own_stages,
            self._afters,
            self._writer,
        )
        # Running `fn` ahead of a finished result pays only if something works on meanwhile.
        self._eager = link.asynchronous or settings.after is not None or sink.writes
        # Whether a refill may wait for a burst: nothing but the caller works on the results.
        self._bursts = sink.commit is None and not sink.lends and settings.after is None
        self._uploading: collections.deque[Item] = collections.deque()
        self._undecoded: collections.deque[Item] = collections.deque()  # of those uploading
        self._launched: collections.deque[Item] = collections.deque()
        self._driver: int | None = None  # the thread that is inside `poll`
        self._consuming: Any = None
        self._passing = self.intake.counts  # where `passed` is kept
        self.discarded = False
        self.abandoned = False  # whether the interpreter's exit has closed it
        self._pid = closing.pid
        closing.open_lines.add(self)

    def _intake_type(self, source: Source) -> type[Intake]:
        return Intake

    def __iter__(self) -> Iterator[Item]:
        while (item := self.next()) is not END:
            yield item

    def started(self, meanwhile: Callable[[], object]) -> Iterator[Item]:
        """Iterate, and call `meanwhile` if the first item has to be waited for."""
        if (first := self.poll()) is PENDING:
            meanwhile()
        elif first is not END:
            yield first
        yield from self

    @property
    def closed(self) -> bool:
        return self._state.closed

    def attach(self, group: ThreadGroup) -> None:
        self._stages += (group,)

    def next(self) -> Item | Literal[Marker.END]:
        """Return the next finished item. This is the one place where the calling thread blocks."""
        if self.intake.source.awaited:
            raise TypeError(NEEDS_A_LOOP)
        try:
            while (item := self.poll()) is PENDING:
                waiting.wait(self.intake.wakeup)
        except KeyboardInterrupt:
            self.close(interrupted=True)
            raise
        return item

    def poll(self, wakeup: Wakeup | None = None) -> Item | Literal[Marker.END, Marker.PENDING]:
        """Do what can be done without waiting. After PENDING, `wakeup` fires when there is more."""
        # guard: forked-child-is-told
        if self._pid != closing.pid:
            raise _forked()
        if self._driver is not None:
            raise RuntimeError(
                "This stream is already running. Take its results on one thread at a time, "
                "and not from inside its own fn."
            )
        try:
            self._driver = threading.get_ident()
            if wakeup is not None:
                self.intake.wakeup = wakeup
                self.intake.turn = wakeup if type(wakeup) is Turn else None
            item = END if self._state.closed else self._drive()
            if item is END and not self._state.closed:
                # guard: list-that-grew-late-is-an-error
                self.intake.source.require_finished()
            self._driver = None
        except BaseException as error:
            self._driver, interrupted = None, isinstance(error, KeyboardInterrupt)
            # guard: error-closes-line
            self._end(wakeup, interrupted)
            if interrupted:
                # guard: traceback-holds-no-transfer
                closing.drop_locals(error)
            raise
        if item is END or self._state.closed:
            self._end(wakeup, interrupted=False)
            if self.abandoned and threading.current_thread() is not threading.main_thread():
                # To end as usual would pass a part of the results for the whole.
                raise SystemExit
        return item

    def _end(self, wakeup: Wakeup | None, interrupted: bool) -> None:
        # Closing waits for the device, so an event loop has that done elsewhere.
        if type(wakeup) is Turn:
            self.stop()
        else:
            self.close(interrupted)

    def _drive(self) -> Item | Literal[Marker.END, Marker.PENDING]:
        intake, state, credits = self.intake, self._state, self._credits
        if self._consuming is not None:
            self._end_consuming()
        while not state.closed:
            amid_burst = self._bursts and credits.reserve < len(self._launched)
            item = (self._finish() if amid_burst else None) or self._advance()
            if item is None:
                empty = intake.ended and not self._uploading and not self._launched
                return END if empty else PENDING
            self._passing.passed = item.index + 1
            if item.value is not SKIP:
                intake.counts.delivered += 1
                if self._observer is not None and self._sink.commit is None:
                    self._consuming = self._observer.enter("consumer", item.index)
                return item
            intake.counts.skipped += 1
        return END

    def _end_consuming(self) -> None:
        entered, self._consuming = self._consuming, None
        if self._observer is not None and entered is not None:
            self._observer.leave(entered)

    def _advance(self) -> Item | None:
        """Move every item on as far as it can go, and return the first that is finished."""
        # The first item's upload starts before the others are read. With a live source and an idle
        # line, so does its `fn`.
        intake = self.intake
        first_alone = not self._launched and (intake.live or not self._credits.admitted)
        if intake.pace is not None or intake.befores_pace is not None:
            intake.note_through(self._passing.passed)
        intake.admit(first_alone)
        if not self._link.decided:
            self._decide()
        with self._link.scope():
            while not self._state.closed:
                if intake.arrived:
                    self._upload()
                launches = self._eager and (intake.live or not first_alone)
                if launches and self._uploading and self._launch():
                    if intake.turn is not None and intake.turn.is_over():
                        return None
                    continue
                if first_alone:
                    first_alone = False
                    intake.admit()
                    continue
                item = self._finish()
                if item is not None or self._eager or not self._launch():
                    return item
        return None

    def _decide(self) -> None:
        for item in list(self.intake.arrived):
            # guard: frameworks-choice-waits-for-before
            if not self.intake.wakeup.watch_all(item.needs):
                return
            if self._state.wants(item):
                self._link.decide(item)
                return

    def _upload(self) -> None:
        arrived, uploading, credits = self.intake.arrived, self._uploading, self._credits
        link, state, ready = self._link, self._state, self.intake.wakeup.watch_all
        # guard: upload-waits-for-before
        while arrived and (not (item := arrived[0]).needs or ready(item.needs)):
            if state.wants(item):
                if not link.decided:
                    # It became ready after `_decide` had looked.
                    return self.intake.wakeup.wake()
                # It was let in before a heavier item lowered the limit.
                if uploading and len(uploading) + len(self._launched) >= credits.limit:
                    return None
                try:
                    link.upload(item, not (self._sink.lends or uploading or self._launched))
                except Exception as error:
                    state.fail(item, "upload", error)
                if item.nbytes > credits.heaviest:
                    credits.weigh(item.nbytes)
                if item.coded:
                    item.needs.extend(transfer for _, transfer in item.transfers)
                    self._undecoded.append(item)
            # In this order Ctrl-C finds it in a queue, so that closing stops its transfers.
            uploading.append(item)
            del arrived[0]
        return None

    def _decode(self) -> None:
        """Queue the decoding of all that has arrived, ahead of `fn` on the items before it.

        The device then has work while the host learns an item's status, which `fn` waits for. Any
        sooner, the stream would wait for an upload, and hold up the kernels behind it.
        """
        undecoded, link = self._undecoded, self._link
        while undecoded and self.intake.wakeup.watch_all(undecoded[0].needs):
            self._state.check(item := undecoded.popleft())
            self._state.run("decode", item, link.decode, link.stream)

    def _passes_decoding(self, item: Item) -> bool:
        """Return False if the item has yet to be decoded. Otherwise give it any error of that."""
        if self._undecoded and self._undecoded[0] is item:
            return False
        self._state.check(item)
        try:
            if self._state.wants(item):
                self._link.check_decoding(item)
        except Exception as error:
            self._state.fail(item, "decode", error)
        return True

    def _launch(self) -> bool:
        """Run `fn` on the next item, if it is ready. Return whether it was."""
        uploading, credits, state = self._uploading, self._credits, self._state
        if self._undecoded:
            self._decode()
        if not uploading:
            return False
        # guard: fn-waits-for-item
        if (item := uploading[0]).needs and not self.intake.wakeup.watch_all(item.needs):
            return False
        if self._fn is not None and len(self._launched) >= credits.launches:
            return False
        if item.coded and not self._passes_decoding(item):
            return False
        if item.transfers:
            state.check(item)
        if self._fn is not None:
            start = time.perf_counter()
            state.run("compute", item, self._compute, self._link.stream)
            # guard: child-forked-in-fn-leaves-the-line
            if self._pid != closing.pid:
                raise item.error or _forked()
            if time.perf_counter() - start > WAITING_LAUNCH:
                credits.note_waiting_launch()
            if item.nbytes > credits.heaviest:
                credits.weigh(item.nbytes)
        self._launched.append(item)
        del uploading[0]
        if item.error is not None:
            self._link.diagnose(item.error)
        elif item.value is not SKIP:
            if self._settings.after is not None:
                self._afters.submit(item)
            if self._sink.writes:
                item.written = True
                self._writer.submit(item)
        return True

    def _compute(self, item: Item) -> None:
        assert self._fn is not None
        link, advise = self._link, self._settings.advise
        value, item.value = link.open(item), None
        try:
            result = link.compute(self._fn, value)
            del value
            # guard: child-that-returns-from-fn-moves-nothing
            if self._pid != closing.pid:
                raise _forked()
            item.owned = False
            if result is SKIP:
                item.value = SKIP
            else:
                self._sink.receive(item, result)
        except Exception as error:
            if advise is not None and is_out_of_memory(error):
                annotate(error, advise())
            raise

    def _after(self, item: Item) -> None:
        assert self._settings.after is not None
        link = self._link
        result = self._settings.after(link.present(item.value))
        # `after` may refill the same buffer for the next item.
        # guard: afters-result-is-copied
        item.value = link.duplicate(result, link.finished, item.index)

    def _write(self, item: Item) -> None:
        assert self._sink.commit is not None
        self._link.landed(item.value)
        self._sink.commit(item)

    def _finish(self) -> Item | None:
        """Take the oldest item off the line, if all its work has ended."""
        wakeup = self.intake.wakeup
        # guard: result-waits-for-stages
        if not self._launched or not wakeup.watch_all((item := self._launched[0]).needs):
            return None
        failed = False
        for _, transfer in item.transfers:
            # Until its upload has ended, an item holds host memory that only a credit bounds.
            # guard: credit-waits-for-upload
            if not wakeup.watch(transfer):
                return None
            failed = failed or transfer.failed
        if failed:
            self._state.check(item)
        # guard: spoilt-item-is-not-delivered
        if self._state.refusal is not None:
            raise self._state.refusal
        if item.error is None and item.value is not SKIP:
            if self._sink.commit is not None:
                if not item.written:
                    self._state.run("write", item, self._write)
            elif self._settings.after is None:
                self._sink.hand_over(item)
        if item.error is not None:
            raise item.error
        if self._observer is not None:
            self._observer.transfers(item.index, item.transfers)
        self._launched.popleft()
        item.transfers, item.needs = [], []
        self.intake.retire()
        return item

    def stop(self) -> None:
        """Do the part of `close` that waits for nothing."""
        if self._pid != closing.pid:
            return
        self._state.closed = True
        self.intake.stop()
        for stage in self._stages:
            stage.stop()
        self.intake.wakeup.wake()

    def close(self, interrupted: bool = False) -> None:
        """Discard the items in flight. Any thread may call this, at any time, more than once."""
        self.stop()
        # A thread inside `poll` owns the queues. It calls this again on its way out.
        if self._pid == closing.pid and self._driver is None and not self.discarded:
            self.discarded = True
            self._discard(interrupted)

    def _discard(self, interrupted: bool) -> None:
        queues = (self._launched, self._uploading, self.intake.arrived)
        items = [item for queue in queues for item in list(queue)]
        # Nothing may touch the caller's arrays once the call has returned.
        # guard: closing-stops-transfers
        waiting.cancel(transfer for item in items for _, transfer in item.transfers)
        try:
            self.intake.discard()
        finally:
            threads = [thread for stage in self._stages for thread in stage.threads]
            threads += self.intake.threads
            # guard: closing-waits-for-writer
            h5py_lock.wait_without(closing.join, threads, self._sink, interrupted)
            for queue in (*queues, self._undecoded):
                queue.clear()
            for item in items:
                item.forget()
            # Left as cycles, these would hold the user's arrays until the next collection.
            for stage in self._stages:
                stage.dismiss()
            self.intake.dismiss()
            self._link.unwatch()
            self._state.refusal = None
            self._fn = None  # a recorded one holds memory on the device
            closing.open_lines.discard(self)
            Transfer.sweep()
            if self._observer is not None:
                self._end_consuming()
                self._observer.close()
            self.intake.source.release()
        self.intake.check_closed()


def _forked() -> Error:
    return Error(
        "This stream was opened before the process forked, and its threads stayed with the "
        "parent. Open a new one in the child."
    )


def _observer(source: Source, link: Link, settings: Settings) -> spans.Observer | None:
    if spans.observe is None:
        return None
    before, after = settings.workers
    workers = {"read": max(1, source.loaders), "before": before, "after": after, "write": 1}
    device = link.device
    # Another stream's results, too, are waited for outside every stage.
    settings.facts["live"] = source.live or source.tied
    run = spans.Run(
        settings.verb, device.name, device.context, settings.depth, workers, settings.facts
    )
    return spans.observe(run)
