"""Finds out which stage keeps the GIL, by asking for it now and then."""

import contextlib
import os
import threading
import time

_INTERVAL = 0.01
_LATE = 500e-6
_GLANCE = 100e-6


class GilProbe:
    """A thread that wakes late, though it had a core, had to wait for another to give up the GIL.

    That one has used the CPU since the last look, and stands still while the probe runs. A thread
    inside NumPy runs on, and one that waits for a file or a socket has used none.
    """

    def __init__(self) -> None:
        self.held: dict[str, float] = {}
        self._watched: dict[int, tuple[str, int]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="gapless-trace", daemon=True)
        self._unstarted = [self._thread]  # popped, so that only one worker starts it

    def watch(self, stage: str) -> None:
        """Count the current thread's time towards `stage`."""
        thread = threading.get_ident()
        if thread not in self._watched:
            self._watched[thread] = stage, time.pthread_getcpuclockid(thread)
            with contextlib.suppress(IndexError):
                self._unstarted.pop().start()

    def stop(self) -> None:
        self._unstarted.clear()
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _sample(self) -> None:
        earlier, queued = self._clocks(), _time_without_a_core()
        while True:
            due = time.perf_counter() + _INTERVAL
            if self._stopped.wait(_INTERVAL):
                return
            late, clocks = time.perf_counter() - due, self._clocks()
            still = self._standing_still(clocks) if late > _LATE else []
            before, queued = queued, _time_without_a_core()
            if late - (queued - before) > _LATE:
                for thread in still:
                    stage, used = self._watched[thread][0], clocks[thread] - earlier.get(thread, 0)
                    self.held[stage] = self.held.get(stage, 0.0) + used
            earlier = clocks

    def _standing_still(self, clocks: dict[int, float]) -> list[int]:
        until = time.perf_counter() + _GLANCE
        while time.perf_counter() < until:
            pass
        later = self._clocks()
        return [t for t, used in clocks.items() if later.get(t, used) - used < _GLANCE / 2]

    def _clocks(self) -> dict[int, float]:
        clocks = {}
        for thread, (_, clock) in self._watched.copy().items():
            with contextlib.suppress(OSError):  # the thread has ended
                clocks[thread] = time.clock_gettime(clock)
        return clocks


def _time_without_a_core() -> float:
    """Return how long this thread has waited for the kernel's scheduler, which is no one's GIL."""
    try:
        file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        return int(os.read(file, 100).split()[1]) / 1e9
    finally:
        os.close(file)
