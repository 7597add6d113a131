"""How many items a line lets in, and how often it is refilled."""

import time

from gapless._core.sizes import MIB
from gapless._engine.settings import Settings

# The mover has some 80 MiB under way at any time, and a chunk spends several times that long in
# the line. So small chunks need a deeper line to keep the link busy.
_BYTES_IN_FLIGHT, DEEPEST = 768 * MIB, 16

# Launching several items in a row costs little more than launching one, whose code has to be
# fetched into the cache first. So a stream is refilled in bursts, when this many items are left.
_RESERVE = 3
# Items that follow each other faster than a thread wakes get longer bursts, reading included.
_WINDOW, _QUICK, _QUICK_DEPTH = 64, 250e-6, 32

WAITING_LAUNCH = 1e-3
"""Seconds in `fn` that suggest it waits for the kernel before. A burst would stall the consumer."""
_WAITS_TO_BELIEVE = 3


class Credits:
    """Each counter has one writer, so no lock is needed: Ctrl-C could leave one locked."""

    def __init__(self, settings: Settings, lends: bool = False) -> None:
        self.admitted = self.retired = 0
        self.heaviest = settings.expected
        self.burst = 0
        """While items are quick: how many credits the reader waits for."""
        self._depth, self._memory = settings.depth, settings.memory
        self._elastic = settings.elastic and not settings.drops
        self._chunked = settings.expected > 0
        self._bursts = self._elastic and not lends and settings.after is None
        self._waits = self._aside = 0
        self._window_start = time.perf_counter()
        self._adjust()

    @property
    def free(self) -> int:
        return self.limit - self.admitted + self.retired

    def weigh(self, nbytes: int) -> None:
        """Note an item that takes more device memory than any before."""
        self.heaviest = nbytes
        self._adjust()

    def set_aside(self, nbytes: int) -> None:
        """Note device memory that is taken by something other than items."""
        self._aside = nbytes
        self._adjust()

    def note_waiting_launch(self) -> None:
        self._waits += 1
        if self._waits == _WAITS_TO_BELIEVE:
            self._bursts = False
            self._adjust()

    def retire(self) -> None:
        self.retired += 1
        if self._elastic and self.retired % _WINDOW == 0:
            start, self._window_start = self._window_start, time.perf_counter()
            quick = self._window_start - start < _WINDOW * _QUICK
            self.burst = _QUICK_DEPTH // 2 if quick and self.heaviest <= MIB else 0
            self._waits = 0  # a few in a long run are the scheduler's doing
            self._adjust()

    def _adjust(self) -> None:
        limit = max(self._depth, _QUICK_DEPTH) if self.burst else self._depth
        if (self._elastic and self._chunked) or (self._bursts and self.heaviest > MIB):
            limit = max(limit, min(DEEPEST, _BYTES_IN_FLIGHT // self.heaviest))
        if self._memory is not None and self.heaviest:
            # One item's worth is kept for `fn`'s own result, which lives until it is copied.
            limit = max(1, min(limit, (self._memory - self._aside) // self.heaviest - 1))
        self.limit, self.burst = limit, min(self.burst, limit // 2)
        # An upload waits for the kernels that were queued when its block was allocated. Holding
        # back the last credits makes those the kernels of two items earlier, not of the last one.
        self.launches = limit - min(2, (limit - 1) // 2)
        # While more items than this are under way, a finished one is delivered without a refill.
        self.reserve = self.burst or (_RESERVE if self._bursts else limit)
