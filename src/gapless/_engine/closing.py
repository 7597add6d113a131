"""Ending a line's threads: at `close`, at the interpreter's exit, and across a fork."""

import atexit
import contextlib
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

from gapless._core import h5py_lock
from gapless._engine.sinks import Sink
from gapless._engine.stage import WorkerThread

# Seconds that closing waits for a thread in the user's code before leaving it behind.
_GRACE, _READER_GRACE, _INTERRUPT_GRACE = 1.0, 0.1, 0.05
_LOOK_AGAIN = 0.005  # seconds


class Closable(Protocol):
    abandoned: bool

    def close(self, interrupted: bool = False) -> None: ...


pid = os.getpid()
"""Of this process. A line that was made under another has lost its threads to a fork."""

exiting = False

open_lines: weakref.WeakSet[Closable] = weakref.WeakSet()

recordings: set[Callable[[], None]] = set()
"""For each recording that a thread has open, what asks that thread to finish."""


def join(threads: Iterable[WorkerThread], sink: Sink, interrupted: bool) -> None:
    start = time.monotonic()
    for thread in threads:
        if not thread.is_alive() or thread is threading.current_thread():
            continue
        grace = _INTERRUPT_GRACE if interrupted else _READER_GRACE if thread.reading else _GRACE
        thread.join(max(start + grace - time.monotonic(), 0.001))
        # A write is never left behind: it would change `out` after the call. It is awaited
        # in steps because under a debugger, Python 3.11 stalls it while a signal is unhandled.
        # guard: stuck-reader-is-left-behind
        while thread.stage == "write" and not sink.flushing and thread.is_alive():
            thread.join(_INTERRUPT_GRACE)


def drop_locals(interrupt: BaseException) -> None:
    """Ctrl-C may find a transfer in no queue yet. Once its traceback lets go of it, it stops."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("gapless."):
            with contextlib.suppress(RuntimeError):  # it still runs
                frame.clear()


def _note_fork() -> None:
    global pid
    pid = os.getpid()
    recordings.clear()


# guard: open-lines-are-closed-at-exit
@atexit.register
def _close_all() -> None:
    global exiting
    exiting = True
    try:
        for line in list(open_lines):
            line.abandoned = True
            with contextlib.suppress(Exception):
                line.close(interrupted=True)
    finally:
        _finish_recordings()


def _finish_recordings() -> None:
    """No line has waited for these: it is in `fn` on a daemon thread, or Ctrl-C came twice."""
    # guard: exit-waits-for-recordings
    while recordings:
        # To leave a thread inside HDF5 would hang the exit, or crash it.
        # guard: interrupt-at-exit-spares-recording
        with contextlib.suppress(KeyboardInterrupt):
            for finish in recordings.copy():
                finish()
            # Not `join`: once it has been interrupted, Python 3.11 takes the thread for ended.
            h5py_lock.wait_without(time.sleep, _LOOK_AGAIN)


def go_first_at_exit() -> None:
    """End the lines before the libraries that have been imported so far take themselves apart."""
    # guard: lines-end-before-their-library
    atexit.register(_close_all)  # the last to be registered runs first


os.register_at_fork(after_in_child=_note_fork)
