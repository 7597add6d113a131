"""The thread that writes a recording, and the source that records what it reads."""

import collections
import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._core import h5py_lock
from gapless._core.errors import annotate
from gapless._core.markers import END, PENDING, SKIP
from gapless._core.sizes import MIB
from gapless._devices import waiting
from gapless._devices.device import Device
from gapless._engine import closing
from gapless._engine.item import Source
from gapless._engine.stage import WorkerThread
from gapless._formats import recording_lock
from gapless._formats.appender import Appender
from gapless._native import Transfer, Wakeup
from gapless._output import access
from gapless._output.recording import Recording

# A kill loses what waits in memory. So an item waits this long for others to share its write, and
# no more items wait than the disk has lately taken in the second figure.
_GATHERING, _BACKLOG = 0.05, 0.2  # seconds
_MOST_BYTES, _FEWEST_ITEMS = 256 * MIB, 2
_MOMENT = 1e-3  # seconds between two looks for a row that is being added
_PATIENCE = 0.05  # seconds between two looks for Ctrl-C

Row = list[Any]


class Recorder:
    """One thread at a time adds items, and any may close it. Each counter has one writer."""

    def __init__(self, recording: Recording, device: Device) -> None:
        self._recording, self._device = recording, device
        self._rows: collections.deque[Row] = collections.deque()
        self._added = self._written = 0
        self._allowance = _FEWEST_ITEMS
        self._news, self._hurry = (waiting.new_wakeup(spin=False) for _ in range(2))
        self._wakeup: Wakeup | None = None
        self._thread: WorkerThread | None = None
        self._started = self._ending = self._complete = self._ended = False
        self._full = self._told = self._adding = False
        self._error: BaseException | None = None

    def has_room(self, wakeup: Wakeup) -> bool:
        """If not, `wakeup` fires when there is. It also fires on an error, which this raises."""
        self._wakeup, self._full = wakeup, True
        self._raise_error()
        # guard: recording-holds-back-its-stream
        self._full = self._added - self._written >= self._allowance
        return not self._full

    def copy(self, item: Any) -> tuple[Row, list[Transfer]]:
        """Start to copy what is recorded of an item, which may change once the transfers end."""
        row, transfers = self._recording.select(item), []
        for number, value in enumerate(row):
            if isinstance(value, np.ndarray):
                row[number], transfer = self._copy(value)
                transfers += [transfer] if transfer else []
        return row, transfers

    def add(self, row: Row) -> None:
        """If Ctrl-C comes out of this, the row stays out: it goes in after the last call."""
        if self._ending:  # the reader was left behind in the source
            return
        self._adding = True
        self._start()
        self._news.wake()
        if 2 * (self._added + 1 - self._written) >= self._allowance:
            self._hurry.wake()
        self._rows += (row,)
        self._added += 1
        self._adding = False

    def finish(self, wakeup: Wakeup) -> bool:
        """After the last item: tell whether all is on the disk. If not, `wakeup` will fire."""
        self._wakeup, self._complete = wakeup, True
        self._end()
        self._start()
        ended = self._ended
        self._raise_error()
        return ended

    def close(self) -> None:
        """Wait until what was added has been written, and raise an error that nobody has had."""
        self._end()
        thread, self._thread = self._thread, None
        # guard: closing-waits-for-recording
        while thread and thread.is_alive() and thread is not threading.current_thread():
            h5py_lock.wait_without(thread.join, _PATIENCE)
            # All that is left is to wait for the disk, which the caller has given up.
            if self._complete and not self._ended and 0 < self._written == self._added:
                break
        self._raise_error()

    def _copy(self, array: Any) -> tuple[Any, Transfer | None]:
        if array.dtype.kind not in "biufc" or array.nbytes <= 1024:
            return array.copy(), None
        # guard: recorded-item-is-copied
        copy = self._device.take(array.shape, array.dtype.newbyteorder("="))
        return copy, self._device.start_copy(copy, array)

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._thread = WorkerThread("record", self._run)
            self._thread.start()

    def _end(self) -> None:
        self._ending = True
        self._news.wake()
        self._hurry.wake()

    def _raise_error(self) -> None:
        if self._error is not None and not self._told:
            self._told = True
            raise self._error

    # On its thread

    def _run(self) -> None:
        closing.recordings.add(self._end)
        try:
            with contextlib.ExitStack() as stack:
                for appender, _ in self._recording.files:
                    stack.callback(self._close_file, appender)
                self._write_all(stack)
        except BaseException as error:
            kept = ", ".join(f"{a.count} items in {a.place}" for a, _ in self._recording.files)
            annotate(error, f"gapless: in writing {self._recording.option}, which has {kept}")
            self._error = error
        self._ended = True
        self._rows.clear()
        closing.recordings.discard(self._end)
        if self._wakeup is not None:
            self._wakeup.wake()

    def _close_file(self, appender: Appender) -> None:
        appender.close(durably=self._complete and 0 < self._written == self._added)

    def _write_all(self, stack: contextlib.ExitStack) -> None:
        while self._rows or not self._ending:
            # Read first, because the news comes just ahead of its row.
            adding = self._adding
            if not self._rows:
                if adding:
                    self._news.wait(_MOMENT)
                else:
                    waiting.wait(self._news)
                continue
            if self._written and not self._ending:
                self._hurry.wait(_GATHERING)
            if not self._written:
                self._begin(self._rows[0], stack)
            self._write([self._rows.popleft() for _ in range(len(self._rows))])
            if self._full and self._wakeup is not None:
                self._wakeup.wake()
        if self._complete and not self._written:
            # Nothing says what the items would have been like.
            self._begin([np.empty(())] * len(self._recording.tracks), stack)

    def _begin(self, row: Row, stack: contextlib.ExitStack) -> None:
        self._recording.check_paths()
        for appender, numbers in self._recording.files:
            with access.kept(appender.place):
                appender.begin([row[number] for number in numbers])
            stack.enter_context(recording_lock.held(appender.place))

    def _write(self, rows: list[Row]) -> None:
        start = time.perf_counter()
        for appender, numbers in self._recording.files:
            _append(appender, [[row[number] for row in rows] for number in numbers])
        pace = len(rows) / (time.perf_counter() - start)
        nbytes = sum(value.data.nbytes for value in rows[-1])
        most = min(int(pace * _BACKLOG), _MOST_BYTES // max(1, nbytes), 4 * self._allowance)
        self._allowance = max(_FEWEST_ITEMS, most)
        self._written += len(rows)


def _append(appender: Appender, columns: Sequence[Sequence[Any]]) -> None:
    """Append the items, or as many as come before the one that fails."""
    try:
        appender.append(columns)
    except Exception:
        half = len(columns[0]) // 2
        # guard: full-disk-keeps-what-fits
        if not half:
            raise
    else:
        return
    _append(appender, [column[:half] for column in columns])
    _append(appender, [column[half:] for column in columns])


class RecordedSource(Source):
    """Records each item as it is read. A failure of the recording follows the items before it."""

    def __init__(self, source: Source, recorder: Recorder) -> None:
        self._source, self._recorder, self._exhausted = source, recorder, False
        self.tied, self.live, self.awaited = source.tied, source.live, source.awaited
        self.owned, self.load, self.loaders = source.owned, source.load, source.loaders
        self.forget, self.packs = source.forget, source.packs
        # An array is copied where it is read, which should not hold up `fn`.
        compressed = source.packs or source.load is not None
        self.blocks = source.blocks or not compressed

    @property
    def tasks(self) -> Sequence[Any]:  # type: ignore[override]
        return self._source.tasks

    def read(self, wakeup: Wakeup) -> Any:
        source, recorder = self._source, self._recorder
        if not self._exhausted:
            if not recorder.has_room(wakeup):
                return PENDING
            source.counts = self.counts
            if (value := source.read(wakeup)) is not END:
                self.stable, self.receipt = source.stable, source.receipt
                return value if value is PENDING or value is SKIP else self._record(value)
            self._exhausted = True
        return END if recorder.finish(wakeup) else PENDING

    def require_finished(self) -> None:
        self._source.require_finished()

    def stop(self) -> None:
        self._source.stop()

    def close(self) -> None:
        self._source.close()

    def release(self) -> None:
        try:
            self._source.release()
        finally:
            self._recorder.close()

    def _record(self, value: Any) -> Any:
        row, transfers = self._recorder.copy(value)
        if transfers:
            waiting.finish(*transfers)
        self._recorder.add(row)
        return value
