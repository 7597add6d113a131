"""Lines that do something with each result as they deliver it: append it to `out`, or count it."""

from typing import Any, Literal

from gapless._arrays import input_files
from gapless._arrays.progress import Progress
from gapless._core.markers import END, PENDING, Marker
from gapless._devices import waiting
from gapless._devices.device import Device
from gapless._engine.batch_line import BatchLine
from gapless._engine.item import Counts, Item, Source
from gapless._engine.line import Line
from gapless._engine.stage import explain
from gapless._formats.held import HeldFile
from gapless._native import Transfer
from gapless._output.recorder import RecordedSource, Recorder, Row
from gapless._output.recording import Recording

__all__ = ["RecordedSource", "ReportingBatchLine", "ReportingLine", "recorder", "recordings"]


def recordings(out: Any, record: Any, overwrite: bool) -> list[Recording | None]:
    """Check both options, and return a recording for each that is given."""
    results = None if out is None else Recording("out", out, overwrite)
    items = None if record is None else Recording("record", record, overwrite)
    if results and items:
        results.check_apart_from(items)
    return [results, items]


def recorder(recording: Recording | None, source: Source, device: Device) -> Recorder | None:
    """Raise if the recording would replace what the source reads."""
    if recording is None:
        return None
    read = HeldFile(source.in_files) if isinstance(source.in_files, str) else source.in_files
    for track in recording.tracks if read else ():
        # guard: recording-replaces-no-source
        if input_files.is_replaced(read, track.kind, named=False):
            raise ValueError(
                f"{recording.option}={str(track.kind.target)!r} is the file that the source is "
                "read from. Pass another path."
            )
    return Recorder(recording, device)


class ReportingLine(Line):
    """`out` gets just the results that the caller gets, so a later stream can go on from there."""

    def __init__(self, *parts: Any, recorder: Recorder | None, progress: Progress) -> None:
        super().__init__(*parts)
        self._recorder, self._progress = recorder, progress
        self._held: Item | None = None  # a result that is being copied for the recorder
        self._row: Row = []
        self._copies: list[Transfer] = []
        # To the source, such a result has yet to pass.
        self._passing = Counts()

    def _drive(self) -> Item | Literal[Marker.END, Marker.PENDING]:
        recorder, wakeup, counts = self._recorder, self.intake.wakeup, self.intake.counts
        if (item := self._held) is None:
            if recorder is not None and not recorder.has_room(wakeup):
                return PENDING
            if (found := super()._drive()) is PENDING or found is END:
                counts.passed = self._passing.passed
                if found is PENDING or recorder is None or self.closed:
                    return found
                return END if recorder.finish(wakeup) else PENDING
            item = self._held = found
            if recorder is not None:
                self._start_copy(recorder, item)
        # The caller may change its result.
        # guard: result-waits-for-its-recorded-copy
        if not wakeup.watch_all(self._copies):
            return PENDING
        for copy in self._copies:
            copy.check()
        self._progress.advance(1)
        if recorder is not None:
            recorder.add(self._row)
        # No call may follow: Ctrl-C finds the result both recorded and delivered, or neither.
        counts.passed, self._held, self._row, self._copies = self._passing.passed, None, [], []
        return item

    def _start_copy(self, recorder: Recorder, item: Item) -> None:
        try:
            self._row, self._copies = recorder.copy(item.value)
        except Exception as error:
            raise explain(error, "write", item) from error.__cause__

    def _discard(self, interrupted: bool) -> None:
        counts, held = self.intake.counts, self._held
        counts.delivered -= held is not None
        # guard: failed-item-returns-first
        counts.passed = self._passing.passed if held is None else held.index
        waiting.cancel(self._copies)
        self._held, self._row, self._copies = None, [], []
        try:
            super()._discard(interrupted)
        finally:
            self._progress.close()
            if self._recorder is not None:
                self._recorder.close()


class ReportingBatchLine(ReportingLine, BatchLine):
    pass
