"""How many items a line lets in."""

import time

from gapless._core.sizes import MIB

# The mover has some 45 MiB under way at any time, and a chunk spends several times that long in
# the line. So small chunks need a deeper line to keep the link busy.
_BYTES_IN_FLIGHT, _DEEPEST = 768 * MIB, 16

# Items that follow each other faster than a thread wakes are handled in bursts.
_WINDOW, _BURST_PACE, _BURST_DEPTH = 64, 250e-6, 32
_RESERVE = 3  # enough to keep the device busy until the next refill


class Credits:
    """Each counter has one writer, so no lock is needed: Ctrl-C could leave one locked."""

    def __init__(self, depth: int, memory: int | None, expected: int, elastic: bool) -> None:
        """An `elastic` depth is the automatic one, and grows for items that are small or quick."""
        if elastic and expected:
            depth = max(depth, min(_DEEPEST, _BYTES_IN_FLIGHT // expected))
        self.admitted = self.retired = 0
        self.heaviest = expected
        self.burst = 0
        """While items are quick: how many credits to gather before the line is refilled."""
        self._depth, self._memory, self._elastic = depth, memory, elastic
        self._window_start = time.perf_counter()
        self._adjust()

    @property
    def free(self) -> int:
        return self.limit - self.admitted + self.retired

    def weigh(self, nbytes: int) -> None:
        """Note an item that takes more device memory than any before."""
        self.heaviest = nbytes
        self._adjust()

    def retire(self) -> None:
        self.retired += 1
        if self._elastic and self.retired % _WINDOW == 0:
            start, self._window_start = self._window_start, time.perf_counter()
            quick = self._window_start - start < _WINDOW * _BURST_PACE
            self.burst = _BURST_DEPTH // 2 if quick and self.heaviest <= MIB else 0
            self._adjust()

    def _adjust(self) -> None:
        limit = max(self._depth, _BURST_DEPTH) if self.burst else self._depth
        if self._memory is not None and self.heaviest:
            # One item's worth is kept for `fn`'s own result, which lives until it is copied.
            limit = max(1, min(limit, self._memory // self.heaviest - 1))
        self.limit, self.burst = limit, min(self.burst, limit // 2)
        # An upload waits for the kernels that were queued when its block was allocated. Holding
        # back the last credits makes those the kernels of two items earlier, not of the last one.
        self.launches = limit - min(2, (limit - 1) // 2)
        # While more results than this are under way, a finished one is delivered without refilling
        # the line. Refilling it with several items at once costs little more than with one.
        self.reserve = max(self.burst, _RESERVE) if self._elastic else limit
