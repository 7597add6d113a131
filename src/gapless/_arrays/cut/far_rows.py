"""Real chunks with rows from far off among their own, which may change what `fn` makes of those.

That puts a jump into the data, and a right function may feel a jump. So each trial has a control.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gapless._arrays.cut import symptoms
from gapless._arrays.cut.rereading import Offence, Rereading, described
from gapless._arrays.cut.trials import Sample, Trials, take
from gapless._frameworks.state import Snapshot

_EIGHTHS = 8  # far rows take two of a chunk's
_WIDEST_TABLE = 256  # values in a row. More are a frame or a spectrum.


def may_be_times(trials: Trials, blocks: list[Any], axis: int) -> bool:
    narrow = [x for x in blocks if math.prod(x.shape) <= _WIDEST_TABLE * x.shape[axis]]
    return any(symptoms.has_sorted_column(trials.download(x), axis) for x in narrow)


class FarRows:
    """`far` are the rows of an overview."""

    def __init__(self, rereading: Rereading, far: list[Any], state: Snapshot) -> None:
        self._read, self._trials, self._state = rereading.read, rereading.trials, state
        self._borders, self._examiner = rereading.borders, rereading.examiner
        self._cut, self._eighth = self._borders.cut, self._borders.cut.step // _EIGHTHS
        # From times, `fn` may take a mean interval.
        self._far, self._are_times = far, may_be_times(self._trials, far, self._cut.axis)

    def behind(self, item: int) -> Offence | None:
        """Tell whether the first part of a chunk changes when its second holds far rows.

        The jump to them is then out of reach of a filter, and of a running sum or an unwrapping.
        """
        far, axis, room = self._far, self._cut.axis, 2 * self._eighth
        spare = max(0, far[0].shape[axis] - room)
        trials = [(start, self._eighth) for start in dict.fromkeys((0, spare, spare // 2))]
        # guard: far-time-never-ends-a-chunk
        if not self._are_times:
            # guard: last-rows-end-a-chunk
            trials.append((spare, 0))
        for start, own in trials if room else ():
            rows = [take(block, axis, slice(start, start + room)) for block in far]
            # guard: far-rows-are-tried-in-a-real-chunk
            if offence := self._with(item, rows, own):
                return None if self._feels_any_gap(item, rows[0].shape[axis], own) else offence
        return None

    def _feels_any_gap(self, item: int, length: int, own: int) -> bool:
        """Such as a function that finds the interval of even times, and is right on those."""
        cut, is_first, start = self._cut, item == 0, self._borders.position(item)
        beside = self._from(start + cut.step // 2 * (1 if is_first else -1))
        end = slice(-length, None) if is_first else slice(length)
        near = self._trials.put(tuple(take(x, cut.axis, end) for x in beside))
        # guard: near-rows-must-not-do-the-same
        return self._with(item, near, own) is not None

    def _with(self, item: int, rows: list[Any], own: int) -> Offence | None:
        """So many of the chunk's `own` rows follow those that are put in."""
        trials, axis, chunk = self._trials, self._cut.axis, self._borders.plan.chunk(item)
        stop = chunk.extents[self._borders.number].length - (own and own + self._cut.high)
        front, back = slice(stop - rows[0].shape[axis]), slice(stop, None)
        inputs = [
            trials.join(axis, take(x, axis, front), new, take(x, axis, back))
            for x, new in zip(trials.put(self._read(chunk)), rows, strict=True)
        ]
        sample = Sample(item, chunk, inputs, trials.call(inputs))
        return self._at_each(sample.span(self._borders.number).places(), sample)

    def in_front(self, origin: int, spans: Sequence[tuple[int, int]]) -> Offence | None:
        """Tell whether a span's last chunk changes behind rows of its first, and not for the jump.

        `x > x[0] + 40` does on a slow drift. So does `np.unwrap`, which is right there. Only the
        first still does in two steps, neither of which changes anything by itself.
        """
        start = self._borders.position(origin)
        starts = (tuple(map(self._borders.position, span)) for span in spans if self._eighth)
        # What `fn` takes from the first rows, it takes from those of the array.
        # guard: first-rows-stay-first
        felt = (ab for ab in starts if self._feels(*ab) and self._feels(start, *ab))
        first, last = next(felt, (0, 0))
        # guard: times-take-no-short-steps
        while last - first > (self._cut.step if self._are_times else self._eighth):
            middle = (first + last) // 2
            # guard: last-step-alone-must-change-nothing
            if self._feels(middle, middle, last):
                first = middle
            elif self._feels(first, middle):
                last = middle
            # A threshold behind an unwrapping may take two jumps to cross.
            # guard: fade-must-do-the-same
            elif not self._is_felt(self._faded(first, last)):
                break
            else:
                sample = self._in_steps(first, middle, last)
                return self._at_each(self._late_places(sample), sample)
        return None

    def _feels(self, *starts: int) -> bool:
        return self._is_felt(self._in_steps(*starts))

    def _in_steps(self, *starts: int) -> Sample:
        """Return the chunk that begins at the last row, behind an eighth of each of the others."""
        arrays = self._from(starts[-1])
        for number, start in enumerate(starts[:-1]):
            for ours, theirs in zip(arrays, self._from(start), strict=True):
                self._part(ours, number)[...] = self._part(theirs, number)
        return self._sample(starts[-1], arrays)

    def _faded(self, first: int, last: int) -> Sample:
        """Return the last chunk, with a fade from the first in its first half."""
        arrays, axis = self._from(last), self._cut.axis
        shares = np.interp(
            np.arange(4 * self._eighth), [self._eighth - 1, 4 * self._eighth], [1, 0]
        )
        for both in zip(arrays, self._from(first), strict=True):
            ours, theirs = (np.moveaxis(x, axis, -1)[..., : len(shares)] for x in both)
            ours[...] = theirs * shares + ours * (1 - shares)
        return self._sample(last, arrays)

    def _part(self, array: Any, number: int) -> Any:
        return take(
            array, self._cut.axis, slice(number * self._eighth, (number + 1) * self._eighth)
        )

    def _from(self, start: int) -> tuple[Any, ...]:
        return tuple(self._read(self._borders.from_row(start // self._cut.step, start)))

    def _sample(self, start: int, arrays: tuple[Any, ...]) -> Sample:
        item, inputs = start // self._cut.step, self._trials.put(arrays)
        return Sample(item, self._borders.from_row(item, start), inputs, self._trials.call(inputs))

    def _late_places(self, sample: Sample) -> list[int]:
        span = sample.span(self._borders.number)
        return [span.length - place for place in span.places()]

    def _is_felt(self, sample: Sample) -> bool:
        """Tell whether any byte changes wherever the chunk is cut behind its far rows."""
        comparison = self._examiner.comparison(sample, self._borders.number, self._state)

        def differs(place: int) -> bool:
            pairs = list(zip(*comparison.in_parts([place]), strict=True))
            flags = self._trials.download([self._trials.differs(*pair) for pair in pairs])
            return any(flags) or any(np.shape(a) != np.shape(b) for a, b in pairs)

        return all(map(differs, self._late_places(sample)))

    def _at_each(self, places: list[int], sample: Sample) -> Offence | None:
        number = self._borders.number
        fault = self._examiner.fault_at_every_place(sample, number, places, self._state)
        words = f"{described(sample.chunk)}, with some from far off among them"
        return fault and Offence(sample, fault, words)
