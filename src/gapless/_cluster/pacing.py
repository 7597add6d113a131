"""How many chunks go into each task. Pure arithmetic: results never depend on it."""

import collections
from collections.abc import Iterable

_FIRST_LENGTH = 8  # chunks, as many as a line has in flight
# Seconds. A line fills and drains once a task, and progress is known only when a task ends.
_SHORTEST, _LONGEST = 0.125, 1.0
_MEMORY = 4  # tasks for each worker over which the rate is taken


class Pace:
    """Cuts the chunks that are to do into runs, one at a time, by how fast earlier ones went."""

    def __init__(self, missing: Iterable[range], now: float) -> None:
        self._missing = collections.deque(filter(None, missing))
        self.left = sum(map(len, self._missing))
        self.most: int | None = None
        """A further bound on the length of a run."""
        self._history = collections.deque([(now, 0)])  # times, and the chunks finished by then

    def take(self, workers: int) -> range:
        whole = self._missing.popleft()
        length = self._length(workers)
        if length < len(whole):
            self._missing.appendleft(whole[length:])
        self.left -= len(whole[:length])
        return whole[:length]

    def finished(self, run: range, now: float, workers: int) -> None:
        self._history.append((now, self._history[-1][1] + len(run)))
        while len(self._history) > _MEMORY * workers + 1:
            self._history.popleft()

    def _length(self, workers: int) -> int:
        # Runs shorten towards the end, so that the workers finish together.
        share = -(-self.left // (2 * workers - 1))
        (then, before), (now, done) = self._history[0], self._history[-1]
        if len(self._history) <= workers or now <= then:
            length = min(share, _FIRST_LENGTH)
        else:
            rate = (done - before) / (now - then) / workers
            length = int(min(max(share, rate * _SHORTEST), rate * _LONGEST))
        return max(1, min(length, self.most or length))
