"""Whether a call still computes what an interrupted run has saved."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gapless._arrays import rounding, targets
from gapless._arrays.call import ChunkedCall
from gapless._arrays.geometry import index_along
from gapless._arrays.operands import Operand
from gapless._arrays.outputs import Output, Placement, Region, spanning
from gapless._arrays.runner import Runner
from gapless._arrays.tiles import rebatching
from gapless._arrays.variation import TRIES, Variation, variation
from gapless._core.dtypes import Array, Layout, Shape
from gapless._core.spelling import option
from gapless._devices.device import Device
from gapless._formats.stored import StoredArray
from gapless._frameworks import agreement
from gapless._output.drafts import Draft

Results = dict[Any, Array]
_WITNESSES, _FAR = 4, 8  # chunks, and times the gap that chance makes


class Obstacle(NamedTuple):
    problem: str
    cure: str | None = None
    """For a call that carries state, which it would not help to repeat as it was."""


class SavedWork:
    """The arrays that an interrupted run left, and the runs of chunks that they hold."""

    def __init__(
        self,
        runner: Runner,
        drafts: Mapping[Any, Draft],
        arrays: Mapping[Any, StoredArray],
        done: Sequence[range],
    ) -> None:
        self._runner, self._drafts, self._arrays, self._done = runner, drafts, arrays, done
        self._call, self._axes = runner.call, runner.call.axes_of(arrays)
        self._as_saved: dict[Any, tuple[int, Array]] = {}  # each output's first chunk that is
        self._random: set[Any] = set()  # the outputs that differ by chance

    def obstacle(self) -> Obstacle | None:
        """Recompute up to two chunks. Say why the run cannot go on, if they show that."""
        found = next(filter(None, map(self._obstacle_in, self._telling_chunks())), None)
        return found or next(filter(None, map(self._beyond_chance, self._random)), None)

    def _telling_chunks(self) -> list[int]:
        """The first and the last that are not uniform: most functions agree on a blank chunk."""
        first = self._first_varied(itertools.chain(*self._done))
        if first is None:
            return sorted({self._done[0][0], self._done[-1][-1]}) if self._done else []
        backwards = itertools.chain(*map(reversed, reversed(self._done)))
        last = self._first_varied(itertools.takewhile(lambda index: index > first, backwards))
        return [first] if last is None else [first, last]

    def _first_varied(self, indexes: Iterable[int]) -> int | None:
        for index in indexes:
            # guard: uniform-chunks-are-passed-over
            if not all(map(agreement.is_uniform, self._saved(index).values())):
                return index
        return None

    def _obstacle_in(self, index: int) -> Obstacle | None:
        results = self._computed(index)
        for key, saved in self._saved(index).items():
            result = results[key] if results else np.zeros_like(saved)  # it was skipped
            what = f"the {targets.label('result', key)} of chunk {index}"
            if problem := self._misfit(key, result, saved):
                return _changed(what, problem)
            if not (problem := self._difference(index, result, saved)):
                self._as_saved.setdefault(key, (index, result))
                continue
            step = functools.partial(_variation, index, list(self._arrays), key, result)
            cause = self._runner.perform(step) if results else Variation.NONE
            if cause is Variation.STATE:
                return _carried(what)
            # guard: other-batches-are-no-change
            if cause is Variation.NONE and self._is_from_other_batches(index, key, result, saved):
                continue
            # guard: random-function-goes-on
            if cause is Variation.NONE:
                return _changed(what, problem)
            # guard: generator-that-starts-over-is-refused
            if key in self._as_saved and not self._comes_again(key):
                return _started_over(what)
            self._random.add(key)
        return None

    def _is_from_other_batches(self, index: int, key: Any, result: Array, saved: Array) -> bool:
        call, others = self._call, []
        marks = rounding.unexplained(result, saved, _inputs(call, index))
        # A larger batch, as the earlier run may have had, cannot be tried.
        if call.options.batch == 1 and rebatching.are_even_flips(result, saved, marks):
            return True
        for start, batch in rebatching.other_ways(call.plan, index):
            other = self._computed(index, start, batch).get(key)
            if other is not None and other.shape == saved.shape:
                # guard: blend-is-repeated-as-it-ran
                if not self._difference(index, other, saved):
                    return True
                others.append(other)
        return rebatching.explains(result, saved, marks, others)

    def _beyond_chance(self, key: Any) -> Obstacle | None:
        """One saved chunk may hold a rare draw, however far off it is. Several do not."""
        done = list(itertools.chain(*self._done))
        indexes = done[:: -(-len(done) // _WITNESSES)]
        # guard: rare-draw-is-no-change
        if len(indexes) < 2 or not all(self._is_far(index, key) for index in indexes):
            return None
        what = f"the {targets.label('result', key)} of chunk {indexes[0]}"
        return _changed(what, "it is random, but differs far more than from one call to the next")

    def _is_far(self, index: int, key: Any) -> bool:
        saved = self._saved(index)[key]
        results = (self._computed(index).get(key, saved) for _ in range(TRIES))
        first, spread, gap = next(results), 0.0, np.inf
        for result in results:
            if not first.shape == result.shape == saved.shape:
                return False
            spread = max(spread, self._usual_gap(index, result, first))
            gap = min(gap, self._usual_gap(index, result, saved))
            # guard: changed-random-function-is-refused
            if gap <= _FAR * spread:
                return False
        return True

    def _usual_gap(self, index: int, first: Array, second: Array) -> float:
        """The median, which heavy tails do not move."""
        marks = rounding.unexplained(first, second, _inputs(self._call, index))
        gaps = np.where(marks, agreement.distance(first, second), 0)
        return float(np.median(np.where(np.isnan(gaps), np.inf, gaps))) if gaps.size else 0.0

    def _difference(self, index: int, result: Array, saved: Array) -> str | None:
        marks = rounding.unexplained(result, saved, _inputs(self._call, index))
        if not marks.any():
            return None
        # guard: blend-excuses-only-a-few-flips
        if self._call.options.blend and rebatching.are_few_flips(result, saved, marks):
            return None
        return agreement.describe(result.astype(saved.dtype), saved, marks)

    def _comes_again(self, key: Any) -> bool:
        """Tell whether the chunk that came out as saved does so again, if only by chance."""
        index, result = self._as_saved[key]
        repeats = (self._computed(index).get(key, result) for _ in range(TRIES))
        return not all(_differ(self._call, index, one, result) for one in repeats)

    def _misfit(self, key: Any, result: Array, saved: Array) -> str | None:
        if result.shape != saved.shape:
            return f"shape {result.shape} against {saved.shape}"
        if self._has_saved_dtype(key, result):
            return None
        # The first chunk gave the draft its dtype, and later ones may be narrower.
        narrower = np.can_cast(result.dtype, saved.dtype, "safe")
        if narrower and self._has_saved_dtype(key, self._computed(0).get(key, result)):
            return None
        return f"dtype {result.dtype} against {saved.dtype}"

    def _has_saved_dtype(self, key: Any, result: Array) -> bool:
        stored = self._drafts[key].format.storable(Layout(result.shape, result.dtype))
        return bool(np.can_cast(stored.dtype, self._arrays[key].dtype, "equiv"))

    def _computed(self, index: int, start: int | None = None, batch: int | None = None) -> Results:
        keys = list(self._arrays)
        step = functools.partial(recompute, index=index, keys=keys, start=start, batch=batch)
        results: Results = self._runner.perform(step)
        return results

    def _saved(self, index: int) -> Results:
        chunk = self._call.plan.chunk(index)
        pairs = zip(chunk.plan.cuts, chunk.extents, strict=True)
        starts = tuple(cut.scaled(extent.start) for cut, extent in pairs)
        return {
            key: array[spanning(array.ndim, self._axes[key], starts, chunk.scaled_sides)]
            for key, array in self._arrays.items()
        }


def _changed(what: str, problem: str) -> Obstacle:
    return Obstacle(
        f"{what} is not the one that was saved ({problem}), so fn, before, after, finish or a "
        "value that they use has changed, or they carry state from chunk to chunk"
    )


def _carried(what: str) -> Obstacle:
    return Obstacle(
        f"{what} depends on state that fn, before, after or finish carries from call to call, "
        "and that was not saved",
        f"Make each chunk stand alone, as with {option('halo')} or gapless.current().start",
    )


def _started_over(what: str) -> Obstacle:
    return Obstacle(
        f"{what} depends on a seeded generator or other state of fn, before, after or finish that "
        "has started over, so later chunks would repeat the numbers of the saved ones",
        "Seed one for each chunk, with numpy.random.default_rng([seed, gapless.current().index])",
    )


def _inputs(call: ChunkedCall, index: int) -> Iterator[Array]:
    plan, device = call.plan, call.link.device
    core = [slice(extent.start, extent.stop) for extent in plan.chunk(index).extents]
    for operand in call.inputs:
        if operand.dtype.kind in "biufc":
            part = operand.read(index_along(len(operand.shape), plan.axes, core), device)
            yield part if isinstance(part, np.ndarray) else device.stage(part)


def _differ(call: ChunkedCall, index: int, first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return True
    return bool(rounding.unexplained(first, second, _inputs(call, index)).any())


def _variation(
    index: int, keys: Sequence[Any], key: Any, result: Array, call: ChunkedCall
) -> Variation:
    """In one step, since on a cluster the next may run on another worker."""

    def compute() -> Array:
        return recompute(call, index=index, keys=keys).get(key, np.zeros_like(result))

    return variation(call, compute, result, functools.partial(_differ, call, index))


def recompute(
    call: ChunkedCall, *, index: int, keys: Sequence[Any], start: int | None = None,
    batch: int | None = None,
) -> Results:  # fmt: skip
    """Take one chunk through the callbacks, wherever `fn` runs, after those from `start` on."""
    quiet = call.quiet()
    quiet.plan = rebatching.with_batch(call.plan, batch)
    outputs = {key: _LastResult() for key in keys}
    run = range(index if start is None else start, index + 1)
    sink = quiet.sink(outputs, positional=True)
    with sink.taking(run):
        quiet.run(run, sink)
    return {key: output.publish() for key, output in outputs.items() if sink.has_results}


class _LastResult(Output):
    _starts: Shape = ()

    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        array = np.empty(*placement.layout)
        # The zeros of a skipped chunk may be placed after the next one's result.
        if starts > self._starts:
            self._starts, self._array = starts, array
        return Region(Operand(array, "out"), (slice(None),) * array.ndim)

    def join(self, device: Device) -> None:
        pass

    def publish(self) -> Array:
        return self._array
