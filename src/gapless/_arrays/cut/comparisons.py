"""Compares one chunk's result with that of its parts, along one axis.

A glance is cheap and does not wait. Only if it sees a difference, or nothing that varies, is the
chunk examined in full, and only that can refuse a call.
"""

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.trials import Result, Sample, Trials, take, thinned
from gapless._arrays.cut.windows import Window
from gapless._arrays.download import Download
from gapless._arrays.harmless import NoTrial
from gapless._core.dtypes import Array

T = TypeVar("T")

# Elements in a glance. So few travel in the compute stream, and take microseconds to compare.
GLANCE = 16_384
LONGEST_GLANCE, TINY = 1024, 64  # rows
EDGE = 4  # rows of input on each side of a glance's cut, which must vary
# A maximum or a threshold often agrees at one value by luck. So many must have lain at a cut.
VALUES_AT_CUTS = 32
LONGEST_PERIOD = 256  # rows. A longer automatic chunk is rarely just one period.
MOST_WINDOWS = 12  # of a glance, where each needs a call of its own
_REPEATS = 4  # of a call, since atomic additions may flip a threshold only now and then

Results = tuple[Result, Result, Result]  # of a window, and of its two parts
Fault = tuple[int, str]


class Finding(NamedTuple):
    proven: frozenset[int] = frozenset()
    """The result's leaves that agreed, where a dependence on the cut would have shown."""
    fault: Fault | None = None
    """A leaf that differed, and how."""
    second_look: Callable[[], "Finding"] | None = None
    """Calls `fn` again, where a glance may have met another kernel's rounding, or luck."""
    rounded: bool = False
    """Whether a difference was put down to rounding, which every other chunk will show too."""
    rough: bool = False
    """Whether what agreed was like noise, and so as telling as any other chunk could be."""


class Seen(NamedTuple):
    """What `in_parts` gave for a border, on the host, its inputs, and the rows before its cut."""

    whole: list[Array]
    sides: list[Array]
    inputs: list[Array]
    width: int
    total: Result | None = None
    """Of the whole run, if it is a maximum or the like. The chunk then has real rows."""


class Glance(NamedTuple):
    download: Download
    read: Callable[..., Finding]

    def finding(self) -> Finding:
        return self.read(*self.download.wait())


