"""Whether a call still computes what an interrupted run has saved."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gapless._arrays import targets
from gapless._arrays.call import ChunkedCall
from gapless._arrays.cut import symptoms
from gapless._arrays.geometry import index_along
from gapless._arrays.operands import Operand
from gapless._arrays.outputs import Output, Placement, Region, spanning
from gapless._arrays.runner import Runner
from gapless._core.dtypes import Array, Layout, Shape
from gapless._devices.device import Device
from gapless._formats.stored import StoredArray
from gapless._frameworks import agreement
from gapless._output.drafts import Draft

Results = dict[Any, Array]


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

    def change(self) -> str | None:
        """Recompute up to two chunks. Say how one differs from what is saved, if it does."""
        return next(filter(None, map(self._change_in, self._telling_chunks())), None)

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

    def _change_in(self, index: int) -> str | None:
        results, inputs = self._computed(index), list(self._inputs(index))
        repeated = functools.cache(lambda: self._computed(index))
        for key, saved in self._saved(index).items():
            result = results[key] if results else np.zeros_like(saved)  # it was skipped
            problem = self._misfit(key, result, saved)
            if problem is None:
                # A result that was widened to be stored has only its own precision.
                bounds = inputs if result.dtype == saved.dtype else [*inputs, result]
                problem = agreement.difference(result.astype(saved.dtype), saved, bounds)
                # Blended by itself, a group has other batches, and sums in another order.
                if problem and self._call.options.blend and symptoms.are_flips(result, saved):
                    continue
                # guard: random-function-goes-on
                if problem and results and agreement.difference(result, repeated()[key], inputs):
                    continue
            if problem:
                what = targets.label("result", key)
                return f"the {what} of chunk {index} is not the one that was saved ({problem})"
        return None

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

    def _computed(self, index: int) -> Results:
        step = functools.partial(recompute, index=index, keys=list(self._arrays))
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

    def _inputs(self, index: int) -> Iterator[Array]:
        plan, device = self._call.plan, self._call.link.device
        core = [slice(extent.start, extent.stop) for extent in plan.chunk(index).extents]
        for operand in self._call.inputs:
            if operand.dtype.kind in "biufc":
                part = operand.read(index_along(len(operand.shape), plan.axes, core), device)
                yield part if isinstance(part, np.ndarray) else device.stage(part)


def recompute(call: ChunkedCall, *, index: int, keys: Sequence[Any]) -> Results:
    """Take one chunk through `before`, `fn` and `after`, wherever `fn` runs."""
    quiet = call.quiet()
    outputs = {key: _OneResult() for key in keys}
    run, sink = range(index, index + 1), quiet.sink(outputs, positional=True)
    with sink.taking(run):
        quiet.run(run, sink)
    return {key: output.publish() for key, output in outputs.items() if sink.has_results}


class _OneResult(Output):
    def _region(self, placement: Placement, starts: Shape, lengths: Sequence[int]) -> Region:
        self._array = np.empty(*placement.layout)
        return Region(Operand(self._array, "out"), (slice(None),) * self._array.ndim)

    def join(self, device: Device) -> None:
        pass

    def publish(self) -> Array:
        return self._array
