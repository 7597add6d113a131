"""The sink of `map`: crops each result, and joins the results as `np.concatenate` would."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping, described, form
from gapless._arrays.geometry import Chunk, Plan, lengths_along, resized
from gapless._arrays.outputs import (
    ExistingOutput,
    MemoryStore,
    NewOutput,
    Output,
    Placement,
    Region,
)
from gapless._arrays.targets import given, label, parts_of
from gapless._arrays.tiles.groups import GroupPlan
from gapless._core import nests
from gapless._core.dtypes import Layout, Shape, native
from gapless._core.spelling import option
from gapless._devices.device import SMALL, Device
from gapless._devices.views import Host
from gapless._engine.item import Item
from gapless._engine.link import Link
from gapless._engine.sinks import Sink
from gapless._frameworks.leaves import host_array


class JoiningSink(Sink):
    def __init__(
        self,
        plan: Plan,
        outputs: dict[Any, Output] | None,
        cropping: Cropping,
        device: Device,
        *,
        has_after: bool,
        positional: bool,
        written: Callable[[range], None] | None = None,
    ) -> None:
        """With `positional`, each result goes where its place in the input says, and must fit.

        `written` is told of each chunk once all its results are in their outputs.
        """
        self.written = written
        self._plan, self._out_axes, self._has_after = plan, cropping.out_axes, has_after
        # A group's tiles have been cropped as they were put together.
        self._cropping = None if isinstance(plan, GroupPlan) else cropping
        assembled = self._cropping is None and not (has_after or cropping.is_table(plan.axes))
        self._positional = positional or plan.tiled or assembled
        # `after` may resize what has been cropped, but cannot be told apart from `fn` otherwise.
        self._exact = self._positional or (not has_after if plan.trims else plan.scaled)
        self._device, self._next = device, 0
        self._skipped: list[range] = []  # chunks that wait for a result to show what zeros to make
        self._likes: dict[Any, tuple[Layout, Shape]] | None = None  # of the last result
        self._layouts: list[tuple[Any, Layout | None]] | None = None
        self.outputs, self._has_out = outputs, outputs is not None
        self._form: Any = None  # the first result, without its arrays
        self._regions: dict[int, list[Region]] = {}
        self.writes = has_after or any(output.slow for output in (outputs or {}).values())
        if outputs is not None and self._exact:
            self._check_lengths(outputs)

    @contextlib.contextmanager
    def taking(self, run: range) -> Iterator[None]:
        """Around a run of chunks. Those of them that do not come were skipped, and become 0."""
        self._next = run.start
        yield
        # guard: skipped-tiles-at-the-end-are-zeroed
        self._fill_until(run.stop)

    @property
    def has_results(self) -> bool:
        return self._likes is not None

    def receive(self, item: Item, result: Any) -> None:
        item.link.download(item, result, self._select)

    def _select(self, item: Item, result: Any) -> Any:
        if self._cropping is not None:
            result = self._cropping.crop(item.link, _chunk(item), result)
        if not self._has_after:
            item.targets = self._place(item, self._describe(item, result))
        return result

    def _describe(self, item: Item, result: Any) -> dict[Any, tuple[Layout, Shape]]:
        """Return the layout of each part of a final result, and the axes to join it along."""
        parts = {} if result is None else parts_of(result)
        layouts = dict(zip(parts, map(item.link.layout_of, parts.values()), strict=True))
        # Most results are like the one before.
        if self._likes is not None and list(layouts.items()) == self._layouts:
            return self._likes
        self._match_outputs(result, list(parts))
        out_axes, found = self._out_axes.of(list(parts)) if parts else {}, {}
        for key, layout in layouts.items():
            _, axes = described(self._maker, key, parts[key], layout, out_axes[key])
            assert layout is not None
            found[key] = layout, axes
        self._likes, self._layouts = found, list(layouts.items())
        return found

    def _place(self, item: Item, parts: dict[Any, tuple[Layout, Shape]]) -> list[Host | None]:
        """Return, for each part of a final result, the host memory that should receive it."""
        regions, targets, outputs = [], [], self.outputs or {}
        for key, (layout, axes) in parts.items():
            placement = self._placement(item.index, _chunk(item), key, layout, axes)
            out, index = region = outputs[key].place(placement)
            target = out.target(index) if native(out.dtype) == layout.dtype else None
            self.writes = self.writes or (target is None and layout.nbytes > SMALL)
            regions.append(region)
            targets.append(target)
        self._regions[item.index] = regions
        return targets

    def commit(self, item: Item) -> None:
        parts = self._describe(item, item.value) if self._has_after else None
        # guard: skipped-tiles-are-zeroed
        self._fill_until(item.index)
        self._next = item.index + 1
        if parts is not None:
            self._place(item, parts)
        regions = self._regions.pop(item.index)
        arrays = parts_of(item.value).values() if regions else ()
        targets = item.targets or [None] * len(regions)
        for array, target, (out, index) in zip(arrays, targets, regions, strict=True):
            if array is not target:
                values = host_array(array)
                if values is None:
                    raise TypeError("after returned an array on the GPU. Return a host array.")
                out.write(index, values, item.link.device)
        item.value = item.targets = None
        if self.written is not None:
            self.written(range(item.index, item.index + 1))
        self.flushing = True
        try:
            for out, index in regions:
                out.written(index)
        finally:
            # guard: write-after-flush-is-awaited
            self.flushing = False

    def _fill_until(self, stop: int) -> None:
        if self._next < stop:
            self._skipped.append(range(self._next, stop))
        self._next = stop
        while self._skipped and (likes := self._likes) is not None:
            for index in self._skipped.pop(0):
                self._fill(index, likes)

    def _fill(self, index: int, likes: dict[Any, tuple[Layout, Shape]]) -> None:
        chunk, outputs = self._plan.chunk(index), self.outputs or {}
        for key, ((shape, dtype), axes) in likes.items():
            if len(axes) == len(chunk.extents):
                layout = Layout(resized(shape, axes, chunk.scaled_sides), dtype)
                out, at = outputs[key].place(self._placement(index, chunk, key, layout, axes))
                out.write(at, np.zeros(*layout), self._device)
                out.written(at)
        if self.written is not None:
            self.written(range(index, index + 1))

    def _fill_without_results(self) -> None:
        """A given array says what zeros to make. A draft that has an array has them already."""
        outputs = self.outputs or {}
        self._likes, axes = {}, self._out_axes.of(list(outputs), strict=False)
        for key, out in given(outputs).items():
            layout = Layout(out.shape, native(out.dtype))
            self._likes[key] = layout, tuple(axis % len(out.shape) for axis in axes[key])
        if sum(map(len, self._skipped)) == self._plan.count and (
            not outputs or len(self._likes) < len(outputs)
        ):
            raise all_skipped()
        self.written = None
        self._fill_until(self._next)

    def finish(self, link: Link) -> Any:
        """Join and publish the results. Return them in `fn`'s form, or with `out`, by key."""
        if self._skipped:
            self._fill_without_results()
        outputs = self.outputs or {}
        for output in outputs.values():
            output.join(link.device)
        results = {key: output.publish() for key, output in outputs.items()}
        if self._has_out:
            return results
        if self._form is None:
            return None
        present = link.adapter.present
        return nests.refill(self._form, [present(results[key]) for key in parts_of(self._form)])

    @property
    def _maker(self) -> str:
        return "after" if self._has_after else "fn" if self._cropping else "fn or finish"

    def _match_outputs(self, result: Any, keys: list[Any]) -> None:
        if self.outputs is None:
            self.outputs = {key: NewOutput(MemoryStore()) for key in keys}
        if set(keys) != set(self.outputs):
            other = "out is" if self._has_out else "the chunks before it gave"
            fix = "Return an array for each array of out" if self._has_out else "Return one form"
            expected = form(list(self.outputs))
            raise ValueError(f"{self._maker} returned {form(keys)}, but {other} {expected}. {fix}.")
        if self._form is None and result is not None:
            self._form = nests.map_leaves(lambda _: 0, result)

    def _placement(
        self, index: int, chunk: Chunk, key: Any, layout: Layout, axes: Shape
    ) -> Placement:
        cuts, extents = self._plan.cuts, chunk.extents
        if len(axes) < len(cuts):
            return Placement(layout, axes, None, None, self._plan.count - index)
        rest = (cuts[0].length - extents[0].start) / max(1, extents[0].stop - extents[0].start)
        if not self._exact:
            return Placement(layout, axes, None, None, rest)
        for cut, extent, axis in zip(cuts, extents, axes, strict=True):
            core = extent.stop - extent.start
            if layout.shape[axis] != cut.scaled(core):
                raise ValueError(
                    f"{self._maker} returned {label('a result', key)} of length "
                    f"{layout.shape[axis]} along axis {axis} for a chunk of {core}, where "
                    f"{option('scale', cut.scale)} gives {cut.scaled(core)}. Pass the true scale, "
                    f"or the right {option('out_axis')}. "
                    "Tiles, resume, cluster and work in place need results whose "
                    "length is known ahead."
                )
        starts = tuple(cut.scaled(extent.start) for cut, extent in zip(cuts, extents, strict=True))
        totals = tuple(cut.scaled(cut.length) for cut in cuts)
        return Placement(layout, axes, starts if self._positional else None, totals, rest)

    def _check_lengths(self, outputs: dict[Any, Output]) -> None:
        out_axes = self._out_axes.of(list(outputs))
        for key, output in outputs.items():
            if not isinstance(output, ExistingOutput) or len(out_axes[key]) < len(self._plan.cuts):
                continue
            out = output.operand
            for cut, axis in zip(self._plan.cuts, out_axes[key], strict=True):
                total = cut.scaled(cut.length)
                if lengths_along(out.shape, [axis]) != [total]:
                    raise ValueError(
                        f"{out.name} has shape {out.shape}, but the results join to a length of "
                        f"{total} along axis {axis}. Pass an out of that length, or the true scale."
                    )


def all_skipped() -> ValueError:
    return ValueError(
        "before skipped every tile, so no result shows the shape and dtype of the zeros. "
        "Pass an array as out, or let one tile through."
    )


def _chunk(item: Item) -> Chunk:
    assert isinstance(item.place, Chunk)
    return item.place
