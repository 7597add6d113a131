"""`trace`: record what gapless does while a block, or a whole program, runs.

What reports and saves is imported where it is used: it takes longer to load than many a traced run.
"""

import atexit
import collections
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gapless._core import spans
from gapless._core.printing import say
from gapless._diagnosis.observer import RunObserver
from gapless._diagnosis.runs import RunLog

if TYPE_CHECKING:
    from gapless._diagnosis.report import Report

MOST_SPANS = 200_000
MOST_RUNS = 1000

_recording: list["Trace"] = []


def trace() -> "Trace":
    """Record every `map`, `reduce`, `stream` and `prefetch` that starts inside a `with` block.

    Runs on any thread are recorded. Memory is bounded: the timeline keeps the last 200,000 spans
    of the last 1,000 runs, and the report covers those runs in full.

    Returns
    -------
    Trace
        A context manager, with `report()` and `save(path)`. A notebook shows its report and its
        timeline.

    Examples
    --------
    >>> with gl.trace() as t:
    ...     y = gl.map(np.sqrt, np.arange(1000.0), chunk=100)
    >>> t.report().counts
    {'items': 10}
    >>> t.save("run.html")
    """
    return Trace()


class Trace:
    """What `trace` returns. It may be read while it is still recording."""

    def __init__(self) -> None:
        self._observers: collections.deque[RunObserver] = collections.deque(maxlen=MOST_RUNS)
        self._started = 0
        self._logs: list[RunLog] | None = None  # once it has ended

    def __enter__(self) -> Self:
        if self in _recording or self._logs is not None:
            raise RuntimeError("This trace has been used. Call gl.trace() for a new one.")
        _recording.append(self)
        spans.observe = _observe
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _recording.remove(self)
        if not _recording:
            spans.observe = None
        for observer in self._observers.copy():
            if not any(observer in other._observers for other in _recording):
                observer.close()
        self._logs = self._read(wait=kind is None)
        self._observers.clear()

    def report(self) -> "Report":
        """Return each stage's busy time, the bottleneck, and what to change. Print it."""
        from gapless._diagnosis.run_rules import report_on

        logs = self._read()
        return report_on(logs, self._started - len(logs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline (".html"), or a file for Perfetto (".json", ".json.gz")."""
        from gapless._diagnosis import saving

        logs = self._read()
        saving.save_runs(Path(path).expanduser(), logs, self._started - len(logs))

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        from gapless._diagnosis import chart, page

        return page.for_notebook(self.report(), chart.of_runs(self._read()))

    def _read(self, wait: bool = True) -> list[RunLog]:
        if self._logs is not None:
            return self._logs
        self._trim()
        return [observer.log(wait) for observer in self._observers.copy()]

    def _follow(self, observer: RunObserver) -> None:
        if self._observers and (last := self._observers[-1]).timeline.closed:
            last.close()  # its last kernels have most likely ended, and their events can go
        self._started += 1
        self._observers.append(observer)
        self._trim()

    def _trim(self) -> None:
        room = MOST_SPANS
        for observer in reversed(self._observers.copy()):
            room -= observer.timeline.keep(room)


def _observe(run: spans.Run) -> RunObserver:
    observer = RunObserver(run, MOST_SPANS)
    for each in _recording.copy():
        each._follow(observer)
    return observer


def trace_program() -> None:
    """Trace until the interpreter exits, then save to the path in `GAPLESS_TRACE`."""
    from gapless._diagnosis import saving

    path = Path(os.environ["GAPLESS_TRACE"]).expanduser().absolute()
    try:
        saving.check_path(path)
    except (ValueError, OSError) as error:
        error.add_note("The path is from GAPLESS_TRACE.")
        raise
    # Child processes inherit the variable, and must not write over this one's file.
    first = os.environ.setdefault("_GAPLESS_TRACE_PID", str(os.getpid())) == str(os.getpid())
    if not first:
        path = path.with_name(f"{os.getpid()}.{path.name}")
    atexit.register(_save_at_exit, Trace().__enter__(), path, os.getpid(), first)


def _save_at_exit(program: Trace, path: Path, pid: int, first: bool) -> None:
    if os.getpid() != pid:
        return
    program.__exit__(None, None, None)
    try:
        if program._started or (first and not path.is_file()):
            program.save(path)
        elif first:
            # With the variable exported, this may be the `gapless explain` that reads the file.
            say(f"gapless: nothing was traced, so {path} stays as it was.", file=sys.stderr)
    except OSError as error:
        say(f"gapless: GAPLESS_TRACE could not be saved: {error}", file=sys.stderr)


def _forget_in_child() -> None:
    # The parent's events belong to its CUDA context, and its probes' threads are gone.
    for each in _recording:
        each._observers.clear()
        each._started = 0


os.register_at_fork(after_in_child=_forget_in_child)
