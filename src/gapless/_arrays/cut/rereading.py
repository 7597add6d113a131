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


class Offence(NamedTuple):
    sample: Sample
    number: int
    """Of the plan's cut."""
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
        self.trials, self.borders, self.examiner = trials, borders, examiner

    def sample(self, item: int, chunk: Chunk) -> Sample:
        inputs = self.trials.put(self.read(chunk))
        return Sample(item, chunk, inputs, self.trials.call(inputs))

    def results_at(self, item: int, axes: list[int]) -> list[Any]:
        """Return what the real chunks make of one row on each side of the cut in front of this."""
        borders, sides = self.borders, []
        for index, row in ((item - borders.stride, slice(-1, None)), (item, slice(1))):
            sample = self.sample(index, borders.plan.chunk(index))
            kept = sample.chunk.trim(borders.number).kept
            pairs = zip(sample.result.leaves, axes, strict=True)
            sides.append([take(take(leaf, axis, kept), axis, row) for leaf, axis in pairs])
        return list(map(self.trials.join, axes, *sides))

    def examine(self, chunks: Iterable[tuple[int, Chunk]], state: Snapshot) -> Offence | None:
        found = (self._examine(self.sample(*chunk), state) for chunk in chunks)
        return next(filter(None, found), None)

    def examine_while_it_mixes(self, items: Sequence[int], state: Snapshot) -> Offence | None:
        """The test for that stays on the device, and costs a right function little."""
        number, unmixed = self.borders.number, 0
        for item in items:
            sample = self.sample(item, self.borders.full(item))
            comparison = self.examiner.comparison(sample, number, state)
            if not all(map(comparison.may_mix, sample.span(number).places())):
                unmixed += 1
            elif offence := self._examine(sample, state):
                return offence
            # guard: period-has-few-chunks-read-again
            if unmixed == _MOST_UNMIXED:
                break
        return None

    def _examine(self, sample: Sample, state: Snapshot) -> Offence | None:
        fault = self.examiner.examine(sample, self.borders.number, set(), state).fault
        return fault and Offence(sample, self.borders.number, fault, described(sample.chunk))


def described(chunk: Chunk, is_made_up: bool = False) -> str:
    among = ", with some from far off among them" if is_made_up else ""
    return f"The rows from {chunk.start} to {chunk.stop}{among}"
