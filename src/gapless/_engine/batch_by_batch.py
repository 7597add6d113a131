"""Filling batches straight from the source, on the thread that reads it."""

import collections
from typing import Any

import numpy as np

from gapless._core.markers import END, PENDING, SKIP
from gapless._devices.device import SMALL
from gapless._engine import stacking
from gapless._engine.batch_intake import BatchIntake
from gapless._engine.credits import Credits
from gapless._engine.item import Item, Source
from gapless._engine.link import Link, is_small_array
from gapless._engine.settings import Settings
from gapless._engine.sources import IterableSource
from gapless._engine.stacking import WORTH_THE_MOVER, Batch
from gapless._engine.stage import RunState
from gapless._frameworks import tensors
from gapless._native import HostView, Wakeup


def is_at_hand(source: Source) -> bool:
    return isinstance(source, IterableSource) and source.stable


class BatchByBatch(BatchIntake):
    """Reads a whole batch in one go, where no item needs a turn of its own."""

    def __init__(
        self, source: Source, link: Link, state: RunState, settings: Settings, credits: Credits
    ) -> None:
        super().__init__(source, link, state, settings, credits)
        self._unsorted: collections.deque[Any] = collections.deque()
        self._last: Any = None  # END, or the item that has failed
        self._full: object = None  # the form of the last batch that was full

    def _read(self, wakeup: Wakeup) -> Item | None:
        source, observer = self.source, self._state.observer
        entered = None
        if observer is not None and source.blocks and not source.live:
            entered = observer.enter("read", self.counts.received - len(self._values))
        try:
            return self._read_alike() or self._read_each(wakeup)
        finally:
            if observer is not None and entered is not None:
                observer.leave(entered)

    def _read_alike(self) -> Batch | None:
        source, first = self.source, self.counts.received
        if self._values or self._unsorted or self._last is not None or not is_at_hand(source):
            return None
        assert isinstance(source, IterableSource)
        values = source.read_many(self._size)
        if not values or not stacking.are_alike(values):
            self._unsorted.extend(values)
            return None
        self.counts.received += len(values)
        indices, each = range(first, first + len(values)), values[0].nbytes
        if type(values[0]) is np.ndarray or not SMALL / len(values) < each < WORTH_THE_MOVER:
            return self._stack(indices, values)
        # PyTorch stacks without the GIL, while this thread deals out an earlier batch.
        return self._stack_aside(indices, values)

    def _read_each(self, wakeup: Wakeup) -> Item | None:
        while self._last is None and len(self._values) < self._size and not self._state.closed:
            try:
                if len(self._values) == 1 and (batch := self._read_rows(wakeup)) is not None:
                    return batch
                value = self._next_value(wakeup)
                if value is PENDING:
                    return None
                if value is END:
                    self._last = END
                elif (batch := self._add(self.counts.received, value)) is not None:
                    return batch
                elif wakeup is self.turn and self.turn.is_over():
                    return None
            except BaseException as error:
                self._last = Item(self.counts.received, None, None, self._link)
                self._state.catch(self._last, "read", error)
        if self._values and not self._state.closed:
            self._full = self._form
            return self._seal()
        self._exhausted = self._last is END
        return None if self._exhausted else self._last

    def _read_rows(self, wakeup: Wakeup) -> Batch | None:
        """Where full batches of small arrays follow each other, copy each straight to its row."""
        source, values, counts = self.source, self._values, self.counts
        if self._form != self._full or self._unsorted or not isinstance(source, IterableSource):
            return None
        if not is_small_array(first := tensors.as_array_if_simple(values[0])) or not first.ndim:
            return None
        stacked = self._link.device.take((self._size, *first.shape), first.dtype)
        stacked[0] = first
        for row in stacked[1:]:
            value = tensors.as_array_if_simple(source.read(wakeup))
            # guard: only-its-like-fills-a-row
            if self._state.closed or not stacking.copy_if_alike(value, row):
                self._unsorted.append(self._copy(value))
                return None
            values.append(row)
            self._indices.append(counts.received)
            counts.received += 1
        batch, self._indices, self._values = Batch(self._indices, self._link), [], []
        batch.value, batch.owned = stacked, True
        return batch

    def _next_value(self, wakeup: Wakeup) -> Any:
        if self._unsorted:
            return self._unsorted.popleft()
        source, observer, pace = self.source, self._state.observer, self.pace
        if pace is not None:
            # guard: ring-waits-for-its-batches
            if pace.time_to_wait():
                return PENDING
            pace.resume()
        value = source.read(wakeup)
        if value is PENDING or value is END:
            return value
        if observer is not None and source.receipt is not None:
            observer.transfers(self.counts.received, [("read", source.receipt)])
        # guard: batched-item-is-copied
        value = value if source.stable else self._copy(value)
        if pace is not None:
            self._show(pace, value, self.counts.received)
        return value

    def _copy(self, value: Any) -> Any:
        if not is_small_array(value):
            return self._link.duplicate(value, self._link.given, self.counts.received)
        copy = np.empty(value.shape, value.dtype)
        HostView.of_array(value, 0).copy_to(copy)
        return copy

    def _add(self, index: int, value: Any) -> Batch | None:
        """Put a value into the open batch. Return the batch before, if it did not fit that."""
        form = stacking.form_of(value)
        self.counts.received += 1
        if value is SKIP:
            self.counts.skipped_early += 1
            self._forget(index)
            return None
        # guard: other-form-starts-batch
        sealed = self._seal() if self._values and form != self._form else None
        self._form = form
        self._values.append(value)
        self._indices.append(index)
        return sealed
