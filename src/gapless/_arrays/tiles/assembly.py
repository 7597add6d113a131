"""From the results of batches to a group's result, on the device."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from gapless._arrays.cropping import Cropping, form
from gapless._arrays.geometry import Chunk, index_along, resized
from gapless._arrays.targets import label, parts_of
from gapless._arrays.tiles import canvases, groups
from gapless._arrays.tiles.canvases import Canvas
from gapless._arrays.tiles.finish_check import Seam
from gapless._arrays.tiles.finishing import Finishing
from gapless._arrays.tiles.groups import Box, Group, GroupPlan
from gapless._core import nests
from gapless._core.dtypes import DType, Layout, Shape, opaque_name
from gapless._core.markers import SKIP
from gapless._core.spelling import option
from gapless._engine.link import Link
from gapless._frameworks import agreement


class Assembly(abc.ABC):
    """Lasts for a run of groups. A result is a nest of blocks whose first axis counts tiles."""

    def __init__(self, link: Link, plan: GroupPlan, cropping: Cropping, finish: Finishing) -> None:
        self._link, self._plan, self._cropping, self._finish = link, plan, cropping, finish
        self._tiles = plan.tiles
        self._form: Any = None
        self._layouts: dict[Any, Layout] = {}
        self._axes: dict[Any, Shape] = {}

    @abc.abstractmethod
    def begin(self, group: Group) -> None: ...

    @abc.abstractmethod
    def add(self, group: Group, box: Box, result: Any) -> None: ...

    @abc.abstractmethod
    def end(self, group: Group) -> Any:
        """Return the group's finished result, or SKIP if no tile covers any of it."""

    def _tile(self, box: Box) -> Chunk:
        return self._tiles.chunk(groups.index_of(self._tiles, box, 0))

    def _parts(self, box: Box, result: Any) -> dict[Any, tuple[Any, Layout, Shape]]:
        """Return each block with a tile's layout and cut axes, once they are seen to be right."""
        parts, found = parts_of(result), {}
        if self._form is None:
            self._form = nests.map_leaves(lambda _: 0, result)
        if parts.keys() != (known := parts_of(self._form)).keys():
            raise ValueError(
                f"fn returned {form(list(parts))}, but the chunks before it gave "
                f"{form(list(known))}. Return one form."
            )
        for key, block in parts.items():
            shape, dtype = self._link.adapter.layout(block)
            layout = Layout(tuple(shape[1:]), dtype)
            axes = self._cropping.axes(key, list(parts), layout, self._tile(box))
            self._require_alike(key, Layout(resized(layout.shape, axes, [0] * len(axes)), dtype))
            found[key], self._axes[key] = (block, layout, axes), axes
        return found

    def _require_alike(self, key: Any, layout: Layout) -> None:
        # Broadcasting or a cast would hide the difference.
        # guard: results-of-batches-must-be-alike
        if (first := self._layouts.setdefault(key, layout)) != layout:
            now, before = (f"{one.dtype} {one.shape}" for one in (layout, first))
            raise ValueError(
                f"fn returned {label('a result', key)} of {now} after one of {before}, with 0 for "
                "the cut axes. Make fn return one dtype, and one length along each other axis."
            )

    def _boxed(self, box: Box, block: Any) -> Any:
        return self._link.adapter.workable(block).reshape(*map(len, box), *block.shape[1:])


