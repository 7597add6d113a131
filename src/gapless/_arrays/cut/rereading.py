"""Real chunks, read again, to settle a doubt that a few rows have raised."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gapless._arrays.cut.borders import Borders
from gapless._arrays.cut.comparisons import Fault
from gapless._arrays.cut.examiner import Examiner
from gapless._arrays.cut.trials import Sample, Trials, take
from gapless._arrays.geometry import Chunk
from gapless._frameworks.state import Snapshot

_MOST_UNMIXED = 3  # chunks. What mixes a few rows, and not those of a chunk, has a period.
_EIGHTHS = 8  # far rows take the sixth and the seventh of a chunk


class Offence(NamedTuple):
    sample: Sample
    fault: Fault
    rows: str
    """Which were compared, in words."""


class Rereading:
    """Unless it may `read` `at_any_time`, it is for use while no line is running.

    `trials` must keep whole chunks within the call's memory.
    """

    def __init__(
        self, read: Callable[[Chunk], Any], at_any_time: bool, trials: Trials, borders: Borders,
        examiner: Examiner,
    ) -> None:  # fmt: skip
        self.read, self.at_any_time = read, at_any_time
        self._trials, self._borders, self._examiner = trials, borders, examiner

    def sample(self, item: int, chunk: Chunk) -> Sample:
        inputs = self._trials.put(self.read(chunk))
        return Sample(item, chunk, inputs, self._trials.call(inputs))

    def examine(self, chunks: Iterable[tuple[int, Chunk]], state: Snapshot) -> Offence | None:
        found = (self._examine(self.sample(*chunk), state) for chunk in chunks)
        return next(filter(None, found), None)

    def examine_while_it_mixes(self, items: Sequence[int], state: Snapshot) -> Offence | None:
        """The test for that stays on the device, and costs a right function little."""
        number, unmixed = self._borders.number, 0
        for item in items:
            sample = self.sample(item, self._borders.plan.chunk(item))
            comparison = self._examiner.comparison(sample, number, state)
            if not all(map(comparison.may_mix, sample.span(number).places())):
                unmixed += 1
            elif offence := self._examine(sample, state):
                return offence
            # guard: period-has-few-chunks-read-again
            if unmixed == _MOST_UNMIXED:
                break
        return None

    def with_far_rows(self, item: int, far: list[Any], state: Snapshot) -> Offence | None:
        """Tell whether the first part of a chunk changes when its second holds far rows.

        The jump to them is then out of reach of a filter, and of a running sum or an unwrapping.
        """
        borders, chunk = self._borders, self._borders.plan.chunk(item)
        axis, room = borders.cut.axis, borders.cut.step // _EIGHTHS * 2
        if not room:
            return None
        ends = [slice(room), slice(-room, None)][: 1 + (far[0].shape[axis] > room)]
        for end in ends:
            rows = [take(block, axis, end) for block in far]
            # guard: far-rows-are-tried-in-a-real-chunk
            if offence := self._with(item, chunk, rows, state):
                return None if self._feels_any_gap(item, chunk, rows, state) else offence
        return None

    def _feels_any_gap(self, item: int, chunk: Chunk, far: list[Any], state: Snapshot) -> bool:
        """Such as a function that finds the interval of even times, and is right on those."""
        cut, length = self._borders.cut, far[0].shape[self._borders.cut.axis]
        is_first, start = item == 0, self._borders.position(item)
        beside = self._borders.from_row(item, start + cut.step // 2 * (1 if is_first else -1))
        end = slice(-length, None) if is_first else slice(length)
        near = self._trials.put(tuple(take(x, cut.axis, end) for x in self.read(beside)))
        # guard: near-rows-must-not-do-the-same
        return self._with(item, chunk, near, state) is not None

    def _with(self, item: int, chunk: Chunk, rows: list[Any], state: Snapshot) -> Offence | None:
        trials, cut, number = self._trials, self._borders.cut, self._borders.number
        start = chunk.extents[number].low + -(-cut.step * 5 // _EIGHTHS)
        around = slice(start), slice(start + rows[0].shape[cut.axis], None)
        inputs = [
            trials.join(cut.axis, take(x, cut.axis, around[0]), new, take(x, cut.axis, around[1]))
            for x, new in zip(trials.put(self.read(chunk)), rows, strict=True)
        ]
        sample = Sample(item, chunk, inputs, trials.call(inputs))
        fault = self._examiner.fault_at_every_place(sample, number, state)
        words = f"{_described(chunk)}, with some from far off among them"
        return fault and Offence(sample, fault, words)

    def _examine(self, sample: Sample, state: Snapshot) -> Offence | None:
        fault = self._examiner.examine(sample, self._borders.number, set(), state).fault
        return fault and Offence(sample, fault, _described(sample.chunk))


def _described(chunk: Chunk) -> str:
    return f"The rows from {chunk.start} to {chunk.stop}"