class Comparison(abc.ABC):
    """With `seams`, one call may get rows that are not neighbours, which saves many calls."""

    def __init__(self, trials: Trials, sample: Sample, number: int, seams: bool) -> None:
        self._trials, self._sample, self._number, self._seams = trials, sample, number, seams
        self._span = sample.span(number)
        self._axis = axis = self._span.cut.axis
        self._row_size = sum(math.prod(b.shape) // max(1, b.shape[axis]) for b in sample.inputs)
        self._variety = self._row_size  # of the values in a row, so many go their own ways
        self._tried: list[int] = []
        self._has_repeats = False  # of a few rows, so that one flip by rounding looks like many

    @abc.abstractmethod
    def _glance(self, place: int) -> Glance:
        """Its download ends with `_inputs_near`."""

    @abc.abstractmethod
    def _places(self) -> list[int]: ...

    @abc.abstractmethod
    def compare(self, place: int) -> Finding:
        """Compare the chunk with its two parts."""

    def _compare_further(self, place: int) -> Finding:
        """Do so too with other rows of the chunk, where they may have agreed by luck."""
        return self.compare(place)

    @abc.abstractmethod
    def mixes(self, place: int) -> bool:
        """Tell whether `fn` feels it when the rows on one side are replaced by repeats of others.

        The shape stays, and so do the kernels. That proves no wrong result, as the rows are made
        up. But a difference at that place is then no rounding, and an agreement there is luck.
        """

    def may_mix(self, place: int) -> bool:
        """Do as `mixes` does, where a false alarm costs only time."""
        return self.mixes(place)

    @property
    @abc.abstractmethod
    def _counts(self) -> bool:
        """Whether the result may count or select events, of which a cut loses one now and then."""

    @abc.abstractmethod
    def _miscount(self, results: Results) -> Fault | None: ...

    @property
    @abc.abstractmethod
    def _may_repeat(self) -> bool:
        """Whether `fn` may get two chunks in one, and is right if it is so for any two."""

    @abc.abstractmethod
    def _agree(self, results: Results) -> bool: ...

    @abc.abstractmethod
    def in_parts(self, places: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Return the leaves of the chunk's result, and as one those of its parts when cut there."""

    @abc.abstractmethod
    def _shows_again(self, place: int, seen: Seen) -> bool: ...

    def shows_again(self, place: int, seen: Seen) -> bool:
        """Tell whether a border's difference is the same here, where the chunk has its cut.

        Rounding would come out otherwise in another shape, and in the border's repeats too.
        """
        self._tried.append(place)
        self._has_repeats = True
        return self._shows_again(place, seen)

    def glance(self, place: int) -> Glance:
        glance = self._glance(place)

        def read(*arrays: Any) -> Finding:
            finding = glance.read(*arrays)
            # guard: rows-of-like-values-get-many-cuts
            if finding.fault or not finding.proven or not self._narrows(arrays[-1]):
                return finding
            return finding._replace(second_look=lambda: self._glance(place).finding())

        return glance._replace(read=read)

    @property
    def _may_narrow(self) -> bool:
        return self._variety >= VALUES_AT_CUTS and self._span.length >= TINY

    def _narrows(self, inputs: list[Array]) -> bool:
        """Values that rise and fall together agree at a cut by luck as often as one does."""
        if not self._may_narrow:
            return False
        variety = sum(symptoms.courses(array, self._axis) for array in inputs)
        if 2 * variety > VALUES_AT_CUTS:
            return False
        self._variety = variety
        return True

    def examine(self) -> Finding:
        """Return a fault only if there is one wherever `fn` lets it be cut."""
        if self._may_narrow:
            self._narrows(self._trials.download(self._inputs_near(self._span.length // 2)))
        faults, agreed = [], Finding()
        for place, finding in self._findings():
            if finding.fault is not None:
                faults.append(finding)
            # guard: lucky-place-excuses-no-other
            elif finding.rounded or not self.mixes(place):
                # guard: period-that-divides-the-chunk-is-no-fault
                return finding
            else:
                agreed = finding
        # guard: random-fn-is-not-refused
        if faults and self.is_random():
            raise NoTrial
        return faults[0] if faults else agreed

    def _findings(self) -> Iterator[tuple[int, Finding]]:
        places, found = self._places(), None
        for number, place in enumerate([*places, self._span.middle()] if places else ()):
            if number == len(places) and (found or place in places):
                return
            try:
                found = self._compare_further(place)
            except Exception:
                continue  # `fn` may take only some lengths
            self._tried.append(place)
            # guard: count-is-tried-on-other-rows
            if found.fault is None and (fault := self._miscount_on_other_rows(place)):
                found = Finding(fault=fault)
            yield place, found

    def repeats_with_chunk(self, places: Sequence[int] = ()) -> bool:
        """Tell whether `fn` works in periods as long as the chunk, as `x[::4]` does on 4 rows.

        No shorter call can tell that from `x[:1]`. So it gets two chunks in one, as a last resort.
        """
        span, trials = self._span, self._trials
        if not span.extent.length == span.length == span.cut.step:
            return False

        def agrees(windows: tuple[Window, Window]) -> bool:
            chunks = [trials.windowed(self._sample, self._number, window) for window in windows]
            both = [trials.join(self._axis, *pair) for pair in zip(*chunks, strict=True)]
            return self._agree((trials.call(both), trials.call(chunks[0]), trials.call(chunks[1])))

        # The rows that showed the fault meet at the seam. A selection may agree there by luck.
        cuts, unit = [*self._tried, *places], span.cut.unit
        if self._variety < VALUES_AT_CUTS:
            cuts += [cut for _, cut, _ in span.moved(unit, 1, VALUES_AT_CUTS)]
        pairs = [(span.at_the_end(cut), span.shifted(cut, span.length)) for cut in cuts]
        # The chunk twice shows another period, but has the same mean. Its ends, repeated, do not.
        ends = span.shifted(0, 1), span.shifted(span.length - 1, span.length)
        pairs += [(span.whole, second) for second in (span.whole, *ends)]
        # Of equal maxima the first wins, so a position shows only behind other rows.
        # guard: position-is-no-period
        pairs.append((ends[0], span.whole))
        try:
            return self._may_repeat and all(map(agrees, pairs))
        except Exception:
            return False  # `fn` may refuse that length, or find no room for it

    @property
    def _counts_by_luck(self) -> bool:
        return self._variety < VALUES_AT_CUTS and self._counts

    def _at_many_cuts(self, place: int) -> list[Results]:
        """Return the results of windows and of their two parts, where one cut is too few."""
        span, rows = self._span, self._rows_for(GLANCE, self._variety)
        # guard: count-gets-many-cuts
        if not self._counts_by_luck:
            return []
        try:
            if self._seams and (mixed := span.interleaved(place, rows)):
                return [(self._on(mixed[0]), self._on(mixed[1]), self._on(mixed[2]))]
            windows = span.moved(span.width(TINY), TINY, MOST_WINDOWS)
            return [self._halved(*ends) for ends in windows]
        except Exception:
            return []  # `fn` may take only some lengths

    def _miscount_on_other_rows(self, place: int) -> Fault | None:
        """Rounding explains none in tiny windows, and a period none in those cut at `place`."""

        def twice(place: int) -> Fault | None:
            windows = self._span.moved(place, TINY, VALUES_AT_CUTS)
            faults = filter(None, (self._miscount(self._halved(*ends)) for ends in windows))
            return next(itertools.islice(faults, 1, None), None)

        try:
            return twice(self._span.width(TINY)) and twice(place) if self._counts_by_luck else None
        except Exception:
            return None  # `fn` may take only some lengths

    def _are_alike(
        self, whole: Array, parts: Array | None, axis: int | None, terms: int = 1
    ) -> bool:
        if parts is None or whole.shape != parts.shape:
            return False
        # guard: dead-pixel-makes-no-period
        return not symptoms.suspect(whole, parts, self._inputs, axis, terms).any()

    def is_random(self) -> bool:
        trials, sample = self._trials, self._sample
        first = trials.download(sample.result.leaves)
        repeats = (trials.download(trials.call(sample.inputs).leaves) for _ in range(_REPEATS))
        pairs = (pair for again in repeats for pair in zip(first, again, strict=True))
        # Atomic additions round differently each time, and that explains no large fault.
        return any(
            a.shape != b.shape or symptoms.beyond_rounding(a, b, [], self._span.length).any()
            for a, b in pairs
        )

    def _on(self, window: Window) -> Result:
        return self._trials.on(self._sample, self._number, window)

    def _rows_for(self, elements: int, in_a_row: int) -> int:
        unit = self._span.cut.unit
        return max(1, elements // max(1, in_a_row) // unit) * unit

    def _inputs_near(self, place: int) -> list[Any]:
        middle = self._span.extent.low + place
        rows = slice(max(0, middle - EDGE), middle + EDGE)
        near = (take(block, self._axis, rows) for block in self._sample.inputs)
        return [thinned(block, GLANCE // (2 * EDGE), self._axis) for block in near]

    @functools.cached_property
    def _inputs(self) -> list[Array]:
        """Enough of the inputs to tell their dtypes and their size."""
        some = [thinned(block, 16 * GLANCE) for block in self._sample.inputs]
        return list(self._trials.download(some))

    def _around(self, place: int, width: int, ahead: int = 1) -> Results:
        """Return the results of a window around a place, and of its two parts.

        The second part is `ahead` times as long as the first.
        """
        width = min(width, place)
        return self._halved(place - width, place, min(self._span.length, place + ahead * width))

    def _is_no_chance(self, place: int) -> bool:
        """With a halo, a transform may carry the rounding of far rows over a threshold."""
        # guard: slight-miscount-is-tried-in-the-same-shape
        return not (self._span.has_halo or self._has_repeats) and self.mixes(place)

    def _overlapping(self, place: int) -> Results:
        """Return the results of two masked parts, and of the one unit that both have.

        If `fn` takes each row by itself, the two add up to the chunk's own result and the third.
        """
        span = self._span
        end = min(span.length, place + span.cut.unit)
        first, second, shared = (
            self._on(span.masked(*ends)) for ends in ((0, end), (place, span.length), (place, end))
        )
        return first, second, shared

    def _halved(self, start: int, place: int, stop: int) -> Results:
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


def has_few_values(leaves: Sequence[Any]) -> bool:
    """Tell whether a total is so small that it often agrees by luck, if it is a maximum."""
    return any(math.prod(np.shape(leaf)) < VALUES_AT_CUTS for leaf in leaves)


def shapes(whole: Array, parts: Array | None) -> str:
    other = "parts that cannot be joined" if parts is None else parts.shape
    return f"shape {whole.shape} against {other}"