class Mosaic(Assembly):
    """Without `blend`: cores side by side, and tables end to end."""

    def begin(self, group: Group) -> None:
        self._canvases: dict[Any, Canvas] = {}
        self._tables: dict[Any, tuple[int, list[Any]]] = {}
        self._rows: dict[Any, list[int]] = {}  # of each tile, in each table
        self._gaps = bool(group.kept) and sum(map(len, group.kept)) < groups.count(group.own)
        self._absent = np.ones(tuple(map(len, group.own)), bool)

    def add(self, group: Group, box: Box, result: Any) -> None:
        pairs = zip(box, group.own, strict=True)
        self._absent[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)] = False
        for key, (block, layout, axes) in self._parts(box, result).items():
            if self._cropping.is_table(axes):
                self._append(key, block, layout, axes[0])
                continue
            if key not in self._canvases:
                spans = canvases.spans(group)
                self._canvases[key] = Canvas(self._link, self._tiles, spans, layout, axes)
                if self._gaps:
                    self._canvases[key].clear()
            # The padding goes along, so that all tiles are alike.
            index = self._cropping.index(layout, axes, self._tile(box), padding=True)
            self._canvases[key].put(box, self._boxed(box, block[(slice(None), *index)]))

    def _append(self, key: Any, block: Any, layout: Layout, axis: int) -> None:
        adapter, ndim = self._link.adapter, len(layout.shape)
        moved = adapter.permute(block, (*range(1, axis + 1), 0, *range(axis + 1, ndim + 1)))
        shape = resized(layout.shape, [axis], [len(block) * layout.shape[axis]])
        # `fn` may refill what it returned.
        self._tables.setdefault(key, (axis, []))[1].append(adapter.snapshot(moved).reshape(shape))
        self._rows.setdefault(key, []).extend([layout.shape[axis]] * len(block))

    def end(self, group: Group) -> Any:
        if self._absent.all():
            return SKIP
        if not parts_of(self._form):
            return None
        parts = {key: canvas.core(group) for key, canvas in self._canvases.items()}
        parts |= {key: self._joined(*table) for key, table in self._tables.items()}
        seam, self._canvases, self._tables = self._seam(group), {}, {}
        result = nests.refill(self._form, [parts[key] for key in parts_of(self._form)])
        uncovered = self._uncovered(group) if self._gaps else None
        return self._finish(result, group, self._axes, uncovered, seam)

    def _seam(self, group: Group) -> Seam | None:
        """Return None where the result has positions, as a table with a row for each has."""
        if self._canvases:
            return None
        ends = np.cumsum(next(iter(self._rows.values())))
        if [ends[-1]] == group.scaled_sides:
            return None
        tiles = 1 + int(np.abs(2 * ends - ends[-1]).argmin())
        return {key: (self._axes[key][0], sum(rows[:tiles])) for key, rows in self._rows.items()}

    def _joined(self, axis: int, blocks: list[Any]) -> Any:
        (shape, dtype), workable = self._link.adapter.layout(blocks[0]), self._link.adapter.workable
        ends = [0, *itertools.accumulate(block.shape[axis] for block in blocks)]
        whole = self._link.allocate(resized(shape, [axis], ends[-1:]), dtype)
        for block, part in zip(blocks, itertools.pairwise(ends), strict=True):
            workable(whole)[index_along(len(shape), [axis], [slice(*part)])] = workable(block)
        return whole

    def _uncovered(self, group: Group) -> Callable[[], Any]:
        def marks() -> Any:
            along = [
                np.arange(cut.scaled(extent.stop - extent.start)) // cut.scaled(cut.step)
                for cut, extent in zip(self._tiles.cuts, group.extents, strict=True)
            ]
            return self._link.adopt(self._link.put(self._absent[np.ix_(*along)]))

        return marks


class Apart(Assembly):
    """Without `blend`, for `after`: each tile's result by itself, by its index.

    Beside each stand the marks of what no tile covers in it, or None.
    """

    def begin(self, group: Group) -> None:
        self._results: dict[int, Any] = {}

    def add(self, group: Group, box: Box, result: Any) -> None:
        # `fn` may refill what it returned.
        kept = nests.map_leaves(self._link.adapter.snapshot, result)
        for row in range(groups.count(box)):
            index = groups.index_of(self._tiles, box, row)
            tile, one = self._tiles.chunk(index), nests.map_leaves(itemgetter((row, ...)), kept)
            cropped = self._cropping.crop(self._link, tile, one) if parts_of(one) else None
            self._results[index] = self._finish(cropped, tile, self._axes, None), None

    def end(self, group: Group) -> Any:
        results, self._results = self._results, {}
        return results or SKIP


