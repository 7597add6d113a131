"""Compares one chunk's result with that of its parts, along one axis.

A glance is cheap and does not wait. Only if it sees a difference, or nothing that varies, is the
chunk examined in full, and only that can refuse a call.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.trials import NoTrial, Result, Sample, Trials, take, thinned
from gapless._arrays.cut.windows import Window
from gapless._arrays.download import Download
from gapless._core.dtypes import Array

T = TypeVar("T")

# Elements in a glance. So few travel in the compute stream, and take microseconds to compare.
GLANCE = 16_384
LONGEST_GLANCE, TINY = 1024, 64  # rows
EDGE = 4  # rows of input on each side of a glance's cut, which must vary


class Finding(NamedTuple):
    proven: frozenset[int] = frozenset()
    """The result's leaves that agreed, where a dependence on the cut would have shown."""
    fault: tuple[int, str] | None = None
    """A leaf that differed, and how."""
    second_look: Callable[[], "Finding"] | None = None
    """Calls `fn` again, where a glance's fault may be only the rounding of another kernel."""


class Glance(NamedTuple):
    download: Download
    read: Callable[..., Finding]

    def finding(self) -> Finding:
        return self.read(*self.download.wait())


class Comparison(abc.ABC):
    def __init__(self, trials: Trials, sample: Sample, number: int) -> None:
        self._trials, self._sample, self._number = trials, sample, number
        self._span = sample.span(number)
        self._axis = self._span.cut.axis

    @abc.abstractmethod
    def glance(self, place: int) -> Glance: ...

    @abc.abstractmethod
    def _places(self) -> list[int]: ...

    @abc.abstractmethod
    def _compare(self, place: int) -> Finding:
        """Compare the chunk with its two parts."""

    def examine(self) -> Finding:
        """Return a fault only if there is one wherever `fn` lets it be cut."""
        faults = []
        for finding in self._findings():
            # guard: period-that-divides-the-chunk-is-no-fault
            if finding.fault is None:
                return finding
            faults.append(finding)
        # guard: random-fn-is-not-refused
        if faults and self._is_random():
            raise NoTrial
        return faults[0] if faults else Finding()

    def _findings(self) -> Iterator[Finding]:
        places, found = self._places(), None
        for number, place in enumerate([*places, self._span.middle()] if places else ()):
            if number == len(places) and (found or place in places):
                return
            try:
                found = self._compare(place)
            except Exception:
                continue  # `fn` may take only some lengths
            yield found

    def _is_random(self) -> bool:
        trials, sample = self._trials, self._sample
        first, again = trials.download([sample.result.leaves, trials.call(sample.inputs).leaves])
        pairs = zip(first, again, strict=True)
        # Atomic additions round differently each time, and that explains no large fault.
        return any(
            a.shape != b.shape or symptoms.beyond_rounding(a, b, [], self._span.length).any()
            for a, b in pairs
        )

    def _on(self, window: Window) -> Result:
        return self._trials.on(self._sample, self._number, window)

    def _rows_for(self, elements: int) -> int:
        row = sum(math.prod(b.shape) // max(1, b.shape[self._axis]) for b in self._sample.inputs)
        unit = self._span.cut.unit
        return max(1, elements // max(1, row) // unit) * unit

    def _inputs_near(self, place: int) -> list[Any]:
        middle = self._span.extent.low + place
        rows = slice(max(0, middle - EDGE), middle + EDGE)
        near = (take(block, self._axis, rows) for block in self._sample.inputs)
        return [thinned(block, GLANCE // (2 * EDGE), self._axis) for block in near]

    def _inputs(self) -> list[Array]:
        """Return enough of the inputs to tell their dtypes and their size."""
        some = [thinned(block, 16 * GLANCE) for block in self._sample.inputs]
        return list(self._trials.download(some))

    def _around(self, place: int, width: int, ahead: int = 1) -> tuple[Result, Result, Result]:
        """Return the results of a window around a place, and of its two parts.

        The second part is `ahead` times as long as the first.
        """
        width = min(width, place)
        start, stop = place - width, min(self._span.length, place + ahead * width)
        whole, first, second = (
            self._on(self._span.window(*ends))
            for ends in ((start, stop), (start, place), (place, stop))
        )
        return whole, first, second

    def _in_tiny_windows(self, place: int, look: Callable[..., T]) -> list[T]:
        """Rounding shrinks with a window, while what a cut loses stays as large."""
        seen = []
        for width in self._span.widths(TINY):
            with contextlib.suppress(Exception):  # `fn` may refuse so short a chunk
                seen.append(look(place, width))
        return seen


def shapes(whole: Array, parts: Array | None) -> str:
    other = "parts that cannot be joined" if parts is None else parts.shape
    return f"shape {whole.shape} against {other}"
