"""Real chunks with rows from far off at one end, which may change what `fn` makes of the rest.

`x > x[0] + 40` then changes on a slow drift. But so does `np.unwrap`, which is right there, and
only feels the jump. So the far rows are brought near in two steps, of which neither changes
anything by itself. If both together still do, no jump is the cause.
"""

import enum
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.borders import Border
from gapless._arrays.cut.rereading import Offence, Rereading, described
from gapless._arrays.cut.trials import Sample, Trials
from gapless._core.dtypes import Array
from gapless._frameworks.state import Snapshot

_EIGHTHS = 8  # each step takes one of a chunk's
_MOST_SPANS = 3
_WIDEST_TABLE = 256  # values in a row. More are a frame or a spectrum.

Starts = tuple[int, int]  # of the chunk with the far rows, and of the one that feels them


def offence_in(
    overview: Border, picks: list[int], rereading: Rereading, state: Snapshot
) -> Offence | None:
    """The overview has a piece of each of these chunks."""
    trials, cut = rereading.trials, rereading.borders.cut
    if cut.step < _EIGHTHS:
        return None
    sides = [FarRows(rereading, state, picks[0], in_front) for in_front in (True, False)]
    spans = [side.spans(overview, picks) for side in sides]
    # What feels both the first time and the last takes their mean interval, which no cut changes.
    # guard: interval-of-times-is-no-fault
    if all(spans) and may_be_times(trials, overview.inputs, cut.axis):
        return None
    return next(filter(None, map(FarRows.offence, sides, spans)), None)


def may_be_times(trials: Trials, blocks: list[Any], axis: int) -> bool:
    narrow = [x for x in blocks if math.prod(x.shape) <= _WIDEST_TABLE * x.shape[axis]]
    return any(symptoms.has_sorted_column(trials.download(x), axis) for x in narrow)


def mix(ours: Array, theirs: Array, shares: Array) -> None:
    """Give our values such shares of theirs along the last axis. Booleans say which to replace."""
    if ours.dtype.kind in "iufc" and shares.dtype != bool:
        ours[...] = ours + (theirs * shares - ours * shares)
    else:
        np.copyto(ours, theirs, where=shares > 0.5)


class _Change(enum.Enum):
    NONE, SLIGHT, GROSS = range(3)