class Blend(Assembly):
    """Sums weighted results, and carries the sums from one group to the next along the sweep."""

    _last = -1  # the index of the group before

    def __init__(
        self, link: Link, plan: GroupPlan, cropping: Cropping, finish: Finishing, *,
        skips: bool, apart: bool,
    ) -> None:  # fmt: skip
        """With `apart`, results are as those of `Apart`."""
        super().__init__(link, plan, cropping, finish)
        self._skips, self._apart = skips, apart
        self._sums: dict[Any, Canvas] = {}
        self._total: Canvas | None = None  # of the weights
        self._covered: set[tuple[int, ...]] = set()  # the tiles whose cores any result reaches
        self._added: set[tuple[int, ...]] = set()  # those of them that have a result of their own
        self._weights: dict[Shape, Any] = {}

    def begin(self, group: Group) -> None:
        sweep, follows = self._plan.sweep, group.carried and group.index == self._last + 1
        self._last = group.index
        # guard: sums-are-carried-only-along-the-sweep
        if not follows:
            self._sums, self._total, self._covered, self._added = {}, None, set(), set()
        self._covered = {tile for tile in self._covered if tile[sweep] >= group.own[sweep].start}
        self._added &= self._covered
        for canvas in filter(None, [*self._sums.values(), self._total]):
            canvas.advance(sweep, group.extents[sweep].start)

    def add(self, group: Group, box: Box, result: Any) -> None:
        parts = self._parts(box, result)
        if self._total is None:
            self._start(group, parts)
        assert self._total is not None
        _, layout, axes = next(iter(parts.values()))
        weights = self._weights_of(tuple(layout.shape[axis] for axis in axes))
        self._total.add(box, None, self._link.adapter.workable(weights))
        for key, (block, layout, axes) in parts.items():
            factor = canvases.spread(self._link, weights, axes, len(layout.shape))
            self._sums[key].add(box, self._boxed(box, block), factor)
        if self._skips:
            self._covered.update(itertools.product(*map(self._reached, range(len(box)), box)))
            self._added.update(itertools.product(*box))

    def _reached(self, number: int, tiles: range) -> range:
        behind, ahead = groups.neighbours(self._tiles.cuts[number])
        return range(tiles.start - ahead, tiles.stop + behind)

    def _start(self, group: Group, parts: Mapping[Any, tuple[Any, Layout, Shape]]) -> None:
        make = functools.partial(Canvas, self._link, self._tiles, canvases.spans(group))
        for key, (_, layout, axes) in parts.items():
            _require_floating(key, layout.dtype)
            like = Layout(layout.shape, canvases.sums_dtype(layout.dtype))
            self._sums[key] = make(like, axes, self._plan.sweep)
        ndim = len(group.own)
        self._total = make(Layout((0,) * ndim, self._weights_dtype), tuple(range(ndim)))
        for canvas in (*self._sums.values(), self._total):
            canvas.clear()

    @property
    def _weights_dtype(self) -> DType:
        doubles = any(one.dtype in (np.float64, np.complex128) for one in self._layouts.values())
        return np.dtype("f8" if doubles else "f4")

    def _weights_of(self, lengths: Shape) -> Any:
        if lengths not in self._weights:
            weights = canvases.weights(self._plan.blend, lengths, self._weights_dtype)
            self._weights[lengths] = self._link.adopt(self._link.put(weights))
        return self._weights[lengths]

    def end(self, group: Group) -> Any:
        own = list(itertools.product(*group.own)) if self._skips or self._apart else []
        if self._total is None or (self._skips and self._covered.isdisjoint(own)):
            return SKIP
        total = self._total.core(group)
        uncovered = None
        if self._skips:
            weights = self._link.adapter.workable(total)
            uncovered = self._link.adopt(weights == 0)
            # The sums are 0 there, and stay so.
            weights += weights == 0
        means = [self._mean(key, group, total) for key in parts_of(self._form)]
        if not self._apart:
            marks = None if uncovered is None else lambda: uncovered
            return self._finish(nests.refill(self._form, means), group, self._axes, marks)
        results = {}
        for number, tile in enumerate(own):
            if not self._skips or tile in self._covered:
                index = groups.index_of(self._tiles, group.own, number)
                gaps = None if tile in self._added else uncovered
                results[index] = self._of_tile(group, index, means, gaps)
        return results

    def _mean(self, key: Any, group: Group, total: Any) -> Any:
        link, canvas = self._link, self._sums[key]
        sums = link.adapter.workable(canvas.core(group))
        mean = link.allocate(tuple(sums.shape), self._layouts[key].dtype)
        weights = canvases.spread(link, total, canvas.axes, sums.ndim)
        link.adapter.arithmetic.divide(sums, weights, link.adapter.workable(mean))
        return mean

    def _of_tile(self, group: Group, index: int, means: list[Any], uncovered: Any) -> Any:
        tile = self._tiles.chunk(index)
        parts = groups.part_within(group, tile)
        pairs = zip(means, self._sums.values(), strict=True)
        views = [mean[index_along(mean.ndim, canvas.axes, parts)] for mean, canvas in pairs]
        result = nests.refill(self._form, views)
        if uncovered is None:
            return self._finish(result, tile, self._axes, None), None
        return self._finish(result, tile, self._axes, lambda: uncovered[parts]), uncovered[parts]


def _require_floating(key: Any, dtype: DType) -> None:
    # guard: blend-needs-floats
    if not agreement.epsilon(dtype):
        raise TypeError(
            f"fn returned {label('a result', key)} of dtype {opaque_name(dtype) or dtype}, and "
            f"{option('blend')} takes a weighted mean, which needs floating-point numbers. Return "
            f"scores, and turn them into labels in {option('finish')}."
        )
