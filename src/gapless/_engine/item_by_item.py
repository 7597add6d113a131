"""Filling batches with items that have each passed `before`, a drop or a wait."""

import collections
import time

from gapless._core.markers import SKIP
from gapless._engine import stacking
from gapless._engine.alarm import Alarm
from gapless._engine.batch_intake import BatchIntake, settings_for_items
from gapless._engine.credits import Credits
from gapless._engine.item import Item, Source
from gapless._engine.link import Link
from gapless._engine.settings import Settings
from gapless._engine.stage import RunState, WorkerThread
from gapless._native import Wakeup


class ItemByItem(BatchIntake):
    """Lets in single items, which pass `before` and may be dropped, and collects the ready ones.

    The calling thread collects them, so it can end a batch while the reader is in the source.
    """

    def __init__(
        self, source: Source, link: Link, state: RunState, settings: Settings, credits: Credits
    ) -> None:
        singly = settings_for_items(settings)
        super().__init__(source, link, state, singly, Credits(singly))
        self._make_paces(settings, credits)  # which count batches
        self._entered = collections.deque()
        self._most_waiting = self._size
        self._batch_credits, self._wait = credits, settings.wait
        self._due, self._alarm = 0.0, Alarm()

    @property
    def ended(self) -> bool:
        return self._drained and not self._values and not self.arrived

    @property
    def _drained(self) -> bool:
        return self._exhausted and not self._newest and not self._entered

    @property
    def threads(self) -> list[WorkerThread]:
        return super().threads + self._alarm.threads

    def admit(self, only_one: bool = False) -> None:
        while self._batch_credits.free > 0 and (batch := self._collect()) is not None:
            self._batch_credits.admitted += 1
            self.arrived.append(batch)
            if only_one:
                return

    def retire(self) -> None:
        self._batch_credits.retire()

    def stop(self) -> None:
        self._alarm.stop()
        super().stop()

    def dismiss(self) -> None:
        while self._entered:
            self._entered.pop().forget()
        self._alarm.threads = []
        super().dismiss()

    def _read(self, wakeup: Wakeup) -> Item | None:
        if (item := super()._read(wakeup)) is not None:
            item.received = time.monotonic()
        return item

    def _collect(self) -> Item | None:
        """Return the next batch or failed item, if its time has come."""
        entered = self._entered
        while len(self._values) < self._size and not self._state.closed:
            # Without `before`, an item that is let in early gains nothing, and cannot be dropped.
            if self.stages or not entered:
                super().admit()
            # guard: stacking-waits-for-before
            if not entered or not self.wakeup.watch_all((item := entered[0]).needs):
                return self._seal() if self._values and self._is_due() else None
            form = self._form_of(item)
            ends = item.error is not None or (item.value is not SKIP and form != self._form)
            if ends and self._values:
                break
            entered.popleft()
            super().retire()
            if item.error is not None:
                return item
            self._add(item, form)
            if self.turn is not None and self.turn.is_over():
                return None
        return self._seal() if self._values else None

    def _form_of(self, item: Item) -> object:
        try:
            return stacking.form_of(item.value)
        except Exception as error:
            self._state.fail(item, "upload", error)
            return None

    def _add(self, item: Item, form: object) -> None:
        if item.value is SKIP:
            self.counts.skipped += 1
            self._forget(item.index)
            return
        if not self._values:
            self._form, self._due = form, item.received + (self._wait or 0.0)
        self._tensors = self._tensors or item.tensors
        self._values.append(item.value)
        self._indices.append(item.index)

    def _is_due(self) -> bool:
        if self._drained or (self._wait is not None and time.monotonic() >= self._due):
            return True
        if self._wait is not None:
            self._alarm.set(self._due, self.wakeup)
        return False