class FarRows:
    """Puts earlier rows `in_front` of a chunk, or else later ones behind it.

    Tiles are taken from the lane of the one at the index `item`.
    """

    def __init__(self, rereading: Rereading, state: Snapshot, item: int, in_front: bool) -> None:
        self._read, self._trials, self._state = rereading.read, rereading.trials, state
        self._borders, self._examiner = rereading.borders, rereading.examiner
        self._cut, self._eighth = self._borders.cut, self._borders.cut.step // _EIGHTHS
        self._item, self._in_front = item, in_front

    def spans(self, overview: Border, picks: list[int]) -> list[Starts]:
        """Return a few over which a chunk feels the far rows, the widest first."""
        cut, likely = self._cut, itertools.islice(self._likely(overview, picks), _MOST_SPANS)
        end = self._borders.position(picks[0]) if self._in_front else cut.length - cut.step
        felt = itertools.takewhile(lambda span: self._feels(span[0], *span), likely)
        # What `fn` takes from the rows at an end, it takes from those of the array.
        # guard: first-rows-stay-first
        return [span for span in felt if self._feels(end, *span)]

    def offence(self, spans: list[Starts]) -> Offence | None:
        for far, near in spans:
            # A chunk that feels the least gap tells nothing, but another may.
            # guard: chunk-that-feels-any-gap-is-passed-over
            if self._feels(near + self._eighth * (-1 if self._in_front else 1), near):
                continue
            starts = self._steps(far, near)
            # A threshold behind an unwrapping may take two jumps to cross.
            # guard: fade-must-do-the-same
            if not self._is_felt(self._faded(starts[0], starts[-1])):
                return None
            sample = self._in_steps(*starts)
            if not self._is_felt(sample):
                return None
            # Where the two steps only just do it, that could be rounding.
            if offence := self._at_every_place(sample, len(starts) > 1):
                return offence
            del sample  # the next span needs its room
        return None

    def _likely(self, overview: Border, picks: list[int]) -> Iterator[Starts]:
        """Try the pieces in pairs, which takes no reading."""
        borders, cut = self._borders, self._cut
        pieces = list(borders.each(overview._replace(results=None), []))
        pairs = itertools.combinations(range(len(picks)), 2)
        for a, b in sorted(pairs, key=lambda pair: pair[0] - pair[1]):
            both = zip(pieces[a].inputs, pieces[b].inputs, strict=True)
            inputs = [self._trials.join(cut.axis, *pair) for pair in both]
            two = Border(0, borders.in_a_row(2), inputs, cuts=2)
            place = borders.cuts_in(two)[self._in_front]
            if self._is_felt(two.sample(self._trials.call(inputs)), [place]):
                early, late = borders.position(picks[a]), borders.position(picks[b])
                # A piece lies at the front of its chunk, but for the last.
                ending = late + self._eighth
                if b + 1 == len(picks):
                    late, ending = cut.length - cut.step, cut.length
                yield (early, late) if self._in_front else (ending - cut.step, early)

    def _steps(self, far: int, near: int) -> tuple[int, ...]:
        """Halve the span until neither half is felt. A real jump ends up in a real chunk."""
        while abs(far - near) > self._eighth:
            middle = (far + near) // 2
            # guard: last-step-alone-must-change-nothing
            if self._feels(middle, middle, near):
                far = middle
            elif self._feels(far, middle):
                near = middle
            else:
                return far, middle, near
        return (far,)

    def _feels(self, *starts: int) -> bool:
        return self._is_felt(self._in_steps(*starts))

    def _in_steps(self, *starts: int) -> Sample:
        """Return the chunk at the last start, with an eighth of each of the others at its end."""
        arrays = self._from(starts[-1])
        for number, start in enumerate(starts[:-1]):
            rows = ..., slice(number * self._eighth, (number + 1) * self._eighth)
            for ours, theirs in zip(arrays, self._from(start), strict=True):
                self._inwards(ours)[rows] = self._inwards(theirs)[rows]
        return self._sample(starts[-1], arrays)

    def _faded(self, far: int, near: int) -> Sample:
        arrays, half = self._from(near), 4 * self._eighth
        shares = np.interp(np.arange(half), [self._eighth - 1, half], [1, 0])
        for both in zip(arrays, self._from(far), strict=True):
            ours, theirs = (self._inwards(array)[..., :half] for array in both)
            mix(ours, theirs, shares)
        return self._sample(near, arrays)

    def _inwards(self, array: Any) -> Any:
        """Return a view whose last axis leads away from the end that gets the far rows."""
        return np.moveaxis(array, self._cut.axis, -1)[..., :: 1 if self._in_front else -1]

    def _from(self, start: int) -> tuple[Any, ...]:
        return tuple(self._read(self._borders.from_row(self._item, start)))

    def _sample(self, start: int, arrays: tuple[Any, ...]) -> Sample:
        item, inputs = self._item, self._trials.put(arrays)
        return Sample(item, self._borders.from_row(item, start), inputs, self._trials.call(inputs))

    def _places(self, sample: Sample) -> list[int]:
        """Return places to cut in the half that is real."""
        span = sample.span(self._borders.number)
        return [span.length - place if self._in_front else place for place in span.places()]

    def _is_felt(self, sample: Sample, places: list[int] | None = None) -> bool:
        """Tell whether the result changes, wherever the chunk is cut."""
        change = self._least_change(sample, places)
        # guard: rounding-hides-no-far-rows
        return change is _Change.GROSS or (change is _Change.SLIGHT and not self._rounds_anew)

    @functools.cached_property
    def _rounds_anew(self) -> bool:
        """Whether any cut changes a real chunk's floats slightly, as with an FFT."""
        real = self._in_steps(self._borders.position(self._item))
        return self._least_change(real) is _Change.SLIGHT

    def _least_change(self, sample: Sample, places: list[int] | None = None) -> _Change:
        comparison = self._examiner.comparison(sample, self._borders.number, self._state)
        least = _Change.GROSS
        for place in places or self._places(sample):
            pairs = list(zip(*comparison.in_parts([place]), strict=True))
            if any(np.shape(a) != np.shape(b) for a, b in pairs):
                continue
            if not any(self._trials.download([self._trials.differs(*pair) for pair in pairs])):
                return _Change.NONE
            if least is _Change.GROSS and all(
                symptoms.are_close(*pair) for pair in self._trials.download(pairs)
            ):
                least = _Change.SLIGHT
        return least

    def _at_every_place(self, sample: Sample, is_made_up: bool) -> Offence | None:
        number, places = self._borders.number, self._places(sample)
        fault = self._examiner.fault_at_every_place(sample, number, places, self._state)
        return fault and Offence(sample, number, fault, described(sample.chunk, is_made_up))
